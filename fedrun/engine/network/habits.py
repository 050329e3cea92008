"""What a module does that the engine must allow for, as a first training step shows it."""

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
class Habits:
    cost: Cost
    has_unused: bool  # a parameter that gets no gradient
    dropout_calls: int
    recomputes_dropout: bool  # in the backward pass, where only torch's generator repeats a mask
    draws_in_python: bool  # from `random` or NumPy, which `vmap` would do once for all clients
    changing: list[str]  # attributes that change in a step, and are not parameters or buffers
    last_function: str  # "Softmax", "Sigmoid", or the name of another


def observe(
    module: nn.Module, step: Callable[[], Tensor], dropout: DropoutKey | None, cost: Cost
) -> Habits:
    """`step` gives the outputs for the same few rows and the same tensors each time."""
    attributes, generators = _plain_attributes(module), _python_generators()
    torch_generator = torch.get_rng_state()
    with cost:
        outputs = step()
    calls = dropout.uses if dropout else 0
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(outputs.sum(), trained, allow_unused=True)
    recomputes = bool(dropout and dropout.uses != calls)
    draws = _python_generators() != generators

    after = _plain_attributes(module)
    changing = [name for name in attributes if after.get(name) != attributes[name]]
    torch.set_rng_state(torch_generator)
    if not (changing or draws or step().allclose(outputs, equal_nan=True)):
        changing = ["a tensor"]
    return Habits(
        cost=cost,
        has_unused=any(gradient is None for gradient in gradients),
        dropout_calls=calls,
        recomputes_dropout=recomputes,
        draws_in_python=draws,
        changing=changing,
        last_function=_last_function(outputs),
    )


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {
        f"{prefix}.{name}".lstrip("."): repr(value)
        for prefix, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, int | float) and name != "training"
    }


def _python_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _last_function(outputs: Tensor) -> str:
    sums = outputs.detach().sum(-1)
    if outputs.shape[-1] > 1 and outputs.min() >= 0 and sums.allclose(torch.ones_like(sums)):
        return "Softmax"
    node: Any = outputs.grad_fn
    while node and node.name().startswith(_RESHAPING):
        node = node.next_functions[0][0]
    return node.name().partition("Backward")[0] if node else ""
