"""Adapt the layers that would train wrongly: dropout, BatchNorm, embeddings and a final softmax."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, wrap_torch_function

from fedrun.errors import UsageError
from fedrun.support.private_torch import BatchNormBase

# A dropout mask hashes a 32-bit counter. Each call takes one or more unused segments of its range.
COUNTER_SEGMENTS, SEGMENT_SIZE = 64, 2**24


@dataclass
class DropoutKey:
    """The current batch's random key, shared by all of a module's dropout layers."""

    value: Tensor | int = 0
    uses: int = 0  # the segments of the counter that this forward pass has taken
    enabled: bool = True  # If false, the layers draw from torch's generator.


class KeyedDropout(nn.Dropout):
    """Dropout whose mask is a hash of the key, so it is the same under `vmap` and on any device."""

    key: DropoutKey

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and self.key.enabled):
            return super().forward(input)
        earlier_segments = self.key.uses
        self.key.uses += max(1, math.ceil(input.numel() / SEGMENT_SIZE))
        return keyed_dropout(input, self.p, self.key.value, earlier_segments, self.inplace)


@wrap_torch_function(lambda input, *_: [input])  # A trace then sees it as one call.
def keyed_dropout(
    input: Tensor, rate: float, key: Tensor | int, earlier_segments: int, inplace: bool
) -> Tensor:
    first = first_counter(earlier_segments)
    counter = torch.arange(first, first + input.numel(), dtype=torch.int32, device=input.device)
    bits = _hash(counter.mul_(-0x61C88647) + key)
    if lap := earlier_segments // COUNTER_SEGMENTS:  # The counter has wrapped around.
        bits = _hash(bits + lap)
    keep = bits.view(input.shape) >= dropout_threshold(rate)
    factors = keep.to(input.dtype).div_(1 - rate)
    return input.mul_(factors) if inplace else input * factors


def first_counter(earlier_segments: int) -> int:
    return (earlier_segments + 1) % COUNTER_SEGMENTS * SEGMENT_SIZE


def dropout_threshold(rate: float) -> int:
    """Return the number below which a signed 32-bit hash falls at this rate."""
    return round(rate * 2**32) - 2**31


def _hash(bits: Tensor) -> Tensor:
    """Mix the bits of signed 32-bit integers, in the way of MurmurHash3."""
    for factor in (-0x7A143595, -0x3D4D51CB):
        bits = (bits ^ (bits >> 15)).mul_(factor)
    return bits


def use_keyed_dropout(module: nn.Module) -> DropoutKey | None:
    """Make every `nn.Dropout` a `KeyedDropout`. Return their key, or None if there are none."""
    key = DropoutKey()
    layers = [layer for layer in module.modules() if type(layer) is nn.Dropout and layer.p < 1]
    for layer in layers:
        layer.__class__ = KeyedDropout  # Hooks and references to the same object stay valid.
        vars(layer)["key"] = key
    return key if layers else None


def guard_batch_norm(module: nn.Module) -> bool:
    """Make BatchNorm use its running statistics for a batch with only one value per channel.

    Such a batch has no variance. Return whether the module has any BatchNorm layer.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, BatchNormBase)]
    was_training: list[bool] = []  # holds one item while a layer runs on such a batch

    def before(layer: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x = inputs[0]
        if x.numel() != x.shape[1]:
            return inputs
        was_training.append(layer.training)
        layer.eval()
        # A layer without running statistics sees the value twice, and so gives its bias.
        return (torch.cat([x, x]),) if layer.running_mean is None else inputs

    def after(layer: nn.Module, _inputs: Any, output: Tensor | None) -> Tensor | None:
        if not was_training:
            return output
        layer.train(was_training.pop())
        return None if output is None else output[:1]

    for layer in layers:
        layer.register_forward_pre_hook(before)
        layer.register_forward_hook(after, always_call=True)
    return bool(layers)


class BatchedEmbeddings(TorchFunctionMode):
    """Make embeddings correct under `vmap`, which joins all clients' tables into one. Otherwise,
    later clients would train their padding rows, and too large an id would read the next table."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding:
            return _embedding(*args, **(kwargs or {}))
        if func is torch.embedding:
            raise NotImplementedError("torch.embedding; use nn.Embedding")
        return func(*args, **(kwargs or {}))


def _embedding(input: Tensor, weight: Tensor, padding_idx: int | None, **options: Any) -> Tensor:
    if options["max_norm"] is not None or options["scale_grad_by_freq"]:
        raise NotImplementedError("an embedding with max_norm or scale_grad_by_freq")
    valid_ids = torch.arange(len(weight), device=input.device)
    ids = valid_ids.gather(0, input.flatten().long()).view(input.shape)  # Any other id raises.
    vectors = F.embedding(ids, weight)
    if padding_idx is None:
        return vectors
    return torch.where((ids == padding_idx % len(weight)).unsqueeze(-1), vectors.detach(), vectors)


def convert_to_logits(module: nn.Module, ends_in: str) -> None:
    """Undo a final softmax or sigmoid by a forward hook, because the loss applies it again."""
    if ends_in not in ("softmax", "sigmoid"):
        return
    if isinstance(module, torch.jit.ScriptModule):
        raise UsageError(f"The model ends in {ends_in}. Remove that step, and return logits.")
    module.register_forward_hook(_log if ends_in == "softmax" else _logit)


def _log(_module: nn.Module, _inputs: Any, outputs: Tensor) -> Tensor:
    return outputs.clamp(min=torch.finfo(outputs.dtype).tiny).log()


def _logit(_module: nn.Module, _inputs: Any, outputs: Tensor) -> Tensor:
    return outputs.logit(torch.finfo(outputs.dtype).eps)
