"""Computes the privacy budget ε of Poisson-sampled Gaussian mechanisms, with dp-accounting."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from typing import NamedTuple

import dp_accounting
import numpy as np
from dp_accounting import rdp
from dp_accounting.pld import privacy_loss_distribution as pld

from fedrun import Settings, UsageError

_MAX_GRID_POINTS = 50_000  # for one round's privacy loss distribution


class Phase(NamedTuple):
    """Consecutive rounds that have the same sampling probability and the same noise multiplier."""

    sampling: float
    noise: float
    rounds: int


def pld_epsilon(phases: Sequence[Phase], delta: float) -> float:
    """Return ε from the privacy loss distribution. Discretisation can only overestimate ε."""
    phases = [phase for phase in phases if phase.rounds]
    if not phases:
        return 0.0
    if not all(phase.noise for phase in phases):
        return math.inf
    spacing = max(_grid_spacing(phase.sampling, phase.noise) for phase in phases)
    losses = [_privacy_loss(*phase, spacing) for phase in phases]
    return float(reduce(pld.PrivacyLossDistribution.compose, losses).get_epsilon_for_delta(delta))


def _grid_spacing(sampling: float, noise: float) -> float:
    """Return a privacy loss grid spacing that resolves one round, within a limit on grid size."""
    deviation = min(sampling * math.sqrt(math.expm1(min(noise**-2, 50))), 1 / noise)
    largest = math.log1p(sampling * math.expm1(min(10 / noise + noise**-2 / 2, 700)))
    return max(deviation / 10, largest / _MAX_GRID_POINTS)


@lru_cache(maxsize=256)
def _privacy_loss(
    sampling: float, noise: float, rounds: int, spacing: float
) -> pld.PrivacyLossDistribution:
    """Return the privacy loss distribution of `rounds` rounds, built from cached powers of two."""
    if rounds == 1:
        return pld.from_gaussian_mechanism(
            noise, sampling_prob=sampling, value_discretization_interval=spacing
        )
    lowest_bit = rounds & -rounds
    last = lowest_bit if lowest_bit < rounds else rounds // 2
    earlier = _privacy_loss(sampling, noise, rounds - last, spacing)
    return earlier.compose(_privacy_loss(sampling, noise, last, spacing))


@cache
def renyi_cost(sampling: float, noise: float) -> np.ndarray:
    """Return one round's Rényi divergence at each order. The costs of several rounds add up."""
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.ERROR)  # The library warns when it skips an order, but that is safe.
    try:
        event = dp_accounting.PoissonSampledDpEvent(sampling, dp_accounting.GaussianDpEvent(noise))
        return rdp.RdpAccountant().compose(event).rdp
    finally:
        logger.setLevel(level)


def renyi_epsilon(cost: np.ndarray, delta: float) -> float:
    return float(rdp.compute_epsilon(rdp.RdpAccountant().orders, cost, delta)[0])


@cache
def min_noise(epsilon: float, delta: float, sampling: float, rounds: int, accountant: str) -> float:
    """Return the smallest noise multiplier, to four digits, that keeps `rounds` rounds within ε."""

    def suffices(noise: float) -> bool:
        if accountant == "pld":
            return pld_epsilon([Phase(sampling, noise, rounds)], delta) <= epsilon
        return renyi_epsilon(rounds * renyi_cost(sampling, noise), delta) <= epsilon

    low, high = 1e-2, 1e4
    if not suffices(high):
        raise UsageError(
            f"No noise reaches privacy.epsilon={epsilon:g}. Raise it, or privacy.delta."
        )
    while high > 1.0001 * low:
        middle = (low * high) ** 0.5
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


@dataclass
class ClientAccountant:
    """Accounts for each client's steps, at that client's sampling rate."""

    sampling: np.ndarray
    delta: float

    def largest_epsilon(self, noise: float, steps: np.ndarray) -> float:
        largest = 0.0
        for sampling, count in self._most_exposed(steps):
            # Rényi's bound is looser but far quicker, and so rules most clients out.
            if renyi_epsilon(count * renyi_cost(sampling, noise), self.delta) > largest:
                largest = max(largest, _epsilon_of(Phase(sampling, noise, count), self.delta))
        return largest

    def min_noise(self, epsilon: float, steps: np.ndarray) -> float:
        """Return the smallest noise multiplier that keeps every client within ε."""
        noise = 0.0
        for sampling, count in self._most_exposed(steps) or [(self.sampling.max(), 1)]:
            if not noise or _epsilon_of(Phase(sampling, noise, count), self.delta) > epsilon:
                noise = min_noise(epsilon, self.delta, sampling, count, "pld")
        return noise

    def _most_exposed(self, steps: np.ndarray) -> list[tuple[float, int]]:
        """Return the sampling rates and steps that no other client exceeds in both, worst first."""
        order = np.lexsort((-steps, -self.sampling))
        most_before = np.maximum.accumulate(np.append(0, steps[order]))[:-1]
        exposed = order[steps[order] > most_before]
        pairs = zip(self.sampling[exposed].tolist(), steps[exposed].tolist(), strict=True)
        return sorted(pairs, key=lambda pair: -pair[0] * math.sqrt(pair[1]))


@lru_cache(maxsize=1024)
def _epsilon_of(phase: Phase, delta: float) -> float:
    return pld_epsilon([phase], delta)


def describe_preparation(settings: Settings) -> str:
    """Return the end of a private stage's summary."""
    if settings.data.protect:
        preparation = (
            "Only the columns and their kinds, the set of labels or token ids, and the number of "
            "clients count as public in preparing the data."
        )
    else:
        preparation = "With data.protect=false, ε does not cover the data's preparation."
    return f"{preparation} The noise is seeded, so it is for simulation only"
