"""The base classes of attacks, in which some clients are faulty in order to test aggregators."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fedrun import Server, Settings, Stage
from fedrun.stages import portion
from fedrun.support import seeds


@dataclass
class Attack(Stage):
    """Chooses a seeded `share` of the clients, which are faulty for the whole run."""

    settings: Settings
    sizes: np.ndarray
    names: Sequence[str] | None
    share: float

    def __post_init__(self) -> None:
        count = math.floor(portion(self.share, len(self.sizes)))
        order = seeds.generator(self.settings.seed, "faulty").permutation(len(self.sizes))
        self.faulty = frozenset(order[:count].tolist())

    def check(self, settings: Settings) -> list[str]:
        if self.share and not self.faulty:
            return [f"attack.share={self.share:g} of {len(self.sizes)} clients is nobody."]
        return []

    def describe(self, server: Server) -> dict[str, Any]:
        ids = sorted(self.faulty)
        return {
            "summary": f"{len(ids):,} of {len(self.sizes):,} clients are faulty",
            "faulty": [self.names[client] for client in ids] if self.names else ids,
        }


@dataclass
class ColludingAttack(Attack, ABC):
    """An attack whose faulty clients see the round's honest deltas, and all send the same delta."""

    scale: float

    @abstractmethod
    def forge(self, honest: Tensor) -> Tensor:
        """Return the faulty delta, given the honest deltas as [clients, parameters]."""

    def gather(self, updates: dict[str, Tensor], server: Server) -> dict[str, Tensor]:
        faulty = [row for row, client in enumerate(server.ids) if client in self.faulty]
        honest = [row for row, client in enumerate(server.ids) if client not in self.faulty]
        if faulty and honest:
            updates["delta"][faulty] = self.forge(updates["delta"][honest])
        return updates
