"""Sums that several stages need."""

import numpy as np
import torch
from torch import Tensor

_BLOCK = 2**14  # columns that stay in the cache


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


def middle_mean(rows: Tensor, cut: int) -> Tensor:
    """In each coordinate, the mean of the rows less the `cut` largest and the `cut` smallest."""
    kept = slice(cut, len(rows) - cut)
    if not rows.is_cpu:
        return rows.sort(0).values[kept].mean(0)
    columns = rows.reshape(len(rows), -1).split(_BLOCK, dim=1)
    means = [torch.from_numpy(np.sort(own.numpy(), axis=0)[kept]).mean(0) for own in columns]
    return torch.cat(means).view(rows.shape[1:])


def least_of_largest(sizes: Tensor, count: int) -> Tensor:
    """The smallest of the `count` largest values. NumPy's selection is ten times torch's."""
    if not sizes.is_cpu:
        return sizes.topk(count, sorted=False).values.min()
    return torch.tensor(np.partition(sizes.numpy(), -count)[-count])
