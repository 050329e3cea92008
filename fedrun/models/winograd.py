"""A 3×3 convolution followed by 2×2 max-pooling, by Winograd's F(4×4, 3×3).

Each 6×6 input tile gives 4×4 outputs from 36 products per channel pair, not 144 (Lavin and Gray,
CVPR 2016). PyTorch has no such kernel for CPUs, so it is written as three matrix products.
"""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_POINTS = np.array([0, 1, -1, 0.5, -2])  # and infinity; these round less than 0, ±1, ±2


def convolve_and_pool(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """`max_pool2d(conv(x), 2)` for an unpadded 3×3 `conv`."""
    count, channels, height, width = x.shape
    rows, columns = (height - 2) // 4, (width - 2) // 4
    fits_tiles = (height % 4, width % 4) == (2, 2) and rows * columns >= 16
    if (
        conv.bias is None
        or not fits_tiles
        or x.device.type != "cpu"
        or torch.is_autocast_enabled("cpu")
    ):
        return F.max_pool2d(conv(x), 2)

    of_tile, of_kernel, to_outputs = _transforms(x.dtype)
    pixels = x.permute(0, 2, 3, 1).reshape(-1, channels)
    tiles = pixels.index_select(0, _tile_pixels(count, height, width)).view(36, -1)
    kernels = of_kernel @ conv.weight.permute(2, 3, 1, 0).reshape(9, -1)
    products = (of_tile @ tiles).view(36, -1, channels) @ kernels.view(36, channels, -1)
    # A tile's 16 outputs are four pooling windows, so pooling comes before the tiles are joined.
    windows = (to_outputs @ products.flatten(1)).view(1, 4, 4, -1).permute(0, 3, 1, 2)
    pooled = F.max_pool2d(windows, 2).permute(0, 2, 3, 1).reshape(2, 2, count, rows, columns, -1)
    joined = (pooled + conv.bias).permute(2, 5, 3, 0, 4, 1)
    return joined.reshape(count, -1, 2 * rows, 2 * columns)


@cache
def _transforms(dtype: torch.dtype) -> list[Tensor]:
    """Bᵀ, G and Aᵀ for flattened tiles, from polynomial interpolation at the points."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    matrices = np.linalg.inv(evaluation(6)).T, evaluation(3), evaluation(4).T
    return [torch.tensor(np.kron(matrix, matrix), dtype=dtype) for matrix in matrices]


def _tile_pixels(count: int, height: int, width: int) -> Tensor:
    """For each of a tile's 36 places, that pixel of every tile of every image."""
    numbers = torch.arange(count * height * width).view(count, height, width)
    return numbers.unfold(1, 6, 4).unfold(2, 6, 4).permute(3, 4, 0, 1, 2).flatten()
