"""The same number of clients in every round, drawn without replacement."""

from fedrun import Cohort, Population
from fedrun.participation.devices import Devices


class Uniform(Devices):
    def draw(self, population: Population) -> Cohort:
        drawn = population.rng.choice(len(population), population.cohort, replace=False)
        return self.in_step(population, drawn)
