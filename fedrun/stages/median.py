"""Coordinate-wise median: Yin et al., Byzantine-Robust Distributed Learning, ICML 2018."""

from torch import Tensor

from fedrun import Server
from fedrun.stages.robust import RobustAggregator, median


class Median(RobustAggregator):
    def combine(self, updates: dict[str, Tensor], server: Server) -> dict[str, Tensor]:
        return {name: median(rows) for name, rows in updates.items()}
