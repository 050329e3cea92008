"""The base classes of robust aggregators. They ignore sizes, which a faulty client could fake."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from fedrun import Server, Stage, UsageError
from fedrun.stages.arithmetic import portion

_MIN_UPDATES = 3  # With only two updates, no rule can tell which one is faulty.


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
        """Return how many updates to distrust: at least 1, if `faulty` > 0 and 3 or more came."""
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
