"""What the robust aggregators share. They ignore sizes, which a faulty client could fake."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedrun import Server, Stage, UsageError
from fedrun.stages import portion

_MIN_UPDATES = 3  # With only two updates, no rule can tell which one is faulty.
_BLOCK = 2**14  # the number of columns to process at once, so that they stay in the CPU's cache


class RobustAggregator(Stage, ABC):
    """Drops the updates that contain NaN or infinity, and combines the others."""

    @abstractmethod
    def combine(self, updates: dict[str, Tensor]) -> dict[str, Tensor]:
        """Reduce each tensor from [clients, ...] to [...]. All values are finite."""

    def aggregate(self, updates: dict[str, Tensor], server: Server) -> dict[str, Tensor]:
        extremes: list[Tensor] = []
        for rows in updates.values():
            extremes += rows.reshape(len(rows), -1).aminmax(dim=1)
        is_finite = torch.stack([extreme.isfinite() for extreme in extremes]).all(0)
        server.log["aggregate/dropped"] = (~is_finite).sum()
        if not is_finite.any():  # The run has diverged. The mean lets the engine see that.
            return {name: rows.mean(0) for name, rows in updates.items()}
        if not is_finite.all():
            updates = {name: rows[is_finite] for name, rows in updates.items()}
        return self.combine(updates)


@dataclass
class TolerantAggregator(RobustAggregator, ABC):
    """A robust aggregator that is told which share of the updates may be faulty."""

    faulty: float

    def faulty_count(self, updates: int) -> int:
        """Return how many updates to distrust: at least 1 if `faulty` > 0 and `updates` ≥ 3."""
        least = 1 if self.faulty and updates >= _MIN_UPDATES else 0
        return max(least, math.floor(portion(self.faulty, updates)))

    def check_start(self, update: dict[str, Tensor], server: Server) -> None:
        if self.faulty and server.cohort < _MIN_UPDATES:
            raise UsageError(
                f"{type(self).__name__} needs a cohort of {_MIN_UPDATES} or more, and it is "
                f"{server.cohort}: of two updates, it cannot tell which is faulty. Raise cohort, "
                "or set aggregate=mean."
            )

    def aggregate(self, updates: dict[str, Tensor], server: Server) -> dict[str, Tensor]:
        if self.faulty and server.cohort < _MIN_UPDATES:  # Too few arrived to trust any.
            server.log["aggregate/dropped"] = server.cohort
            return {name: torch.zeros_like(rows[0]) for name, rows in updates.items()}
        return super().aggregate(updates, server)


def gram(rows: Tensor) -> Tensor:
    blocks = (block.double() for block in rows.split(_BLOCK if rows.is_cpu else 2**22, dim=1))
    return torch.stack([block @ block.T for block in blocks]).sum(0)


def gram_memory(start: Tensor, cohort: int, matrices: int) -> dict[str, float]:
    """Estimate the peak bytes of a stage that calls `gram` and holds `matrices` such matrices."""
    inside_gram = 2 * math.ceil(len(start) / _BLOCK) + 1  # Each block's product is held twice.
    peak = max(matrices, inside_gram)
    return {f"the distances between {cohort:,} updates (see cohort)": 8 * peak * cohort**2}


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
