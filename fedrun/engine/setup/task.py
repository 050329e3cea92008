"""Build the run's task from a class or a plain function, and try it before training."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedrun.config import catalog
from fedrun.config.schema import Choice, Settings
from fedrun.contracts.task import Task
from fedrun.data.federated import FederatedData
from fedrun.data.prepare.preparation import Preparation
from fedrun.engine.checks import shapes
from fedrun.engine.network.network import Network
from fedrun.errors import UsageError
from fedrun.parts import build
from fedrun.parts.hooks import overrides
from fedrun.support import trees
from fedrun.support.trees import Tree
from fedrun.support.usercode import where_it_failed
from fedrun.tasks.function import LossFunction
from fedrun.tasks.smoothing import SMOOTHED


def build_task(choice: Choice) -> Task:
    made = build.load_function(choice) or build.call(choice)
    if isinstance(made, Task):
        return made
    if not callable(made):
        raise UsageError(
            f"task._target_={choice.target} must be a loss(outputs, targets), or subclass or give "
            "a fedrun.Task."
        )
    return LossFunction(made)


def with_label_smoothing(task: Task, amount: float) -> Task:
    if type(task) not in SMOOTHED:
        raise UsageError(
            "client.label_smoothing is for the built-in tasks multiclass and next_token. With your "
            "own loss, smooth the labels there, as nn.CrossEntropyLoss(label_smoothing=0.1) does."
        )
    return SMOOTHED[type(task)](amount)


def match_task_to_data(task: Task, data: FederatedData | Preparation, settings: Settings) -> None:
    """Check that the data was read for this task, and tell the task what the data turned out as."""
    if task.kind not in ("auto", "any", data.task):
        raise UsageError(
            f"The task {settings.task.title} is {task.kind}, and data={settings.data.name} "
            f"is read as {data.task}."
        )
    if task.kind == "auto" and data.task == "any":
        vars(task)["kind"] = "any"
    if isinstance(task, LossFunction) and catalog.traits_of("task", data.task).one_class_per_row:
        task.classes = len(data.labels or [])


def check_task(task: Task, data: FederatedData, network: Network, settings: Settings) -> None:
    """Try a user's task on a few rows, since its mistakes would not raise errors in training.

    If a row's loss turns out to depend on the other rows, set `task.couples_rows`.
    """
    if network.output_format.is_untouched:
        vars(task)["couples_rows"] = True
        _check_on_real_outputs(task, data, network, settings)
        return
    rows = data.sample(64 if network.output_format.row_length else 6)
    targets = network.targets(network.inputs.load(rows)[1])
    shape: Any = task.output_shape(targets, network.inputs.outputs)
    outputs = torch.randn(
        shape, generator=torch.Generator().manual_seed(0), dtype=network.inputs.dtype
    )
    name = type(task).__name__
    by_row = {"loss": task.loss(outputs, targets), "sizes": task.sizes(targets)}
    for key, shape in shapes(by_row | task.row_metrics(outputs, targets)).items():
        if shape != [len(rows)]:
            raise UsageError(
                f"{name}'s {key} has the shape {shape} for {len(rows)} rows. It needs one "
                "number for each row, as reduction='none' gives."
            )
    by_autograd = Task.gradient(task, outputs, targets)
    if (task.gradient(outputs, targets) - by_autograd).norm() > 1e-3 * by_autograd.norm():
        raise UsageError(f"{name}.gradient is not the gradient of its loss. Correct or remove it.")
    if task.couples_rows or _couples_rows(task, outputs, targets):
        vars(task)["couples_rows"] = True


@torch.no_grad()
def check_metrics(metrics: Callable[..., Any], data: FederatedData, network: Network) -> None:
    x, labels, rows = _trial_batch(data, network, is_training=False)
    outputs = network.run(x)
    with _explained("task.metrics", outputs, labels):
        values = metrics(outputs, labels)
        if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
            raise TypeError(f"it must return a dict by name, not {trees.describe(values)}")
        if taken := values.keys() & {"loss", "examples", "client", "train_examples"}:
            raise ValueError(f"fedrun uses the name '{min(taken)}' itself")
        for value in values.values():
            _check_rows(torch.as_tensor(value), rows, data)


@torch.no_grad()
def choose_predictor(task: Task, data: FederatedData, network: Network) -> str:
    """Return whose `predict` to use: the user's ("custom"), the data's ("auto") or "any"."""
    if overrides(task, Task, "predict") and not task.predict.__module__.startswith("fedrun."):
        return "custom"
    if not network.output_format.is_untouched:
        return "auto"
    gives_probabilities = network.behaviour.last_function in ("Softmax", "Sigmoid")
    if isinstance(task, LossFunction) and not gives_probabilities:
        x, labels, _ = _trial_batch(data, network, is_training=False)
        return "auto" if task.as_classifier(network(x), labels) else "any"
    return "any"


def _check_on_real_outputs(
    task: Task, data: FederatedData, network: Network, settings: Settings
) -> None:
    state = [tensor.clone() for tensor in _state_of(task)]
    for is_training in (False, True):  # Some models give further outputs in training.
        x, labels, rows = _trial_batch(data, network, is_training)
        outputs, targets = network(x), network.targets(labels)
        with _explained("The loss", outputs, targets), torch.set_grad_enabled(is_training):
            losses = (task.training_loss if is_training else task.loss)(outputs, targets)
            if not isinstance(losses, Tensor):
                raise TypeError(f"it must return a tensor, not {trees.describe(losses)}")
            _check_rows(losses, rows, data)
    _check_parameters(losses, network)
    if not all(map(Tensor.equal, state, _state_of(task))):
        raise UsageError(
            "The loss changes its own tensors as it runs. All clients would share them, and no "
            "checkpoint would hold them. Make them buffers of the model, and return them."
        )
    if losses.numel() == 1 and _is_sum(task, data, network):
        raise UsageError(
            "The loss grows with the size of the batch, so it is a sum, and must be a mean. Divide "
            "it by the number of rows. To train on sums all the same, set client.reduction=sum."
        )
    if not losses.requires_grad:
        raise UsageError(
            "The loss has no gradient, so nothing would be learnt. Look for detach, argmax or item "
            "in it, or in the model."
        )
    if settings.client.class_weight != "none" and losses.numel() < rows:
        raise UsageError(
            "client.class_weight needs a loss for each row, as reduction='none' gives."
        )
    network.sync_replaced()


def _check_rows(values: Tensor, rows: int, data: FederatedData) -> None:
    has_collate = data.items is not None and data.items.reader.has_collate
    if values.numel() > 1 and len(values) % rows and not has_collate:
        raise ValueError(f"it gives {trees.describe(values)} for {rows} rows. Return their mean")


def _state_of(task: Task) -> list[Tensor]:
    modules = [value for value in vars(task).values() if isinstance(value, nn.Module)]
    layers = [layer for module in modules for layer in module.modules()]
    held = [[*vars(layer).values(), *layer.buffers(recurse=False)] for layer in layers]
    return [value for values in held for value in values if isinstance(value, Tensor)]


def _check_parameters(losses: Tensor, network: Network) -> None:
    """Refuse a loss that has a gradient for parameters which training would never change."""
    trained, waiting, seen = set(map(id, network.parameters)), [losses.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) and id(leaf) not in trained:
            raise UsageError(
                f"The loss uses a parameter, {trees.describe(leaf)}, that is not in the model that "
                "fedrun trains. Compute that term in the model and return it, or freeze the "
                "parameter."
            )
        waiting += [parent for parent, _ in node.next_functions]


@torch.no_grad()
def _is_sum(task: Task, data: FederatedData, network: Network) -> bool:
    """Return whether the loss doubles and doubles again when its rows are repeated."""
    rows, losses = data.sample(4), []
    if len(rows) == 1:
        return False
    network.module.eval()
    for repeats in (1, 2, 4):
        x, labels = network.inputs.load(rows.take(np.tile(np.arange(4), repeats)))
        losses.append(task.loss(network(x), network.targets(labels)).item())
    return all(small and 1.8 < large / small < 2.2 for small, large in pairwise(losses))


def _trial_batch(
    data: FederatedData, network: Network, is_training: bool
) -> tuple[Tree, Tree, int]:
    """Return a few rows' inputs and labels, and their number. Reset the model for them."""
    network.bind_copy(network.initial_weights, network.initial_buffers)
    network.module.train(is_training)
    rows = data.sample(7)  # This is rarely a number of outputs, so a mistake cannot broadcast.
    return *network.inputs.load(rows), len(rows)


@contextmanager
def _explained(what: str, outputs: Tree, targets: Tree) -> Iterator[None]:
    given = f"the outputs {trees.describe(outputs)} and the targets {trees.describe(targets)}"
    with warnings.catch_warnings():
        # PyTorch only warns if a loss broadcasts [rows, 1] against [rows], which trains wrongly.
        warnings.filterwarnings("error", "Using a target size")
        try:
            yield
        except Exception as error:
            raise UsageError(f"{what}, given {given}, {where_it_failed(error)}") from None


def _couples_rows(task: Task, outputs: Tensor, targets: Tensor) -> bool:
    """Return whether the rows' losses or gradients change when the batch is cut in two."""
    for function in (task.loss, task.gradient):
        halves = list(map(function, outputs.chunk(2), targets.chunk(2)))
        if not torch.cat(halves).allclose(function(outputs, targets), 1e-4, 1e-6, equal_nan=True):
            return True
    return False
