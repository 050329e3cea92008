"""Power-of-Choice: Cho, Wang and Joshi, Towards Understanding Biased Client Selection in Federated
Learning, AISTATS 2022.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedrun import Cohort, Population, Settings, UsageError
from fedrun.participation.devices import SimulatedDevices


@dataclass
class PowerOfChoice(SimulatedDevices):
    """Draws candidates in proportion to size, and trains those with the highest loss at θ."""

    candidates: int | None = None

    def draw(self, population: Population) -> Cohort:
        count = min(self.candidates or 2 * population.cohort, int((population.sizes > 0).sum()))
        chances = population.sizes / population.sizes.sum()
        asked = population.rng.choice(len(population), count, replace=False, p=chances)
        # Compare in float32, so that rounding does not choose among clients with equal losses.
        losses = population.losses(asked).astype(np.float32)
        chosen = asked[np.argsort(-losses, kind="stable")[: population.cohort]]
        cohort = self.synchronous_cohort(population, chosen)
        return replace(cohort, contacted=count)

    def check(self, settings: Settings) -> list[str]:
        if self.candidates and settings.cohort != "all" and self.candidates < settings.cohort:
            raise UsageError(
                f"The cohort of {settings.cohort} is chosen among participation.candidates, which "
                f"is only {self.candidates}. Raise that, or lower cohort."
            )
        return []
