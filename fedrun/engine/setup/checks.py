"""Checking, before any training, that the model and the stages suit the run."""

import torch

from fedrun.config.schema import Choice, Settings
from fedrun.contracts.algorithm import Algorithm
from fedrun.contracts.stage import Stage
from fedrun.data.federated import FederatedData
from fedrun.engine.local.local_parameters import LocalParameters
from fedrun.engine.network.network import Network
from fedrun.engine.round.stages import Stages
from fedrun.engine.scoring.ensemble import check_predictive
from fedrun.errors import UsageError
from fedrun.parts.hooks import overrides, unknown_hooks


def check_model(model: Choice, data: FederatedData) -> None:
    name, only_task = model.name, model.traits.only_task
    if data.are_token_ids and not model.traits.reads_token_ids:
        raise UsageError(f"model={name} cannot read token ids.", {"model": "lstm"})
    if only_task not in (None, data.task):
        problem = f"model={name} is only for {only_task} tasks, and this task is {data.task}."
        raise UsageError(problem, {"model": "lr"})
    if data.is_sparse and model.traits.needs_sequences:
        raise UsageError(f"model={name} needs sequences, and this data's rows have no order.")


def check_draws(
    settings: Settings, algorithm: Algorithm, network: Network, data: FederatedData, predictor: str
) -> list[str]:
    """Check that `eval.samples` can be scored. Only warn if there is no posterior, for sweeps."""
    if not overrides(algorithm, Algorithm, "posterior_draws"):
        return [f"{type(algorithm).__name__} has no posterior, so eval.samples has no effect."]
    check_predictive(settings, algorithm, data.task, predictor)
    if algorithm.linearizes_draws:
        check_linearizes(network, data)
    return []


@torch.no_grad()
def check_linearizes(network: Network, data: FederatedData) -> None:
    """Raise `UsageError` if one of the model's operations has no forward derivative."""
    network.module.eval()
    network.bind_copy(network.initial_weights, network.initial_buffers)
    network.linearized(network.initial_weights).run(network.inputs.load(data.sample(2))[0])


def check_stages(
    stages: Stages, algorithm: Algorithm, network: Network, local_parameters: LocalParameters
) -> None:
    if misplaced := [group for group in stages.aggregating if group != "aggregate"]:
        raise UsageError(
            f"The stage in {misplaced[0]}= defines aggregate, which only the last stage may. "
            "Choose it with aggregate= instead."
        )
    on_server = [*stages.gathering, *stages.aggregating, *stages.adjusting]
    on_clients = [*stages.relabelling, *stages.changing, *stages.private, *stages.sending]
    for group in stages.by_group.keys() - {*on_clients, *on_server, *stages.recording}:
        stage = stages.by_group[group]
        if not stage.changed_splits() and (misspelt := unknown_hooks(stage, Stage)):
            raise UsageError(misspelt[0])  # Without that hook, the stage would do nothing at all.
    if len(stages.private) > 1:
        raise UsageError("Two stages define private_gradient, and a step has one gradient.")
    name = type(algorithm).__name__
    joining = [*stages.aggregating, *stages.adjusting]
    if joining and (algorithm.gathers_updates or algorithm.sums_by_group):
        how = "one by one" if algorithm.gathers_updates else "group by group"
        raise UsageError(
            f"{name} uses the clients' updates {how}, and would bypass the stage in "
            f"{joining[0]}=, which acts on the mean of them all. Drop either."
        )
    unbounded = [group for group in on_server if group not in stages.hiding]
    if stages.hiding and unbounded:
        raise UsageError(
            f"{stages.hiding[0]}= bounds what one client can change. The stage in {unbounded[0]}= "
            "acts on several clients' updates, through which one could change more. Drop either."
        )
    on_updates = [*stages.sending, *stages.gathering, *stages.aggregating]
    if on_updates and (algorithm.pools_clients or not local_parameters.sent_size):
        raise UsageError(
            f"{name} sends no update of the weights to a server, so "
            f"{on_updates[0]}= has nothing to act on. Run that baseline by itself."
        )
    if stages.hiding and network.behaviour.changed_attributes:
        raise UsageError(
            f"The model changes {network.behaviour.changed_attributes[0]} as it runs, through "
            f"which one client's data would reach the others past {stages.hiding[0]}=. Keep it "
            "constant."
        )
