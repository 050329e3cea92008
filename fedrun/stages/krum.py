"""Krum: Blanchard et al., Machine Learning with Adversaries, NeurIPS 2017."""

import math

from torch import Tensor

from fedrun import Settings
from fedrun.stages.arithmetic import gram, gram_memory
from fedrun.stages.robust import Guarding


class Krum(Guarding):
    """The update with the least summed squared distance to its n − f − 2 nearest."""

    def memory_needed(self, settings: Settings, start: Tensor, cohort: int) -> dict[str, float]:
        return gram_memory(start, cohort, matrices=4)

    def joined(self, updates: dict[str, Tensor]) -> dict[str, Tensor]:
        products = gram(updates["delta"])
        n, squares = len(products), products.diagonal()
        # Exactly symmetric, so that of two updates that are nearest to each other the first wins.
        distances = (squares[:, None] + squares - (products + products.T)).fill_diagonal_(math.inf)
        nearest = max(1, n - self.faulty_count(n) - 2)
        scores = distances.sort().values[:, :nearest].sum(1).nan_to_num(math.inf, math.inf)
        return {name: rows[scores.argmin()].clone() for name, rows in updates.items()}
