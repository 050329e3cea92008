"""Each client joins by its own coin, with the probability cohort/N."""

import numpy as np

from fedrun import Cohort, Population
from fedrun.participation.devices import Devices


class Poisson(Devices):
    def draw(self, population: Population) -> Cohort:
        joins = population.rng.random(len(population)) < population.cohort / len(population)
        return self.in_step(population, np.flatnonzero(joins))
