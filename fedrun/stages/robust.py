"""What the robust aggregators share. They are unweighted, since a size is only a client's claim."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from fedrun import Server, Stage
from fedrun.errors import UsageError
from fedrun.stages.arithmetic import portion

_FEWEST = 3  # Of two updates, no rule can tell which is the faulty one.


class Robust(Stage, ABC):
    @abstractmethod
    def joined(self, updates: dict[str, Tensor]) -> dict[str, Tensor]:
        """Of updates that are all finite."""

    def aggregate(self, updates: dict[str, Tensor], server: Server) -> dict[str, Tensor]:
        ends = [end for own in updates.values() for end in own.reshape(len(own), -1).aminmax(dim=1)]
        is_finite = torch.stack([end.isfinite() for end in ends]).all(0)
        server.log["aggregate/dropped"] = (~is_finite).sum()
        if not is_finite.any():  # The run has diverged, and must say so.
            return {name: rows.mean(0) for name, rows in updates.items()}
        if not is_finite.all():
            updates = {name: rows[is_finite] for name, rows in updates.items()}
        return self.joined(updates)


@dataclass
class Guarding(Robust, ABC):
    """An aggregator that guards against a stated share of faulty updates."""

    faulty: float

    def faulty_count(self, updates: int) -> int:
        """At least one, unless `faulty` is 0 or no majority would be left."""
        least = 1 if self.faulty and updates >= _FEWEST else 0
        return max(least, math.floor(portion(self.faulty, updates)))

    def check_start(self, update: dict[str, Tensor], server: Server) -> None:
        if self.faulty and server.cohort < _FEWEST:
            raise UsageError(
                f"{type(self).__name__} needs a cohort of {_FEWEST} or more, and it is "
                f"{server.cohort}: of two updates, it cannot tell which is faulty. Raise cohort, "
                "or set aggregate=mean."
            )

    def aggregate(self, updates: dict[str, Tensor], server: Server) -> dict[str, Tensor]:
        if self.faulty and server.cohort < _FEWEST:  # So few have arrived that none is trusted.
            server.log["aggregate/dropped"] = server.cohort
            return {name: torch.zeros_like(rows[0]) for name, rows in updates.items()}
        return super().aggregate(updates, server)
