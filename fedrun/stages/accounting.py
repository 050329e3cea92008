"""The privacy that Poisson-sampled Gaussian rounds spend, by dp-accounting's Rényi accountant."""

import logging
from functools import cache

import dp_accounting
import numpy as np
from dp_accounting import rdp

from fedrun import UsageError


@cache
def cost_of_a_round(sampling: float, noise: float) -> np.ndarray:
    """The Rényi divergence at each of the accountant's orders. Those of rounds add up."""
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.ERROR)  # It warns of each order that it leaves out, which is safe.
    try:
        event = dp_accounting.PoissonSampledDpEvent(sampling, dp_accounting.GaussianDpEvent(noise))
        return rdp.RdpAccountant().compose(event).rdp
    finally:
        logger.setLevel(level)


def epsilon_of(cost: np.ndarray, delta: float) -> float:
    return float(rdp.compute_epsilon(rdp.RdpAccountant().orders, cost, delta)[0])


@cache
def noise_for(epsilon: float, delta: float, sampling: float, rounds: int) -> float:
    """The least multiplier, to four digits, with which so many rounds stay within ε."""

    def suffices(noise: float) -> bool:
        return epsilon_of(rounds * cost_of_a_round(sampling, noise), delta) <= epsilon

    low, high = 1e-2, 1e4
    if not suffices(high):
        raise UsageError(
            f"No noise reaches privacy.epsilon={epsilon:g}. Raise it, or privacy.delta."
        )
    while high > 1.0001 * low:
        middle = (low * high) ** 0.5
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high
