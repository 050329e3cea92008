"""Who takes part in a round."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from fedrun.contracts.part import Named, Part


@dataclass(frozen=True)
class Population:
    """All clients, before a round. The arrays have an entry for each, and are read only."""

    round: int
    cohort: int  # the setting, as a number
    sizes: np.ndarray  # examples
    weights: np.ndarray  # as `server.weighting` says
    steps: np.ndarray  # in `client.epochs` epochs
    rng: np.random.Generator  # keyed by round
    state: Named  # starts empty, lasts from round to round, and is checkpointed
    log: dict[str, Tensor | float] = field(default_factory=dict)  # tags for this round

    def __len__(self) -> int:
        return len(self.sizes)


@dataclass(frozen=True)
class Cohort:
    """The clients whose updates arrive in this round. There may be none."""

    ids: ArrayLike
    weights: ArrayLike | None = None  # in the mean, on any scale; else the population's
    steps: ArrayLike | None = None  # after which each client stops; else it does all its work
    staleness: ArrayLike | None = None  # how many rounds ago each client got its θ; else 0
    pending: Collection[int] = ()  # the rounds whose θ later cohorts will start from
    clock: float | None = None  # the simulated time at the round's end
    contacted: int | None = None  # how many clients were sent θ in this round; else `ids`
    scale: float = 1.0  # multiplies the mean update, for weights that do not add up to 1


class Participation(Part, ABC):
    @abstractmethod
    def draw(self, population: Population) -> Cohort: ...
