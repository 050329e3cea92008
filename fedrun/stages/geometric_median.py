"""The geometric median: Pillutla, Kakade and Harchaoui, Robust Aggregation for Federated
Learning, IEEE Transactions on Signal Processing 2022.
"""

import torch
from torch import Tensor

from fedrun import Settings
from fedrun.stages.arithmetic import gram, gram_memory
from fedrun.stages.robust import Robust

_SMOOTHING = 1e-6  # of the updates' median norm
_MOST_STEPS, _TOLERANCE = 1000, 1e-12


class GeometricMedian(Robust):
    """The smoothed Weiszfeld iteration. Each iterate is a weighted mean, so it needs only the
    updates' inner products, and can run until it has converged."""

    def memory_needed(self, settings: Settings, start: Tensor, cohort: int) -> dict[str, float]:
        return gram_memory(start, cohort, matrices=1)

    def joined(self, updates: dict[str, Tensor]) -> dict[str, Tensor]:
        products = gram(updates["delta"]).cpu()
        squares = products.diagonal()
        floor = max(_SMOOTHING**2 * squares.median().item(), 1e-300)
        weights = torch.full_like(squares, 1 / len(squares))
        for _ in range(_MOST_STEPS):
            towards = products @ weights
            pulls = (squares - 2 * towards + weights @ towards).clamp(min=floor).rsqrt()
            before, weights = weights, pulls / pulls.sum()
            if (weights / before - 1).abs().max() < _TOLERANCE:
                break
        return {name: torch.tensordot(weights.to(rows), rows, 1) for name, rows in updates.items()}
