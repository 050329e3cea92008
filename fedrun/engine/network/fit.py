"""Check on a few rows that a module takes the data's inputs, and gives what the task needs."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedrun.config.traits import Traits
from fedrun.contracts.task import Task
from fedrun.data.federated import FederatedData
from fedrun.engine.machine.process import is_out_of_memory
from fedrun.engine.network.outputs import Call, OutputFormat, fit_outputs, possible_calls
from fedrun.errors import UsageError
from fedrun.support import trees
from fedrun.support.trees import Tree
from fedrun.support.usercode import where_it_failed

_PROBLEM = "The model does not fit the data"


class Fit(NamedTuple):
    head: str  # the name of the last layer run that has a weight matrix
    call: Call
    output_format: OutputFormat


def fit_module(
    module: nn.Module, x: Tree, targets: Tree, rows: int, task: Task, data: FederatedData
) -> Fit:
    errors = []
    for call in possible_calls(module, x, data.preparation.file_format.item_key):
        try:
            with warnings.catch_warnings():
                # PyTorch says this when a model that expects a dict is tried on a tensor.
                warnings.filterwarnings("ignore", "Using a non-tuple sequence")
                return _fit_call(module, call, x, targets, rows, task, data)
        except UsageError as error:
            errors.append(error)
    raise errors[0]


def _fit_call(
    module: nn.Module,
    call: Call,
    x: Tree,
    targets: Tree,
    rows: int,
    task: Task,
    data: FederatedData,
) -> Fit:
    called = [""]
    args, kwargs = call.arguments(trees.copy(x))
    advice = _advice(x, data)
    with ExitStack() as hooks, explain_misfit(x, _PROBLEM, advice), torch.no_grad():
        for name, layer in module.named_modules():
            # A lazy layer's parameters have no axes until it has been called.
            has_matrix = any(is_lazy(p) or p.ndim > 1 for p in layer.parameters(recurse=False))
            if has_matrix and not isinstance(layer, torch.jit.ScriptModule):  # It takes no hooks.
                hook = layer.register_forward_pre_hook(lambda *_, name=name: called.append(name))
                hooks.enter_context(hook)
        outputs = module.eval()(*args, **kwargs)

    traits, expected = data.task_traits, task.output_shape(targets, data.outputs)
    class_axis = find_class_axis(task, traits)
    # fedrun numbers the classes of its own readers, so it knows them all. A user's ids are open.
    may_be_wider = data.has_live_targets or not data.labels
    output_format = fit_outputs(
        outputs, rows, expected, class_axis=class_axis, may_be_wider=may_be_wider
    )
    if output_format is None:
        if not isinstance(outputs, Tensor):
            advice = "For outputs of any structure, give a loss(outputs, targets) as `task`."
        given = list(outputs.shape) if isinstance(outputs, Tensor) else trees.describe(outputs)
        problem = f"{_describe_batch(x)} gives {given}, and the labels need {expected}."
        remedy = {"model": traits.usual_model} if traits.usual_model else None
        raise UsageError(f"{_PROBLEM}: {problem}\n{advice}", remedy)
    return Fit(called[-1], call, output_format)


@contextmanager
def explain_misfit(x: Tree, problem: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, UsageError) or is_out_of_memory(error):
            raise
        message = f"{problem}: {_describe_batch(x)} {where_it_failed(error)}\n{advice}"
        raise UsageError(message.strip()) from None


def _describe_batch(x: Tree) -> str:
    if isinstance(x, Tensor) and x.is_floating_point():
        return f"a batch of the shape {list(x.shape)}"
    return f"a batch of {trees.describe(x)}"


def _advice(x: Tree, data: FederatedData) -> str:
    if isinstance(x, dict):
        return "In a dict item, data.label names the targets, and data.features the model's inputs."
    if isinstance(x, list | tuple):
        return "The model gets the parts of the inputs as its arguments, in their order."
    if not isinstance(x, Tensor):
        return "fedrun calls this object's to(device), and cannot change its precision."
    if x.is_floating_point() or data.items:
        return "Give it the arguments input_shape and outputs, which fedrun fills in."
    return (
        "It holds token ids. The arguments outputs and token_spec, if it has them, give the sizes."
    )


def find_class_axis(task: Task, traits: Traits) -> int | None:
    """Return the axis of the logits if exactly one of its classes is true, and else None."""
    return task.class_axis if traits.takes_logits and not traits.averages_outputs else None
