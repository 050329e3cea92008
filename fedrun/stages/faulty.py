"""The clients that misbehave, for testing aggregators. They are the same for a whole run."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fedrun import Server, Settings, Stage
from fedrun.stages.arithmetic import portion
from fedrun.support import seeds


@dataclass
class Faulty(Stage):
    settings: Settings
    sizes: np.ndarray
    names: Sequence[str] | None
    share: float

    def __post_init__(self) -> None:
        count = math.floor(portion(self.share, len(self.sizes)))
        order = seeds.generator(self.settings.seed, "faulty").permutation(len(self.sizes))
        self.faulty = frozenset(order[:count].tolist())

    def depends_on(self) -> tuple[str, ...]:
        return ()

    def check(self, settings: Settings) -> list[str]:
        nobody = f"attack.share={self.share:g} of {len(self.sizes)} clients is nobody."
        return [nobody] if self.share and not self.faulty else []

    def describe(self, server: Server) -> dict[str, Any]:
        ids = sorted(self.faulty)
        return {
            "summary": f"{len(ids):,} of {len(self.sizes):,} clients are faulty",
            "faulty": [self.names[own] for own in ids] if self.names else ids,
        }


@dataclass
class Colluding(Faulty, ABC):
    """They know the round's honest updates, and all send the same."""

    scale: float

    @abstractmethod
    def forged(self, honest: Tensor) -> Tensor: ...

    def gather(self, updates: dict[str, Tensor], server: Server) -> dict[str, Tensor]:
        faulty = [row for row, client in enumerate(server.ids) if client in self.faulty]
        honest = [row for row, client in enumerate(server.ids) if client not in self.faulty]
        if faulty and honest:
            updates["delta"][faulty] = self.forged(updates["delta"][honest])
        return updates
