"""The changes that the engine makes to a module's layers."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedrun.support.private_torch import BatchNorm

STRETCHES, _STRETCH = 64, 2**24  # of the 32-bit counter behind the masks


@dataclass
class DropoutKey:
    """The current batch's random key, shared by all of a module's dropout layers."""

    value: Tensor | int = 0
    uses: int = 0  # stretches of the counter that this pass has taken
    in_use: bool = True


class KeyedDropout(nn.Dropout):
    """Its mask is a hash of the key, so it is the same batched or alone, on any device."""

    key: DropoutKey

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and self.key.in_use):
            return super().forward(input)
        lap, stretch = self.key.uses // STRETCHES, (self.key.uses + 1) % STRETCHES
        self.key.uses += max(1, math.ceil(input.numel() / _STRETCH))
        first = stretch * _STRETCH
        counter = torch.arange(first, first + input.numel(), dtype=torch.int32, device=input.device)
        bits = _mixed(counter.mul_(-0x61C88647) + self.key.value)
        if lap:  # The counter has come round again.
            bits = _mixed(bits + lap)
        keep = bits.view(input.shape) >= round(self.p * 2**32) - 2**31
        factors = keep.to(input.dtype).div_(1 - self.p)
        return input.mul_(factors) if self.inplace else input * factors


def _mixed(bits: Tensor) -> Tensor:
    """MurmurHash3's mixing, on signed integers."""
    for factor in (-0x7A143595, -0x3D4D51CB):
        bits = (bits ^ (bits >> 15)).mul_(factor)
    return bits


def key_dropout(module: nn.Module) -> DropoutKey | None:
    """Key every `nn.Dropout`. Returns their key, or none if there is no such layer."""
    key, found = DropoutKey(), False
    for layer in module.modules():
        if type(layer) is nn.Dropout and layer.p < 1:
            # The same object, so that its hooks and any other reference to it still hold.
            layer.__class__, found = KeyedDropout, True
            vars(layer)["key"] = key
    return key if found else None


def guard_batch_norm(module: nn.Module) -> bool:
    """One value per channel has no variance, so such a batch uses the running statistics.

    Returns whether the module has any BatchNorm layer.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, BatchNorm)]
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


class BatchedEmbeddings(TorchFunctionMode):
    """`vmap` joins the clients' tables into one. So it would spare only the first client's padding
    row, and an id past the end would read the next client's table."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.embedding:
            return _embedding(*args, **(kwargs or {}))
        if function is torch.embedding:
            raise NotImplementedError("torch.embedding; use nn.Embedding")
        return function(*args, **(kwargs or {}))


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if max_norm is not None or scale_grad_by_freq:
        raise NotImplementedError("an embedding with max_norm or scale_grad_by_freq")
    within_table = torch.arange(len(weight), device=input.device)
    ids = within_table.gather(0, input.flatten().long()).view(input.shape)
    vectors = F.embedding(ids, weight)
    if padding_idx is None:
        return vectors
    return torch.where((ids == padding_idx % len(weight)).unsqueeze(-1), vectors.detach(), vectors)
