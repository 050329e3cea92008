"""The geometric median: Pillutla, Kakade and Harchaoui, Robust Aggregation for Federated
Learning, IEEE Transactions on Signal Processing 2022.
"""

import torch
from torch import Tensor

from fedrun import Server
from fedrun.stages.robust import RobustAggregator, gram, weighted_sums

_SMOOTHING = 1e-6  # the lower limit of a distance, as a fraction of the deltas' median norm
_MAX_STEPS = 1000
_TOLERANCE = 1e-12


class GeometricMedian(RobustAggregator):
    """Finds the point with the least total distance to the deltas, by Weiszfeld's algorithm."""

    distance_matrices = 1

    def combine(self, updates: dict[str, Tensor], server: Server) -> dict[str, Tensor]:
        # An estimate is a weighted mean of the deltas, so a step needs only their inner products.
        products = gram(updates["delta"]).cpu()
        squares = products.diagonal()
        floor = max(_SMOOTHING**2 * squares.median().item(), 1e-300)
        weights = torch.full_like(squares, 1 / len(squares))
        for _ in range(_MAX_STEPS):  # The steps are cheap enough to run until convergence.
            with_mean = products @ weights  # each delta's inner product with the estimate
            closeness = (squares - 2 * with_mean + weights @ with_mean).clamp(min=floor).rsqrt()
            before, weights = weights, closeness / closeness.sum()
            if (weights / before - 1).abs().max() < _TOLERANCE:
                break
        return weighted_sums(weights, updates)
