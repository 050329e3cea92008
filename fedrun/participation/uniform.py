"""Uniform sampling of clients."""

from fedrun import Cohort, Population
from fedrun.participation.devices import SimulatedDevices


class Uniform(SimulatedDevices):
    """Draws exactly `cohort` clients in every round, without replacement."""

    def draw(self, population: Population) -> Cohort:
        drawn = population.rng.choice(len(population), population.cohort, replace=False)
        return self.synchronous_cohort(population, drawn)
