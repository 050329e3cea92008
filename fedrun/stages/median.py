"""The median by coordinate: Yin et al., Byzantine-Robust Distributed Learning, ICML 2018."""

from torch import Tensor

from fedrun.stages.arithmetic import middle_mean
from fedrun.stages.robust import Robust


class Median(Robust):
    def joined(self, updates: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: middle_mean(rows, (len(rows) - 1) // 2) for name, rows in updates.items()}
