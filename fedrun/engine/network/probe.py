"""Run a module on one batch, to check that it fits the data and to see what it does and costs."""

import math
import pickle
import random
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from fedrun.engine.network.layers import DropoutKey
from fedrun.errors import UsageError
from fedrun.support.private_torch import is_view

_ADVICE = "Give it the arguments input_shape and outputs, which fedrun fills in."
_ADVICE_FOR_IDS = "The arguments outputs and token_spec, if the model has them, give the sizes."
_RESHAPING = ("View", "Reshape", "UnsafeView", "Squeeze", "Unsqueeze", "ToCopy", "Clone", "Alias")


def check_and_find_head(module: nn.Module, x: Tensor, expected_shape: list[int]) -> str:
    """Check the outputs for `x`. Return the name of the last layer run that has a weight matrix."""
    called = [""]
    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            # A lazy layer's parameters have no axes until it has been called.
            has_matrix = any(is_lazy(p) or p.ndim > 1 for p in layer.parameters(recurse=False))
            if has_matrix and not isinstance(layer, torch.jit.ScriptModule):  # It takes no hooks.
                hook = layer.register_forward_pre_hook(lambda *_, name=name: called.append(name))
                hooks.enter_context(hook)
        _check_outputs(module, x, expected_shape)
    return called[-1]


def _check_outputs(module: nn.Module, x: Tensor, expected: list[int]) -> None:
    problem = f"The model does not fit the data: a batch of the shape {list(x.shape)}"
    advice = _ADVICE if x.is_floating_point() else f"It holds token ids. {_ADVICE_FOR_IDS}"
    try:
        with torch.no_grad():
            outputs = module.eval()(x.clone())
    except (RuntimeError, ValueError, IndexError) as error:
        torch_dir = Path(torch.__file__).parent
        frames = traceback.extract_tb(error.__traceback__)
        last = [frame for frame in frames if not Path(frame.filename).is_relative_to(torch_dir)][-1]
        raise UsageError(
            f"{problem} fails in {last.filename}, line {last.lineno}: {error}\n{advice}"
        ) from None
    shape = list(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
    if expected not in (shape, [*shape, 1]):
        raise UsageError(f"{problem} gives {shape}, and the labels need {expected}.\n{advice}")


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
    module: nn.Module, forward: Callable[[], Tensor], dropout: DropoutKey | None, cost: Cost
) -> Behaviour:
    """Run a trial step and fill in `cost`. `forward` must always use the same batch and weights."""
    before = _numeric_attributes(module)
    python_rng_state, torch_rng_state = _python_rng_state(), torch.get_rng_state()
    with cost:
        outputs = forward()
    dropout_segments = dropout.uses if dropout else 0
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(outputs.sum(), trainable, allow_unused=True)
    recomputes_dropout = dropout is not None and dropout.uses != dropout_segments
    draws_in_python = _python_rng_state() != python_rng_state

    after = _numeric_attributes(module)
    changing = [name for name in before if after.get(name) != before[name]]
    torch.set_rng_state(torch_rng_state)
    if not (changing or draws_in_python or forward().allclose(outputs, equal_nan=True)):
        changing = ["a tensor"]  # Nothing else explains why a second pass differs.
    return Behaviour(
        has_unused_parameters=any(gradient is None for gradient in gradients),
        dropout_segments=dropout_segments,
        recomputes_dropout=recomputes_dropout,
        draws_in_python=draws_in_python,
        changed_attributes=changing,
        last_function=_last_function(outputs),
    )


def _numeric_attributes(module: nn.Module) -> dict[str, Any]:
    return {
        f"{prefix}.{name}".lstrip("."): repr(value)
        for prefix, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, int | float) and name != "training"
    }


def _python_rng_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _last_function(outputs: Tensor) -> str:
    sums = outputs.detach().sum(-1)
    if outputs.shape[-1] > 1 and outputs.min() >= 0 and sums.allclose(torch.ones_like(sums)):
        return "Softmax"
    node: Any = outputs.grad_fn
    while node and node.name().startswith(_RESHAPING):
        node = node.next_functions[0][0]
    return node.name().partition("Backward")[0] if node else ""
