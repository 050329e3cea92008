"""Compute convolutions on small feature maps as matrix products."""

from itertools import product
from math import ceil
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedrun.models.kernels import winograd
from fedrun.support.private_torch import is_under_vmap

SMALL_MAP_SIDE = 12  # the longest side of an output for which `convolve_small_map` pays


def output_size(size: tuple[int, int], stride: int) -> tuple[int, int]:
    return ceil(size[0] / stride), ceil(size[1] / stride)


class SmallMapConv(nn.Conv2d):
    """A bias-free convolution, padded by half its kernel, that picks its method by input size."""

    def forward(self, input: Tensor) -> Tensor:
        return convolve_small_map(input, self.weight, self.stride[0])


def convolve_small_map(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Convolve with a square kernel of an odd size, padded by half of that."""
    batch, channels, height, width = x.shape
    kernel = weight.shape[-1]
    if is_under_vmap(x):  # One matrix product serves all clients. cuDNN would loop over them.
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, *[kernel // 2] * 4))
        patches = padded.unfold(1, kernel, stride).unfold(2, kernel, stride).movedim(3, -1)
        return F.linear(patches.flatten(3), weight.movedim(1, -1).flatten(1)).movedim(-1, 1)
    fits_tiles = (kernel, stride) == (3, 1) and height == width and height % 4 == 0
    is_large_enough = channels >= 64 and batch * height * width >= 1024
    if fits_tiles and is_large_enough and winograd.is_usable(x):
        return winograd.convolve_padded(x, weight)
    return F.conv2d(x, weight, None, stride, kernel // 2)


class PatchConv(nn.Module):
    """Replace a bias-free `conv`, padded by half its kernel, for inputs of one small size.

    Only the taps (kernel positions) that meet real pixels are kept. On CIFAR, 6.9 of ResNet-18's
    11.2 million weights only ever multiply padding. `state_dict` returns those as zeros.
    """

    def __init__(self, conv: nn.Conv2d, size: tuple[int, int]) -> None:
        super().__init__()
        kernel, stride = conv.kernel_size[0], conv.stride[0]
        self.full_shape = conv.weight.shape
        self.output_size = output_size(size, stride)
        positions = list(product(*map(range, self.output_size)))
        padding = size[0] * size[1]  # the index after the last pixel, which stands for all padding

        def pixel(position: tuple[int, ...], tap: int) -> int:
            """Return the index of the input pixel that a tap reads at this output position."""
            y = position[0] * stride + tap // kernel - kernel // 2
            x = position[1] * stride + tap % kernel - kernel // 2
            return y * size[1] + x if 0 <= y < size[0] and 0 <= x < size[1] else padding

        self.taps = [t for t in range(kernel**2) if any(pixel(p, t) < padding for p in positions)]
        pixels = torch.tensor([pixel(p, tap) for p in positions for tap in self.taps])
        self.is_identity = pixels.tolist() == list(range(padding))
        # A product selects the pixels, since the deterministic GPU gradient of indexing must sort.
        self.selector = F.one_hot(pixels, padding + 1)[:, :padding].contiguous()
        self.weight = nn.Parameter(self._select_taps(conv.weight.data))

    def forward(self, x: Tensor) -> Tensor:
        patches = x.permute(0, 2, 3, 1).flatten(1, 2)
        if not self.is_identity:
            self.selector = self.selector.to(self.weight.device, self.weight.dtype)
            patches = self.selector.expand(x.shape[0], -1, -1) @ patches
        rows = patches.reshape(-1, self.weight.shape[1])
        # Under vmap, the usual order would give the weight's gradient transposed.
        y = (self.weight @ rows.T).T if is_under_vmap(x) else F.linear(rows, self.weight)
        return y.view(x.shape[0], *self.output_size, -1).permute(0, 3, 1, 2)

    def _select_taps(self, full: Tensor) -> Tensor:
        """Reduce a kernel of [outputs, inputs, k, k] to [outputs, kept taps × inputs]."""
        return full.flatten(2)[:, :, self.taps].mT.flatten(1).contiguous()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        full = self.weight.new_zeros(self.full_shape)
        kept = self.weight.detach().unflatten(1, (len(self.taps), -1))
        full.flatten(2)[:, :, self.taps] = kept.mT
        destination[prefix + "weight"] = full

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        key = prefix + "weight"
        super()._load_from_state_dict({key: self._select_taps(state_dict[key])}, prefix, *args)
