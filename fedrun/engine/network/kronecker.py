"""Compute the Kronecker factors of a module's dense and convolutional layers on one batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedrun.models.kernels import winograd


class _Call(NamedTuple):
    name: str  # of the layer's weight
    inputs: Tensor  # [rows × positions, features], with a last column of ones for a bias
    outputs: Tensor
    channel_axis: int  # of the outputs


class _Recorder(TorchFunctionMode):
    """Record the calls of `linear` and of ungrouped `conv2d` that use a trained parameter."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._names = {id(p): name for name, p in module.named_parameters() if p.requires_grad}
        self.calls: list[_Call] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = func(*args, **(kwargs or {}))
        if func not in (F.linear, F.conv2d):
            return outputs
        order = "input", "weight", "bias", "stride", "padding", "dilation", "groups"
        given = dict(zip(order, args, strict=False)) | (kwargs or {})
        x, weight = given["input"].detach(), given["weight"]
        has_patches = given.get("groups", 1) == 1 and not isinstance(given.get("padding"), str)
        if id(weight) not in self._names or not has_patches:
            return outputs
        if func is F.conv2d:
            options = {key: given[key] for key in ("dilation", "padding", "stride") if key in given}
            x = F.unfold(x, weight.shape[2:], **options).mT
        x = x.reshape(-1, x.shape[-1]).to(weight.dtype)
        x = x if given.get("bias") is None else F.pad(x, (0, 1), value=1)
        self.calls.append(_Call(self._names[id(weight)], x, outputs, 1 if func is F.conv2d else -1))
        return outputs.clone()  # The next layer may work in place.


def kronecker_sums(
    module: nn.Module, total_loss: Callable[[], Tensor], rows: int
) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the factors of `Clients.kronecker_factors`, summed over a batch of `rows` rows."""
    with torch.enable_grad(), winograd.switched_off():
        with _Recorder(module) as recorder:
            loss = total_loss()
        outputs = [call.outputs for call in recorder.calls]
        gradients = torch.autograd.grad(loss, outputs, materialize_grads=True) if outputs else ()
    inputs: dict[str, list[Tensor]] = {}
    errors: dict[str, list[Tensor]] = {}
    for call, gradient in zip(recorder.calls, gradients, strict=True):  # A layer may run twice.
        inputs.setdefault(call.name, []).append(call.inputs)
        by_position = gradient.movedim(call.channel_axis, -1).flatten(0, -2)
        errors.setdefault(call.name, []).append(by_position.to(call.inputs))
    factors = {}
    for name in inputs:
        a, g = torch.cat(inputs[name]), torch.cat(errors[name])
        factors[name] = a.T @ a * (rows / len(a)), g.T @ g
    return factors
