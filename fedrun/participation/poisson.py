"""Poisson sampling of clients, which differential privacy needs."""

import numpy as np

from fedrun import Cohort, Population
from fedrun.participation.devices import SimulatedDevices


class Poisson(SimulatedDevices):
    """Each of the N clients joins a round independently, with the probability cohort/N."""

    def draw(self, population: Population) -> Cohort:
        joins = population.rng.random(len(population)) < population.cohort / len(population)
        return self.synchronous_cohort(population, np.flatnonzero(joins))
