"""Call a model on inputs of any structure, and bring its outputs into the task's form."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedrun.contracts.task import logits_of, with_two_logits
from fedrun.support import trees
from fedrun.support.trees import Tree


@dataclass(frozen=True)
class Call:
    """How a batch's inputs become the model's arguments."""

    spreads: bool = False  # whether it is `model(*x)` or `model(**x)`, and not `model(x)`
    key: str | None = None  # If set, x is first put into a dict under this key.

    def arguments(self, x: Tree) -> tuple[tuple, dict[str, Any]]:
        x = x if self.key is None else {self.key: x}
        if not self.spreads:
            return (x,), {}
        return ((), dict(x)) if isinstance(x, Mapping) else (tuple(x), {})


def possible_calls(module: nn.Module, x: Tree, key: str | None) -> list[Call]:
    """Return the ways to call the module, likeliest first. `key` is x's in a dict item, if any."""
    is_several = type(x) in (list, tuple) or isinstance(x, Mapping)
    if isinstance(module, torch.jit.ScriptModule):
        return [Call(is_several)]
    parameters = inspect.signature(module.forward).parameters
    if key in list(parameters)[1:]:
        return [Call(spreads=True, key=key)]
    kinds = [parameter.kind for parameter in parameters.values()]
    takes_one = kinds == [inspect.Parameter.POSITIONAL_OR_KEYWORD]
    if is_several:
        is_that_one = list(x) == list(parameters) if isinstance(x, Mapping) else len(x) == 1
        return [Call(spreads=is_that_one or not takes_one)]
    return [Call()] if key is None else [Call(), Call(not takes_one, key)]


@dataclass(frozen=True)
class OutputFormat:
    """How the model's outputs become what the task's hooks take."""

    values_per_row: int
    is_one_tensor: bool  # whether the model returns a single tensor with an entry for each row
    is_untouched: bool = True
    row_length: int | None = None  # Set if the outputs are [rows, row_length], perhaps squeezed.
    one_logit_axis: int | None = None  # Set if a single logit on this axis stands for two classes.
    count: int | None = None  # the number of classes, if the model has more than the data shows

    @property
    def has_logits(self) -> bool:
        """Whether the task gets one tensor with an entry for each row."""
        return self.is_one_tensor or not self.is_untouched

    def __call__(self, outputs: Tree, dtype: torch.dtype) -> Tree:
        if self.is_untouched:
            return trees.map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, outputs)
        logits = logits_of(outputs).to(dtype)
        if self.row_length:
            logits = logits.reshape(-1, self.row_length)
        if self.one_logit_axis is not None:
            logits = with_two_logits(logits, self.one_logit_axis)
        return logits


def fit_outputs(
    outputs: Tree,
    rows: int,
    expected: list[int] | None,
    *,
    class_axis: int | None,  # None unless the outputs are logits of which one class is true
    may_be_wider: bool,  # whether the model may know classes that the data does not show
) -> OutputFormat | None:
    """Return how these outputs are brought to the `expected` shape, or None if they cannot be."""
    values = sum(tensor.numel() for tensor in trees.tensors_in(outputs)) // rows
    is_one_tensor = isinstance(outputs, Tensor) and outputs.shape[:1] == (rows,)
    if expected is None:
        return OutputFormat(values, is_one_tensor)
    if not isinstance(logits := logits_of(outputs), Tensor):
        return None
    shape, row_length, one_logit_axis, count = list(logits.shape), None, None, None
    if len(expected) == 2:
        shape = [*shape, 1] if len(shape) == 1 else shape
        row_length = shape[-1] if shape else None
    if class_axis is not None and len(shape) == len(expected):
        width, classes = shape[class_axis], expected[class_axis]
        if (width, classes) == (1, 2):
            one_logit_axis, shape[class_axis] = class_axis, classes
        elif width > classes and may_be_wider:
            count, shape[class_axis] = width, classes
    if shape != expected:
        return None
    return OutputFormat(values, is_one_tensor, False, row_length, one_logit_axis, count)
