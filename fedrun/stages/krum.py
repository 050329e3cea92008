"""Krum: Blanchard et al., Machine Learning with Adversaries, NeurIPS 2017."""

import math

from torch import Tensor

from fedrun import Settings
from fedrun.stages.robust import TolerantAggregator, gram, gram_memory


class Krum(TolerantAggregator):
    """Picks the update with the least total squared distance to its n − f − 2 nearest others."""

    def memory_needed(self, settings: Settings, start: Tensor, cohort: int) -> dict[str, float]:
        return gram_memory(start, cohort, matrices=4)

    def combine(self, updates: dict[str, Tensor]) -> dict[str, Tensor]:
        products = gram(updates["delta"])
        n, squares = len(products), products.diagonal()
        # The matrix is exactly symmetric, so a tie between two neighbours goes to the first.
        distances = (squares[:, None] + squares - (products + products.T)).fill_diagonal_(math.inf)
        nearest = max(1, n - self.faulty_count(n) - 2)  # f of the n updates may be faulty.
        scores = distances.sort().values[:, :nearest].sum(1).nan_to_num(math.inf, math.inf)
        return {name: rows[scores.argmin()].clone() for name, rows in updates.items()}
