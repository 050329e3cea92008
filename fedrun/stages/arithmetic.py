"""Numerical helpers that several stages share."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_BLOCK = 2**14  # the number of columns to process at once, so that they stay in the CPU's cache


def portion(share: float, count: int) -> float:
    """Return `share * count` without rounding error, so that 0.29 of 100 is 29 and not 28.999…"""
    return round(share * count, 9)


def norm(vector: Tensor) -> Tensor:
    """Return the L2 norm in float64, where float32 values neither overflow nor lose digits."""
    return torch.linalg.vector_norm(vector, dtype=torch.float64)


def gram(rows: Tensor) -> Tensor:
    """Return the inner products of all pairs of rows, [rows, rows], in float64."""
    blocks = (block.double() for block in rows.split(_BLOCK if rows.is_cpu else 2**22, dim=1))
    return torch.stack([block @ block.T for block in blocks]).sum(0)


def gram_memory(start: Tensor, cohort: int, matrices: int) -> dict[str, float]:
    """Return `memory_needed` for a stage that calls `gram`, then holds `matrices` such results."""
    inside_gram = 2 * math.ceil(len(start) / _BLOCK) + 1  # Each block's product is held twice.
    peak = max(matrices, inside_gram)
    return {f"the distances between {cohort:,} updates (see cohort)": 8 * peak * cohort**2}


def trimmed_mean(rows: Tensor, cut: int) -> Tensor:
    """Return the mean of each column without its `cut` largest and `cut` smallest values."""
    middle = slice(cut, len(rows) - cut)
    if not rows.is_cpu:
        return rows.sort(0).values[middle].mean(0)
    blocks = rows.reshape(len(rows), -1).split(_BLOCK, dim=1)
    means = [torch.from_numpy(_sort_columns(block.numpy())[middle]).mean(0) for block in blocks]
    return torch.cat(means).view(rows.shape[1:])


def _sort_columns(block: np.ndarray) -> np.ndarray:
    """Sort each column. All values must be finite.

    Up to 32 rows go through a sorting network, which compares whole rows at once. For 10 rows that
    is about 4 times as fast as `np.sort`; `np.partition` and torch's functions are slower still.
    """
    if len(block) > 32:
        return np.sort(block, axis=0)
    rows = list(block)
    for low, high in _comparisons(len(rows)):
        rows[low], rows[high] = np.minimum(rows[low], rows[high]), np.maximum(rows[low], rows[high])
    return np.stack(rows)


def _comparisons(count: int) -> Iterator[tuple[int, int]]:
    """Yield the pairs of positions that Batcher's odd-even merge sort compares, in order."""
    for level in range((count - 1).bit_length()):
        run = 2**level
        for gap in (run >> halvings for halvings in range(level + 1)):
            for first in range(gap % run, count - gap, 2 * gap):
                for low in range(first, min(first + gap, count - gap)):
                    if low // (2 * run) == (low + gap) // (2 * run):
                        yield low, low + gap


def kth_largest(magnitudes: Tensor, k: int) -> Tensor:
    """Return the k-th largest of values ≥ 0. On a CPU, NumPy is ten times as fast as torch."""
    if not magnitudes.is_cpu:
        return magnitudes.topk(k, sorted=False).values.min()
    values = magnitudes.numpy()
    nonzero = values[values != 0]  # The many zeros of a sparse update make `partition` very slow.
    if len(nonzero) < k:
        return magnitudes.new_zeros(())
    return torch.tensor(np.partition(nonzero, -k)[-k])
