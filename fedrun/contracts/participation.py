"""The contract of a participation, which chooses the clients that train in each round."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from fedrun.contracts.part import Named, Part


@dataclass(frozen=True)
class Population:
    """All clients, as a round begins. The arrays have one entry per client and are read only."""

    round: int
    cohort: int  # the intended number of clients per round
    sizes: np.ndarray  # each client's number of training examples
    weights: np.ndarray  # each client's weight in the mean update, by `server.weighting`
    steps: np.ndarray  # each client's number of steps in `client.epochs` epochs
    rng: np.random.Generator  # seeded by round
    state: Named  # this part's tensors, empty at first; kept between rounds and checkpointed
    losses: Callable[[ArrayLike], np.ndarray]  # asks these clients for their mean loss at θ
    log: dict[str, Tensor | float] = field(default_factory=dict)  # metrics to log in this round

    def __len__(self) -> int:
        return len(self.sizes)


@dataclass(frozen=True)
class Cohort:
    """The clients whose updates arrive in this round, if any. Arrays have one entry per id."""

    ids: ArrayLike  # distinct client numbers
    weights: ArrayLike | None = None  # weights in the mean, on any scale; default: the population's
    steps: ArrayLike | None = None  # the steps after which each client stops; default: all of them
    staleness: ArrayLike | None = None  # how many rounds ago each client received θ; default: 0
    pending: Collection[int] = ()  # the rounds whose θ must be kept for later, stale clients
    clock: float | None = None  # the simulated time at the round's end
    contacted: int | None = None  # how many clients were sent θ in this round; default: len(ids)
    scale: float = 1.0  # a factor on the mean update, for weights that should not add up to 1


class Participation(Part, ABC):
    @abstractmethod
    def draw(self, population: Population) -> Cohort:
        """Return this round's cohort. Use `population.rng`, so that the run is reproducible."""
