"""Asking the participation who is in a round, and putting its answer into one form."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from fedrun.config.schema import Settings
from fedrun.contracts.part import Named
from fedrun.contracts.participation import Cohort, Participation, Population
from fedrun.engine import checks
from fedrun.engine.local.batches import steps_per_epoch
from fedrun.engine.state import State
from fedrun.errors import UsageError
from fedrun.parts.usercode import seed_own_code
from fedrun.support import seeds

GROUP = "participation"


@dataclass(frozen=True)
class DrawnCohort:
    """A round's clients in ascending order. Each array has an entry for each of them."""

    round: int
    ids: np.ndarray
    shares: np.ndarray  # in the mean
    share: float  # their part of all clients' weight
    population_shares: np.ndarray | None  # by `server.weighting`, if the participation set others
    scale: float  # of the mean update
    steps: np.ndarray  # that each will take in `client.epochs` epochs
    is_cut_short: bool  # whether the participation has set those
    started: np.ndarray  # the round whose θ each has
    contacted: int  # the clients that were sent θ
    pending: frozenset[int]  # the rounds whose θ will still be needed
    state: Named  # the participation's, after the draw
    metrics: dict[str, float]

    def places(self, ids: Iterable[int]) -> np.ndarray:
        return self.ids.searchsorted(list(ids))


class CohortSampler:
    """All the clients. `rows` and `sizes` differ where the task counts a row as several."""

    def __init__(
        self, settings: Settings, participation: Participation, rows: np.ndarray, sizes: np.ndarray
    ) -> None:
        self._settings, self._participation, self._rows = settings, participation, rows
        self.sizes = _frozen(sizes)
        self._weights = _frozen(
            sizes if settings.server.weighting == "size" else np.ones_like(rows)
        )
        self._total_weight = float(self._weights.sum())
        self.cohort = settings.cohort_of(len(rows))

    @cached_property
    def _steps(self) -> np.ndarray:
        config = self._settings.client
        return _frozen(config.epochs * steps_per_epoch(config, self._rows))

    def draw(self, state: State) -> DrawnCohort:
        """For the round after the state's."""
        population = self._population(state)
        seed_own_code(self._settings, GROUP, population.round)
        cohort = self._participation.draw(population)
        checks.check_lasting(population.state, "population.state")
        if not isinstance(cohort, Cohort):
            raise UsageError("A participation's draw must return a fedrun.Cohort.")
        return self._members(cohort, population, {population.round, *state.past})

    def members(self, state: State, cohort: Cohort) -> DrawnCohort:
        """As if this cohort had been drawn."""
        return self._members(cohort, self._population(state), {state.round + 1})

    def _population(self, state: State) -> Population:
        return Population(
            round=state.round + 1,
            cohort=self.cohort,
            sizes=self.sizes,
            weights=self._weights,
            steps=self._steps,
            rng=seeds.generator(self._settings.seed, "cohort", state.round + 1),
            state={k: v.to("cpu", copy=True) for k, v in state.parts.get(GROUP, {}).items()},
        )

    def _members(
        self, cohort: Cohort, population: Population, known_rounds: set[int]
    ) -> DrawnCohort:
        drawn = _whole_numbers(cohort.ids, "ids")
        ids, order = np.unique(drawn, return_index=True)
        if len(ids) < len(drawn) or ((ids < 0) | (ids >= len(population))).any():
            raise UsageError(f"A cohort's ids must be distinct, from 0 to {len(population) - 1}.")

        def column(name: str, default: np.ndarray) -> np.ndarray:
            given = getattr(cohort, name)
            if given is None:
                return default
            values = np.asarray(given, float) if name == "weights" else _whole_numbers(given, name)
            if values.shape != ids.shape or not (values >= 0).all():
                raise UsageError(f"A cohort's {name} must be one number, 0 or more, for each id.")
            return values[order]

        usual = self._weights[ids]
        weights, steps = column("weights", usual), column("steps", self._steps[ids])
        staleness = column("staleness", np.zeros_like(ids))
        started, pending = population.round - staleness, frozenset(map(int, cohort.pending))
        if len(ids) and not weights.sum() > 0:
            raise UsageError("A cohort's weights must not all be 0.")
        if ((steps < 1) | (steps > self._steps[ids])).any():
            raise UsageError(
                "A cohort's steps must lie between 1 and each client's population.steps. "
                "For more, raise client.epochs."
            )
        if lost := {*started.tolist(), *pending} - known_rounds:
            raise UsageError(
                f"The θ of round {min(lost)} is not at hand in round {population.round}. Each "
                "cohort's `pending` must list the rounds whose θ a later one will start from."
            )

        metrics = {tag: float(value) for tag, value in population.log.items()}
        metrics["cohort/size"] = len(ids)
        if cohort.clock is not None:
            metrics["async/clock"] = float(cohort.clock)
        if cohort.staleness is not None and len(ids):
            metrics["async/staleness"] = float(staleness.mean())
        return DrawnCohort(
            round=population.round,
            ids=ids,
            shares=weights / weights.sum(),
            share=float(usual.sum()) / self._total_weight,
            population_shares=None if cohort.weights is None else usual / usual.sum(),
            scale=float(cohort.scale),
            steps=steps,
            is_cut_short=cohort.steps is not None,
            started=started,
            contacted=len(ids) if cohort.contacted is None else int(cohort.contacted),
            pending=pending,
            state=population.state,
            metrics=metrics,
        )


def expected(members: DrawnCohort, cohort: int, clients: int) -> DrawnCohort:
    """A stand-in that says nothing of who came."""
    shares = np.full(cohort, 1 / cohort)
    return replace(members, ids=np.arange(cohort), shares=shares, share=cohort / clients)


def _whole_numbers(given: ArrayLike, name: str) -> np.ndarray:
    values = np.asarray(given)
    if values.ndim != 1 or values.dtype == bool or (values % 1 != 0).any():
        raise UsageError(f"A cohort's {name} must be a list of whole numbers.")
    return values.astype(np.int64)


def _frozen(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
