"""The base class of the built-in participations."""

from dataclasses import dataclass

import numpy as np
import torch

from fedrun import Cohort, Participation, Population, Settings
from fedrun.support import seeds

_SPEEDS = 2**16  # the number of distinct speeds; further clients reuse them


@dataclass
class SimulatedDevices(Participation):
    """Simulates clients that fail, stop early and differ in speed."""

    settings: Settings
    dropout: float = 0.0  # the probability that a client's update never arrives
    stragglers: float = 0.0  # the probability that a client takes only some of its steps
    spread: float = 1.0  # σ of the clients' log-normal speeds

    def __post_init__(self) -> None:
        rng = seeds.generator(self.settings.seed, "speeds")
        self._slowness = rng.lognormal(0, self.spread, _SPEEDS)

    def draw_work(self, population: Population, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how many steps each client in `ids` takes, and whether its update arrives."""
        steps = population.steps[ids]
        if not (self.dropout or self.stragglers):
            return steps, np.ones(len(ids), bool)
        # Each client has a separate generator, so its draws do not depend on the other clients.
        rngs = (seeds.generator(self.settings.seed, "device", population.round, i) for i in ids)
        failing, lagging, fraction = np.array([rng.random(3) for rng in rngs]).reshape(-1, 3).T
        fewer_steps = (fraction * steps).astype(np.int64) + 1
        return np.where(lagging < self.stragglers, fewer_steps, steps), failing >= self.dropout

    def durations(self, ids: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return each client's simulated training time. The median client takes 1 per step."""
        return steps * self._slowness[ids % _SPEEDS]

    def synchronous_cohort(self, population: Population, drawn: np.ndarray) -> Cohort:
        """Return the drawn clients that do not fail. The round waits for the slowest of them."""
        steps, arrives = self.draw_work(population, drawn)
        ids, steps = drawn[arrives], steps[arrives]
        clock = None
        if population.round == 1 or "clock" in population.state:  # Old stored runs have no clock.
            duration = self.durations(ids, steps).max(initial=0)
            clock = float(population.state.get("clock", 0)) + duration
            population.state["clock"] = torch.tensor(clock, dtype=torch.float64)
        step_limits = steps if self.stragglers else None
        return Cohort(ids, steps=step_limits, clock=clock, contacted=len(drawn))
