"""What the robust aggregators share. They ignore sizes, which a faulty client could fake."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedrun import Server, Settings, Stage, UsageError
from fedrun.stages import portion

_MIN_UPDATES = 3  # With only two updates, no rule can tell which one is faulty.
_BLOCK = 2**14  # the number of columns to process at once, so that they stay in the CPU's cache


@dataclass
class RobustAggregator(Stage, ABC):
    """Drops the updates that contain NaN or infinity, and combines the others.

    With `mixing`, each update is first replaced by the mean of its n − f nearest, itself included
    (Allouah et al., Fixing by Mixing, AISTATS 2023). f of the n updates may be faulty.
    """

    faulty: float = 0.2
    mixing: bool = False

    counts_faulty: ClassVar[bool] = False  # whether `combine` itself depends on f
    distance_matrices: ClassVar[int] = 0  # how many [n, n] matrices `combine` holds at once

    @abstractmethod
    def combine(self, updates: dict[str, Tensor], server: Server) -> dict[str, Tensor]:
        """Reduce each tensor from [clients, ...] to [...]. All values are finite."""

    def aggregate(self, updates: dict[str, Tensor], server: Server) -> dict[str, Tensor]:
        if self._has_too_few(server):
            server.log["aggregate/dropped"] = server.cohort
            return {name: torch.zeros_like(rows[0]) for name, rows in updates.items()}
        extremes: list[Tensor] = []
        for rows in updates.values():
            extremes += rows.reshape(len(rows), -1).aminmax(dim=1)
        is_finite = torch.stack([extreme.isfinite() for extreme in extremes]).all(0)
        server.log["aggregate/dropped"] = (~is_finite).sum()
        if not is_finite.any():  # The run has diverged. The mean lets the engine see that.
            return {name: rows.mean(0) for name, rows in updates.items()}
        if not is_finite.all():
            updates = {name: rows[is_finite] for name, rows in updates.items()}
        return self.combine(self._mix(updates) if self.mixing else updates, server)

    def faulty_count(self, updates: int) -> int:
        """Return how many updates to distrust: at least 1 if `faulty` > 0 and `updates` ≥ 3."""
        least = 1 if self.faulty and updates >= _MIN_UPDATES else 0
        return max(least, math.floor(portion(self.faulty, updates)))

    def check_start(self, update: dict[str, Tensor], server: Server) -> None:
        if self._has_too_few(server):
            raise UsageError(
                f"{type(self).__name__} needs a cohort of {_MIN_UPDATES} or more, and it is "
                f"{server.cohort}: of two updates, it cannot tell which is faulty. Raise cohort, "
                "or set aggregate=mean."
            )

    def memory_needed(self, settings: Settings, start: Tensor, cohort: int) -> dict[str, float]:
        matrices = max(self.distance_matrices, 4 if self.mixing else 0)
        if not matrices:
            return {}
        inside_gram = 2 * math.ceil(len(start) / _BLOCK) + 1  # Each block's product is held twice.
        peak = max(matrices, inside_gram)
        return {f"the distances between {cohort:,} updates (see cohort)": 8 * peak * cohort**2}

    def _has_too_few(self, server: Server) -> bool:
        distrusts_some = self.faulty and (self.counts_faulty or self.mixing)
        return bool(distrusts_some) and server.cohort < _MIN_UPDATES

    def _mix(self, updates: dict[str, Tensor]) -> dict[str, Tensor]:
        distances = squared_distances(updates["delta"]).fill_diagonal_(-math.inf)
        kept = len(distances) - self.faulty_count(len(distances))
        nearest = distances.argsort(stable=True)[:, :kept]
        weights = torch.zeros_like(distances).scatter_(1, nearest, 1 / kept)
        return weighted_sums(weights, updates)


def weighted_sums(weights: Tensor, updates: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: torch.tensordot(weights.to(rows), rows, 1) for name, rows in updates.items()}


def squared_distances(rows: Tensor) -> Tensor:
    """Return a matrix that is exactly symmetric, so a tie between two rows goes to the first."""
    products = gram(rows)
    squares = products.diagonal()
    return squares[:, None] + squares - (products + products.T)


def median(rows: Tensor) -> Tensor:
    return trimmed_mean(rows, (len(rows) - 1) // 2)


def gram(rows: Tensor) -> Tensor:
    blocks = (block.double() for block in rows.split(_BLOCK if rows.is_cpu else 2**22, dim=1))
    return torch.stack([block @ block.T for block in blocks]).sum(0)


def trimmed_mean(rows: Tensor, cut: int) -> Tensor:
    middle = slice(cut, len(rows) - cut)
    if not rows.is_cpu:
        return rows.sort(0).values[middle].mean(0)
    blocks = rows.reshape(len(rows), -1).split(_BLOCK, dim=1)
    means = [torch.from_numpy(_sort_columns(block.numpy())[middle]).mean(0) for block in blocks]
    return torch.cat(means).view(rows.shape[1:])


def _sort_columns(block: np.ndarray) -> np.ndarray:
    if len(block) > 32:
        return np.sort(block, axis=0)
    # A sorting network compares whole rows at once. For 10 rows that is about 4 times as fast as
    # `np.sort`; `np.partition` and torch's functions are slower still.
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
