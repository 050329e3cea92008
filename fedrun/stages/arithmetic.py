"""Sums that several stages need."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_BLOCK = 2**14  # columns that stay in the cache
_FEW_ROWS = 32


def portion(share: float, count: int) -> float:
    """As the user means it: 0.29 of 100 is 29, and not 28.999…"""
    return round(share * count, 9)


def norm(vector: Tensor) -> Tensor:
    """In double precision, in which single-precision values neither overflow nor lose digits."""
    return torch.linalg.vector_norm(vector, dtype=torch.float64)


def gram(rows: Tensor) -> Tensor:
    """All inner products of the rows, in double precision."""
    blocks = (block.double() for block in rows.split(_BLOCK if rows.is_cpu else 2**22, dim=1))
    return torch.stack([block @ block.T for block in blocks]).sum(0)


def gram_memory(start: Tensor, cohort: int, matrices: int) -> dict[str, float]:
    """For `memory_needed`: `gram` holds its blocks' products twice, and its caller `matrices`."""
    most = max(matrices, 2 * -(-len(start) // _BLOCK) + 1)
    return {f"the distances between {cohort:,} updates (see cohort)": 8 * most * cohort**2}


def middle_mean(rows: Tensor, cut: int) -> Tensor:
    """In each coordinate, the mean of the rows less the `cut` largest and the `cut` smallest."""
    kept = slice(cut, len(rows) - cut)
    if not rows.is_cpu:
        return rows.sort(0).values[kept].mean(0)
    columns = rows.reshape(len(rows), -1).split(_BLOCK, dim=1)
    means = [torch.from_numpy(_sorted(own.numpy())[kept]).mean(0) for own in columns]
    return torch.cat(means).view(rows.shape[1:])


def _sorted(block: np.ndarray) -> np.ndarray:
    """Each column of finite values. A few rows are sorted faster by comparing them whole."""
    if len(block) > _FEW_ROWS:
        return np.sort(block, axis=0)
    rows = list(block)
    for low, high in _comparisons(len(rows)):
        rows[low], rows[high] = np.minimum(rows[low], rows[high]), np.maximum(rows[low], rows[high])
    return np.stack(rows)


def _comparisons(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort."""
    for level in range((count - 1).bit_length()):
        run = 2**level
        for gap in (run >> halvings for halvings in range(level + 1)):
            for first in range(gap % run, count - gap, 2 * gap):
                for low in range(first, min(first + gap, count - gap)):
                    if low // (2 * run) == (low + gap) // (2 * run):
                        yield low, low + gap


def least_of_largest(sizes: Tensor, count: int) -> Tensor:
    """The smallest of the `count` largest values. NumPy's selection is ten times torch's."""
    if not sizes.is_cpu:
        return sizes.topk(count, sorted=False).values.min()
    values = sizes.numpy()
    if np.count_nonzero(is_used := values != 0) < count:
        return sizes.new_zeros(())
    # The zeros of a sparse model's update would make the selection very slow.
    return torch.tensor(np.partition(values[is_used], -count)[-count])
