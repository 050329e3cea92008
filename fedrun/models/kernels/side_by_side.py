"""Convolve and pool for many clients at once, by putting their few channels side by side.

By default, `vmap` does not keep the channels-last format. This code keeps it, so the channels of
all clients together fill the CPU's vector registers.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedrun.support.private_torch import is_under_vmap


def convolve_and_pool(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """Return `max_pool2d(conv(x), 2)` for an unpadded `conv` with a bias."""
    if x.is_cpu and is_under_vmap(x):
        return _SideBySide.apply(x, conv.weight, conv.bias)
    return F.max_pool2d(conv(x), 2)


class _SideBySide(torch.autograd.Function):
    """Define a `vmap` rule. No `backward` is needed, since autograd records the rule's steps."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Save nothing. `vmap` requires this method to exist."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, *tensors: Tensor) -> tuple[Tensor, int]:
        clients = info.batch_size
        x, weight, bias = (
            tensor.expand(clients, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            for tensor, dim in zip(tensors, in_dims, strict=True)
        )
        maps = x.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)
        outputs = F.conv2d(maps, weight.flatten(0, 1), bias.flatten(), groups=clients)
        return F.max_pool2d(outputs, 2).unflatten(1, (clients, -1)), 1
