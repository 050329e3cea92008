"""The trimmed mean by coordinate: Yin et al., Byzantine-Robust Distributed Learning, ICML 2018."""

import math
from dataclasses import dataclass

from torch import Tensor

from fedrun.stages.arithmetic import middle_mean, portion
from fedrun.stages.robust import Robust


@dataclass
class TrimmedMean(Robust):
    faulty: float

    def joined(self, updates: dict[str, Tensor]) -> dict[str, Tensor]:
        cut = math.floor(portion(self.faulty, len(updates["delta"])))
        return {name: middle_mean(rows, cut) for name, rows in updates.items()}
