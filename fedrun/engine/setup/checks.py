"""Checking, before any training, that the model, the task and the stages suit the run."""

import torch
from torch import Tensor

from fedrun.config.schema import Choice
from fedrun.contracts.algorithm import Algorithm
from fedrun.contracts.stage import Stage
from fedrun.contracts.task import Task
from fedrun.data.examples import FederatedData, evenly_spaced
from fedrun.engine.checks import shapes
from fedrun.engine.local.local_parameters import LocalParameters
from fedrun.engine.network.inputs import Inputs
from fedrun.engine.network.network import Network
from fedrun.engine.round.stages import Stages
from fedrun.errors import UsageError
from fedrun.parts.hooks import unknown_hooks


def check_model(model: Choice, data: FederatedData) -> None:
    name, only_task = model.name, model.traits.only_task
    if data.are_token_ids and not model.traits.reads_token_ids:
        raise UsageError(f"model={name} cannot read token ids.", {"model": "lstm"})
    if only_task not in (None, data.task):
        problem = f"model={name} is only for {only_task} tasks, and this task is {data.task}."
        raise UsageError(problem, {"model": "lr"})
    if data.is_sparse and model.traits.needs_sequences:
        raise UsageError(f"model={name} needs sequences, and this data's rows have no order.")


def check_task(task: Task, data: FederatedData, inputs: Inputs) -> None:
    """Try a user's task on a few rows, since its mistakes would not raise errors in training.

    If a row's loss turns out to depend on the other rows, set `task.couples_rows`.
    """
    rows = evenly_spaced(len(data.train), 6 if inputs.per_position else 64)
    targets = inputs.targets(data.train.take(rows).y)
    generator = torch.Generator().manual_seed(0)
    if inputs.per_position:
        outputs = torch.randn((*targets.shape, inputs.outputs), generator=generator)
    else:
        outputs = torch.randn(targets.shape, generator=generator, dtype=targets.dtype)

    name = type(task).__name__
    per_row = {"loss": task.loss(outputs, targets), "sizes": task.sizes(targets)}
    for key, shape in shapes(per_row | task.row_metrics(outputs, targets)).items():
        if shape != [len(targets)]:
            raise UsageError(
                f"{name}'s {key} has the shape {shape} for {len(targets)} rows. It needs one "
                "number for each row, as reduction='none' gives."
            )
    by_autograd = Task.gradient(task, outputs, targets)
    if (task.gradient(outputs, targets) - by_autograd).norm() > 1e-3 * by_autograd.norm():
        raise UsageError(f"{name}.gradient is not the gradient of its loss. Correct or remove it.")
    if task.couples_rows or _couples_rows(task, outputs, targets):
        vars(task)["couples_rows"] = True


def _couples_rows(task: Task, outputs: Tensor, targets: Tensor) -> bool:
    """Return whether the rows' losses or gradients change when the batch is cut in two."""
    for function in (task.loss, task.gradient):
        halves = list(map(function, outputs.chunk(2), targets.chunk(2)))
        if not torch.cat(halves).allclose(function(outputs, targets), 1e-4, 1e-6, equal_nan=True):
            return True
    return False


def check_stages(
    stages: Stages, algorithm: Algorithm, network: Network, local_parameters: LocalParameters
) -> None:
    if misplaced := [group for group in stages.aggregating if group != "aggregate"]:
        raise UsageError(
            f"The stage in {misplaced[0]}= defines aggregate, which only the last stage may. "
            "Choose it with aggregate= instead."
        )
    on_server = [*stages.gathering, *stages.aggregating, *stages.adjusting]
    for group in stages.by_group.keys() - {*stages.relabelling, *stages.sending, *on_server}:
        if misspelt := unknown_hooks(stages.by_group[group], Stage):
            raise UsageError(misspelt[0])  # Without that hook, the stage would do nothing at all.
    unbounded = [group for group in on_server if group not in stages.hiding]
    if stages.hiding and unbounded:
        raise UsageError(
            f"{stages.hiding[0]}= bounds what one client can change. The stage in {unbounded[0]}= "
            "acts on several clients' updates, through which one could change more. Drop either."
        )
    on_updates = [*stages.sending, *stages.gathering, *stages.aggregating]
    if on_updates and (algorithm.pools_clients or not local_parameters.sent_size):
        raise UsageError(
            f"{type(algorithm).__name__} sends no update from clients to a server, so "
            f"{on_updates[0]}= has nothing to act on. Run that baseline by itself."
        )
    if stages.hiding and network.behaviour.changed_attributes:
        raise UsageError(
            f"The model changes {network.behaviour.changed_attributes[0]} as it runs, through "
            f"which one client's data would reach the others past {stages.hiding[0]}=. Keep it "
            "constant."
        )
