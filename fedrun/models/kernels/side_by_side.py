"""A thin convolution and its pooling for batched clients, with their channels side by side.

`vmap`'s own rules leave channels-last. Kept in it, the clients fill each other's vectors.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedrun.support.private_torch import is_under_vmap


def convolve_and_pool(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """`max_pool2d(conv(x), 2)` for an unpadded `conv` with a bias."""
    if x.is_cpu and is_under_vmap(x):
        return _SideBySide.apply(x, conv.weight, conv.bias)
    return F.max_pool2d(conv(x), 2)


class _SideBySide(torch.autograd.Function):
    """Only a rule for `vmap`. Autograd follows the operations in it."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """`vmap` asks for this method, and nothing needs saving."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, *tensors: Tensor) -> tuple[Tensor, int]:
        clients = info.batch_size
        x, weight, bias = (
            own.expand(clients, *own.shape) if dim is None else own.movedim(dim, 0)
            for own, dim in zip(tensors, in_dims, strict=True)
        )
        maps = x.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)
        outputs = F.conv2d(maps, weight.flatten(0, 1), bias.flatten(), groups=clients)
        return F.max_pool2d(outputs, 2).unflatten(1, (clients, -1)), 1
