"""The two changes that the engine makes to a module's layers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


@dataclass
class DropoutKey:
    """The current batch's random key, shared by all of a module's dropout layers."""

    value: Tensor | int = 0
    uses: int = 0
    in_use: bool = True


class KeyedDropout(nn.Dropout):
    """Its mask is a hash of the key, so it is the same batched or alone, on any device."""

    def __init__(self, p: float, key: DropoutKey) -> None:
        super().__init__(p)
        self.key = key

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and self.key.in_use):
            return super().forward(input)
        self.key.uses += 1
        first = self.key.uses << 24 & 0x3FFFFFFF
        counter = torch.arange(first, first + input.numel(), dtype=torch.int32, device=input.device)
        bits = counter.mul_(-0x61C88647) + self.key.value
        for factor in (-0x7A143595, -0x3D4D51CB):  # MurmurHash3's mixing, on signed integers
            bits = (bits ^ (bits >> 15)).mul_(factor)
        keep = bits.view(input.shape) >= round(self.p * 2**32) - 2**31
        return input * keep.to(input.dtype).div_(1 - self.p)


def key_dropout(module: nn.Module) -> DropoutKey | None:
    """Replace every `nn.Dropout`. Returns their key, or none if there is no such layer."""
    key, found = DropoutKey(), False
    for parent in list(module.modules()):
        for name, child in parent._modules.items():
            if type(child) is nn.Dropout and child.p < 1:
                parent._modules[name], found = KeyedDropout(child.p, key), True
    return key if found else None


def guard_batch_norm(module: nn.Module) -> bool:
    """One value per channel has no variance, so such a batch uses the running statistics.

    Returns whether the module has any BatchNorm layer.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
    lone: list[bool] = []  # for the layer that is running on one value: whether it was training

    def before(layer: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x = inputs[0]
        if x.numel() != x.shape[1]:
            return inputs
        lone.append(layer.training)
        layer.eval()
        # A layer without running statistics sees the value twice, and so gives its bias.
        return (torch.cat([x, x]),) if layer.running_mean is None else inputs

    def after(layer: nn.Module, _inputs: Any, output: Tensor | None) -> Tensor | None:
        if not lone:
            return output
        layer.train(lone.pop())
        return None if output is None else output[:1]

    for layer in layers:
        layer.register_forward_pre_hook(before)
        layer.register_forward_hook(after, always_call=True)
    return bool(layers)
