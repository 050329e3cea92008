"""The trimmed mean: Yin et al., Byzantine-Robust Distributed Learning, ICML 2018."""

from torch import Tensor

from fedrun.stages.robust import TolerantAggregator, trimmed_mean


class TrimmedMean(TolerantAggregator):
    """Averages each coordinate without its `faulty_count` largest and smallest values."""

    def combine(self, updates: dict[str, Tensor]) -> dict[str, Tensor]:
        cut = self.faulty_count(len(updates["delta"]))
        return {name: trimmed_mean(rows, cut) for name, rows in updates.items()}
