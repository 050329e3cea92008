"""The trimmed mean by coordinate: Yin et al., Byzantine-Robust Distributed Learning, ICML 2018."""

from torch import Tensor

from fedrun.stages.arithmetic import middle_mean
from fedrun.stages.robust import Guarding


class TrimmedMean(Guarding):
    def joined(self, updates: dict[str, Tensor]) -> dict[str, Tensor]:
        cut = self.faulty_count(len(updates["delta"]))
        return {name: middle_mean(rows, cut) for name, rows in updates.items()}
