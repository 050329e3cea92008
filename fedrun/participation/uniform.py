"""The same number of clients in every round, drawn without replacement."""

from fedrun import Cohort, Participation, Population


class Uniform(Participation):
    def draw(self, population: Population) -> Cohort:
        return Cohort(population.rng.choice(len(population), population.cohort, replace=False))
