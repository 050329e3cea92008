"""Asking the participation which clients take part in a round, and checking its answer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from fedrun.config.schema import Settings
from fedrun.contracts.part import Named
from fedrun.contracts.participation import Cohort, Participation, Population
from fedrun.engine import checks
from fedrun.engine.local.batches import steps_per_epoch
from fedrun.engine.state import State
from fedrun.errors import UsageError
from fedrun.support import seeds
from fedrun.support.usercode import seed_user_code

GROUP = "participation"
MeanLosses = Callable[[State, np.ndarray], np.ndarray]  # gives these clients' mean losses at θ


@dataclass(frozen=True)
class DrawnCohort:
    """A round's clients, in ascending order of id. Each array has one entry for each client."""

    round: int
    ids: np.ndarray
    shares: np.ndarray  # their weights in the mean, which add up to 1
    share: float  # the cohort's weight as a share of all clients' weight
    population_shares: np.ndarray | None  # by `server.weighting`; None if `shares` follows that
    scale: float  # a factor for the mean update
    steps: np.ndarray  # the number of steps that each will take in `client.epochs` epochs
    step_limits: np.ndarray | None  # after which each stops; None if the participation sets none
    start_rounds: np.ndarray  # the round whose θ each starts from
    contacted: int  # the number of clients that were sent θ
    pending: frozenset[int]  # the rounds whose θ will still be needed
    state: Named  # the participation's state after this draw
    metrics: dict[str, float]
    reported_losses: int = 0  # the number of clients that were asked for their loss

    def positions(self, ids: Iterable[int]) -> np.ndarray:
        return self.ids.searchsorted(list(ids))


def _no_losses(_state: State, _ids: np.ndarray) -> np.ndarray:
    """Refuse a participation's question while a private run's cohorts are drawn in advance."""
    raise checks.rows_are_private("The participation asks the clients for their losses")


class CohortSampler:
    """Draws each round's cohort.

    `rows` and `sizes` differ if the task counts a row as several examples, such as its tokens.
    """

    def __init__(
        self, settings: Settings, participation: Participation, rows: np.ndarray, sizes: np.ndarray
    ) -> None:
        self.settings, self._participation = settings, participation
        self.sizes = _read_only(sizes)
        weights = sizes if settings.server.weighting == "size" else np.ones_like(rows)
        self._weights = _read_only(weights)
        self._total_weight = float(self._weights.sum())
        self.cohort = settings.cohort_size(len(rows))
        self._steps = _read_only(settings.client.epochs * steps_per_epoch(settings.client, rows))

    def draw(self, state: State, mean_losses: MeanLosses = _no_losses) -> DrawnCohort:
        asked: list[int] = []

        def losses(ids: ArrayLike) -> np.ndarray:
            distinct, positions = np.unique(_integers(ids, "ids"), return_inverse=True)
            asked.extend(distinct.tolist())
            values = mean_losses(state, distinct)[positions]
            seed_user_code(self.settings, f"{GROUP} {len(asked)}", state.round + 1)
            return values

        population = self._population(state, losses)
        seed_user_code(self.settings, GROUP, population.round)
        cohort = self._participation.draw(population)
        checks.check_only_tensors(population.state, "population.state")
        if not isinstance(cohort, Cohort):
            raise UsageError("A participation's draw must return a fedrun.Cohort.")
        return replace(self._validate(cohort, population, state), reported_losses=len(asked))

    def accept(self, state: State, cohort: Cohort) -> DrawnCohort:
        """Check a given cohort without sampling one; used by `fedrun inspect`."""
        return self._validate(cohort, self._population(state, partial(_no_losses, state)), state)

    def anonymize(self, cohort: DrawnCohort) -> DrawnCohort:
        """Return a cohort of the usual size and equal weights, which hides who took part."""
        shares, share = np.full(self.cohort, 1 / self.cohort), self.cohort / len(self.sizes)
        return replace(cohort, ids=np.arange(self.cohort), shares=shares, share=share)

    def _population(self, state: State, losses: Callable[..., np.ndarray]) -> Population:
        return Population(
            round=state.round + 1,
            cohort=self.cohort,
            sizes=self.sizes,
            weights=self._weights,
            steps=self._steps,
            rng=seeds.generator(self.settings.seed, "cohort", state.round + 1),
            state={k: v.to("cpu", copy=True) for k, v in state.parts.get(GROUP, {}).items()},
            losses=losses,
        )

    def _validate(self, cohort: Cohort, population: Population, state: State) -> DrawnCohort:
        drawn = _integers(cohort.ids, "ids")
        ids, order = np.unique(drawn, return_index=True)
        if len(ids) < len(drawn) or ((ids < 0) | (ids >= len(population))).any():
            raise UsageError(f"A cohort's ids must be distinct, from 0 to {len(population) - 1}.")

        def per_client(name: str, default: np.ndarray) -> np.ndarray:
            values = getattr(cohort, name)
            if values is None:
                return default
            values = np.asarray(values, float) if name == "weights" else _integers(values, name)
            if values.shape != ids.shape or not (values >= 0).all():
                raise UsageError(f"A cohort's {name} must be one number, 0 or more, for each id.")
            return values[order]

        usual_weights = self._weights[ids]
        weights, steps = per_client("weights", usual_weights), per_client("steps", self._steps[ids])
        staleness = per_client("staleness", np.zeros_like(ids))
        start_rounds = population.round - staleness
        pending = frozenset(map(int, cohort.pending))
        if len(ids) and not weights.sum() > 0:
            raise UsageError("A cohort's weights must not all be 0.")
        if ((steps < 1) | (steps > self._steps[ids])).any():
            raise UsageError(
                "A cohort's steps must lie between 1 and each client's population.steps. "
                "For more, raise client.epochs."
            )
        if lost := {*start_rounds.tolist(), *pending} - {population.round, *state.past}:
            raise UsageError(
                f"The θ of round {min(lost)} is no longer kept in round {population.round}. Each "
                "cohort's `pending` must list the rounds whose θ a later one will start from."
            )

        # A client that does all of its steps is not stopped if the algorithm trains for longer.
        limits = np.where(steps < self._steps[ids], steps, np.iinfo(np.int32).max)
        metrics = {tag: float(value) for tag, value in population.log.items()}
        metrics["cohort/size"] = len(ids)
        if cohort.clock is not None:
            metrics["async/clock"] = float(cohort.clock)
        if cohort.staleness is not None and len(ids):
            metrics["async/staleness"] = float(staleness.mean())
        population_shares = None if cohort.weights is None else usual_weights / usual_weights.sum()
        return DrawnCohort(
            round=population.round,
            ids=ids,
            shares=weights / weights.sum(),
            share=float(usual_weights.sum()) / self._total_weight,
            population_shares=population_shares,
            scale=float(cohort.scale),
            steps=steps,
            step_limits=None if cohort.steps is None else limits,
            start_rounds=start_rounds,
            contacted=len(ids) if cohort.contacted is None else int(cohort.contacted),
            pending=pending,
            state=population.state,
            metrics=metrics,
        )


def _integers(numbers: ArrayLike, name: str) -> np.ndarray:
    values = np.asarray(numbers)
    if values.ndim != 1 or values.dtype == bool or (values % 1 != 0).any():
        raise UsageError(f"A cohort's {name} must be a list of whole numbers.")
    return values.astype(np.int64)


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
