"""The trimmed mean: Yin et al., Byzantine-Robust Distributed Learning, ICML 2018."""

from torch import Tensor

from fedrun import Server
from fedrun.stages.robust import RobustAggregator, trimmed_mean


class TrimmedMean(RobustAggregator):
    """Averages each coordinate without its `faulty_count` largest and smallest values."""

    counts_faulty = True

    def combine(self, updates: dict[str, Tensor], server: Server) -> dict[str, Tensor]:
        cut = self.faulty_count(len(updates["delta"]))
        return {name: trimmed_mean(rows, cut) for name, rows in updates.items()}
