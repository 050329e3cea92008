"""Run a module on one batch, to see what it does and what it costs."""

import math
import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedrun.engine.network.layers import DropoutKey
from fedrun.support import trees
from fedrun.support.private_torch import is_view
from fedrun.support.trees import Tree

_RESHAPING = ("View", "Reshape", "UnsafeView", "Squeeze", "Unsqueeze", "ToCopy", "Clone", "Alias")


class Cost(TorchFunctionMode):
    """Add up the cost per example of the forward pass that runs inside this context."""

    def __init__(self, batch_size: int, parameter_count: int) -> None:
        super().__init__()
        self._batch_size, self._parameter_count = batch_size, parameter_count
        self._products = 0  # multiplications in matrix products and convolutions
        self.functions: set[str] = set()  # the names of the torch functions that were called
        self.activations = 0  # the output values of all operations
        self.largest_activation = 0  # the output values of the largest operation

    @property
    def flops(self) -> float:
        """Estimate an example's forward and backward FLOPs in matrix products and convolutions."""
        return 6.0 * max(self._products, self._parameter_count)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        self.functions.add(name)
        if name == "lstm":  # Every weight is used at every position, and four gates are stored.
            x, weights, layer_count = args[0], args[2], args[4]
            positions = x.numel() // x.shape[-1] // self._batch_size
            self._products += positions * sum(map(Tensor.numel, weights))
            self.activations += 6 * layer_count * result[0].numel() // self._batch_size
            outputs = result[0].numel() // self._batch_size
            self.largest_activation = max(self.largest_activation, outputs)
        if not isinstance(result, Tensor) or not result.requires_grad:
            return result
        values = result.numel() // self._batch_size
        if len(args) > 1 and name.startswith(("linear", "conv")):
            self._products += values * math.prod(args[1].shape[1:])
        elif len(args) > 1 and name == "addmm":
            self._products += values * args[1].shape[-1]
        elif args and name.strip("_") in ("matmul", "mm", "bmm"):
            self._products += values * args[0].shape[-1]
        elif is_view(result) or any(result is argument for argument in args):
            return result  # A view or an in-place operation takes no new memory.
        self.activations += values
        self.largest_activation = max(self.largest_activation, values)
        return result


@dataclass(frozen=True)
class Behaviour:
    has_unused_parameters: bool  # whether some trainable parameter gets no gradient
    dropout_segments: int  # the value of `DropoutKey.uses` after one forward pass
    recomputes_dropout: bool  # in the backward pass, where only torch's generator repeats a mask
    draws_in_python: bool  # from `random` or NumPy, which `vmap` would do once for all clients
    changed_attributes: list[str]  # changed by a step, but neither parameters nor buffers
    last_function: str  # the operation that made the outputs, such as "Softmax" or "Addmm"


def observe_step(
    module: nn.Module, forward: Callable[[], Tree], dropout: DropoutKey | None, cost: Cost
) -> Behaviour:
    """Run a trial step and fill in `cost`. `forward` must always use the same batch and weights."""
    before = _numeric_attributes(module)
    python_state, torch_rng_state = python_rng_state(), torch.get_rng_state()
    with cost:
        outputs = forward()
    dropout_segments = dropout.uses if dropout else 0
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    sums = [tensor.sum() for tensor in trees.tensors_in(outputs) if tensor.requires_grad]
    # Outputs that hide their tensors, as a distribution does, show nothing about the parameters.
    gradients = torch.autograd.grad(sums, trainable, allow_unused=True) if sums else (None,)
    recomputes_dropout = dropout is not None and dropout.uses != dropout_segments
    draws_in_python = python_rng_state() != python_state

    after = _numeric_attributes(module)
    changing = [name for name in before if after.get(name) != before[name]]
    torch.set_rng_state(torch_rng_state)
    if not (changing or draws_in_python or _are_close(forward(), outputs)):
        changing = ["a tensor"]  # Nothing else explains why a second pass differs.
    return Behaviour(
        has_unused_parameters=any(gradient is None for gradient in gradients),
        dropout_segments=dropout_segments,
        recomputes_dropout=recomputes_dropout,
        draws_in_python=draws_in_python,
        changed_attributes=changing,
        last_function=_last_function(outputs) if isinstance(outputs, Tensor) else "",
    )


def _are_close(a: Tree, b: Tree) -> bool:
    pairs = zip(trees.tensors_in(a), trees.tensors_in(b), strict=True)
    return all(x.allclose(y, equal_nan=True) for x, y in pairs)


def _numeric_attributes(module: nn.Module) -> dict[str, Any]:
    return {
        f"{prefix}.{name}".lstrip("."): repr(value)
        for prefix, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, int | float) and name != "training"
    }


def python_rng_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _last_function(outputs: Tensor) -> str:
    sums = outputs.detach().sum(-1)
    if (
        outputs.ndim > 1
        and outputs.shape[-1] > 1
        and outputs.min() >= 0
        and sums.allclose(torch.ones_like(sums))
    ):
        return "Softmax"
    node: Any = outputs.grad_fn
    while node and node.name().startswith(_RESHAPING):
        node = node.next_functions[0][0]
    return node.name().partition("Backward")[0] if node else ""
