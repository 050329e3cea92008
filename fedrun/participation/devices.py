"""How simulated devices fail, fall behind and differ in speed."""

from dataclasses import dataclass

import numpy as np
import torch

from fedrun import Cohort, Participation, Population, Settings
from fedrun.support import seeds

_SPEEDS = 2**16  # They repeat after so many clients.


@dataclass
class Devices(Participation):
    settings: Settings
    dropout: float = 0.0
    stragglers: float = 0.0
    spread: float = 1.0

    def __post_init__(self) -> None:
        rng = seeds.generator(self.settings.seed, "speeds")
        self._slowness = rng.lognormal(0, self.spread, _SPEEDS)

    def depends_on(self) -> tuple[str, ...]:
        return ()

    def effort(self, population: Population, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The steps that each of these clients takes, and whether its update arrives."""
        steps = population.steps[ids]
        if not (self.dropout or self.stragglers):
            return steps, np.ones(len(ids), bool)
        # Keyed by client, so that no client's luck depends on who else is there.
        own = (seeds.generator(self.settings.seed, "device", population.round, i) for i in ids)
        failing, lagging, part = np.array([rng.random(3) for rng in own]).reshape(-1, 3).T
        cut = (part * steps).astype(np.int64) + 1
        return np.where(lagging < self.stragglers, cut, steps), failing >= self.dropout

    def seconds(self, ids: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Simulated. A step takes the median client one."""
        return steps * self._slowness[ids % _SPEEDS]

    def in_step(self, population: Population, drawn: np.ndarray) -> Cohort:
        """A round that lasts until the slowest of the drawn clients' updates has arrived."""
        steps, arrives = self.effort(population, drawn)
        ids, steps, clock = drawn[arrives], steps[arrives], None
        if population.round == 1 or "clock" in population.state:  # The first release kept none.
            clock = float(population.state.get("clock", 0)) + self.seconds(ids, steps).max(
                initial=0
            )
            population.state["clock"] = torch.tensor(clock, dtype=torch.float64)
        cut = steps if self.stragglers else None
        return Cohort(ids, steps=cut, clock=clock, contacted=len(drawn))
