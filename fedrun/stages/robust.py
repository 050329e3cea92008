"""What the robust aggregators share. They are unweighted, since a size is only a client's claim."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from fedrun import Server, Stage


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
