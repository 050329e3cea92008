"""The base of the built-in participations: clients that fail, stop early and differ in speed."""

from dataclasses import dataclass

import numpy as np
import torch

from fedrun import Cohort, Participation, Population, Settings
from fedrun.support import seeds

_SPEEDS = 2**16  # the number of distinct speeds; further clients reuse them


@dataclass
class SimulatedDevices(Participation):
    settings: Settings
    dropout: float = 0.0  # the probability that a client's update never arrives
    stragglers: float = 0.0  # the probability that a client takes only some of its steps
    spread: float = 1.0  # σ of the clients' log-normal speeds

    def __post_init__(self) -> None:
        rng = seeds.generator(self.settings.seed, "speeds")
        self._slowness = rng.lognormal(0, self.spread, _SPEEDS)  # time per step; the median is 1

    def draw_work(self, population: Population, ids: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return each client's steps, its simulated time, and whether its update arrives."""
        steps, arrives = population.steps[ids], np.ones(len(ids), bool)
        if self.dropout or self.stragglers:
            # Each client has a separate generator, so its draws do not depend on the other clients.
            rngs = (seeds.generator(self.settings.seed, "device", population.round, i) for i in ids)
            failing, lagging, fraction = np.array([rng.random(3) for rng in rngs]).reshape(-1, 3).T
            fewer_steps = (fraction * steps).astype(np.int64) + 1
            steps = np.where(lagging < self.stragglers, fewer_steps, steps)
            arrives = failing >= self.dropout
        return steps, steps * self._slowness[ids % _SPEEDS], arrives

    def synchronous_cohort(self, population: Population, drawn: np.ndarray) -> Cohort:
        """Return the drawn clients that do not fail. The round waits for the slowest of them."""
        steps, durations, arrives = self.draw_work(population, drawn)
        clock = None
        if population.round == 1 or "clock" in population.state:  # Old stored runs have no clock.
            clock = float(population.state.get("clock", 0)) + durations[arrives].max(initial=0)
            population.state["clock"] = torch.tensor(clock, dtype=torch.float64)
        step_limits = steps[arrives] if self.stragglers else None
        return Cohort(drawn[arrives], steps=step_limits, clock=clock, contacted=len(drawn))
