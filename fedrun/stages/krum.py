"""Krum and Multi-Krum: Blanchard et al., Machine Learning with Adversaries, NeurIPS 2017."""

import math

from torch import Tensor

from fedrun import Server
from fedrun.stages.robust import RobustAggregator, squared_distances


class Krum(RobustAggregator):
    """Picks the update with the least total squared distance to its n − f − 2 nearest others."""

    counts_faulty = True
    distance_matrices = 4

    def combine(self, updates: dict[str, Tensor], server: Server) -> dict[str, Tensor]:
        best = self.scores(updates["delta"]).argmin()
        return {name: rows[best].clone() for name, rows in updates.items()}

    def scores(self, deltas: Tensor) -> Tensor:
        distances = squared_distances(deltas).fill_diagonal_(math.inf)
        nearest = max(1, len(deltas) - self.faulty_count(len(deltas)) - 2)
        return distances.sort().values[:, :nearest].sum(1).nan_to_num(math.inf, math.inf)


class MultiKrum(Krum):
    """Takes the plain mean of the n − f updates with the best Krum scores."""

    def combine(self, updates: dict[str, Tensor], server: Server) -> dict[str, Tensor]:
        scores = self.scores(updates["delta"])
        best = scores.argsort(stable=True)[: len(scores) - self.faulty_count(len(scores))]
        return {name: rows[best].mean(0) for name, rows in updates.items()}
