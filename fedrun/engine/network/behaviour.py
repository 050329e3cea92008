"""Watch one training step of a module, to find what the engine must allow for."""

import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedrun.engine.network.cost import Cost
from fedrun.engine.network.layers import DropoutKey

_RESHAPING = ("View", "Reshape", "UnsafeView", "Squeeze", "Unsqueeze", "ToCopy", "Clone", "Alias")


@dataclass(frozen=True)
class Behaviour:
    """What a module did in a trial training step."""

    has_unused_parameters: bool  # whether some trainable parameter gets no gradient
    dropout_segments: int  # the value of `DropoutKey.uses` after one forward pass
    recomputes_dropout: bool  # in the backward pass, where only torch's generator repeats a mask
    draws_in_python: bool  # from `random` or NumPy, which `vmap` would do once for all clients
    changed_attributes: list[
        str
    ]  # attributes that change in a step, and are not parameters or buffers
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
