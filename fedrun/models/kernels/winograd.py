"""Compute 3×3 convolutions with Winograd's F(4×4, 3×3), for which PyTorch has no CPU kernel.

Each 6×6 input tile gives 4×4 outputs from 36 products per channel pair, not 144 (Lavin and Gray,
CVPR 2016). With the transforms Bᵀ, G and Aᵀ, a tile's outputs are Aᵀ[(GwGᵀ) ⊙ (BᵀxB)]A.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _vandermonde(terms: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial at five points and at infinity."""
    points = [0, 1, -1, 0.5, -2]  # These give less rounding error than the usual 0, ±1, ±2.
    return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])


_BT, _G, _AT = np.linalg.inv(_vandermonde(6)).T, _vandermonde(3), _vandermonde(4).T


_is_switched_off = ContextVar("is_switched_off", default=False)


@contextmanager
def switched_off() -> Iterator[None]:
    """Make all convolutions call `conv2d`, for code that must see each layer's input."""
    token = _is_switched_off.set(True)
    try:
        yield
    finally:
        _is_switched_off.reset(token)


def is_switched_off() -> bool:
    return _is_switched_off.get()


def is_usable(x: Tensor) -> bool:
    is_plain_cpu = x.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
    return is_plain_cpu and not is_switched_off()


def convolve_padded(x: Tensor, weight: Tensor) -> Tensor:
    """Return `conv2d(x, weight, padding=1)` for a small square map whose side divides by 4."""
    batch, channels, side, _ = x.shape
    B_T, G, A_T = _line_transforms(side, x.dtype)
    tiles = side // 4
    # With the pixels outermost, each transform is one product along a whole axis.
    columns = (B_T @ x.permute(2, 3, 0, 1).reshape(side, -1)).view(6 * tiles, side, -1)
    spectra = B_T.expand(6 * tiles, -1, -1).bmm(columns).view(36 * tiles, -1, channels)
    kernels = G @ weight.permute(2, 3, 1, 0).reshape(9, -1)
    products = spectra.bmm(kernels.view(36 * tiles, channels, -1))
    rows = (A_T @ products.view(6, -1)).view(side, 6, -1)
    y = A_T.expand(side, -1, -1).bmm(rows).view(4, tiles, 4, tiles, batch, -1)
    return y.permute(4, 1, 0, 3, 2, 5).reshape(batch, side, side, -1).permute(0, 3, 1, 2)


def convolve_and_pool(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """Compute `max_pool2d(conv(x), 2)` with fewer multiplications, for an unpadded 3×3 `conv`."""
    batch, channels, height, width = x.shape
    rows, columns = (height - 2) // 4, (width - 2) // 4
    fits_tiles = (height % 4, width % 4) == (2, 2) and rows * columns >= 16
    if conv.bias is None or not fits_tiles or not is_usable(x):
        return F.max_pool2d(conv(x), 2)

    B_T, G, A_T = _tile_transforms(x.dtype)
    pixels = x.permute(0, 2, 3, 1).reshape(-1, channels)
    tiles = pixels.index_select(0, _tile_pixels(batch, height, width)).view(36, -1)
    kernels = G @ conv.weight.permute(2, 3, 1, 0).reshape(9, -1)
    products = (B_T @ tiles).view(36, -1, channels) @ kernels.view(36, channels, -1)
    # A tile's 16 outputs are four pooling windows, so pooling comes before the tiles are joined.
    windows = (A_T @ products.flatten(1)).view(1, 4, 4, -1).permute(0, 3, 1, 2)
    pooled = F.max_pool2d(windows, 2).permute(0, 2, 3, 1).reshape(2, 2, batch, rows, columns, -1)
    joined = pooled.permute(2, 3, 0, 4, 1, 5).reshape(batch, 2 * rows, 2 * columns, -1)
    return (joined + conv.bias).permute(0, 3, 1, 2)


@cache
def _line_transforms(side: int, dtype: torch.dtype) -> list[Tensor]:
    """Return Bᵀ for all tiles along one padded image axis, G for each row of tiles, and Aᵀ."""
    tiles = side // 4
    B_T = np.zeros((6, tiles, side + 2))
    for tile in range(tiles):
        B_T[:, tile, 4 * tile : 4 * tile + 6] = _BT
    matrices = B_T[..., 1:-1].reshape(-1, side), np.kron(_G.repeat(tiles, 0), _G), _AT.copy()
    return [torch.tensor(matrix, dtype=dtype) for matrix in matrices]


@cache
def _tile_transforms(dtype: torch.dtype) -> list[Tensor]:
    """Return Bᵀ, G and Aᵀ for flattened tiles."""
    return [torch.tensor(np.kron(matrix, matrix), dtype=dtype) for matrix in (_BT, _G, _AT)]


@lru_cache(32)
def _tile_pixels(batch: int, height: int, width: int) -> Tensor:
    """Return the pixel indices of all 6×6 tiles, ordered by position within the tile."""
    indices = torch.arange(batch * height * width).view(batch, height, width)
    return indices.unfold(1, 6, 4).unfold(2, 6, 4).permute(3, 4, 0, 1, 2).flatten()
