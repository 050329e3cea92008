"""Coordinate-wise median: Yin et al., Byzantine-Robust Distributed Learning, ICML 2018."""

from torch import Tensor

from fedrun.stages.robust import RobustAggregator, trimmed_mean


class Median(RobustAggregator):
    def combine(self, updates: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: trimmed_mean(rows, (len(rows) - 1) // 2) for name, rows in updates.items()}
