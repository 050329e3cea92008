"""Decide from validation scores which values to try next, and when to prune (stop) a trial."""

import math
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy import stats

from fedrun.config.schema import Settings
from fedrun.parts import build

_INITIAL_TRIALS = 6  # These cover the ranges evenly; a Gaussian process proposes the later ones.
_MIN_DISTANCE = 0.005  # A proposal that is nearer to an earlier trial is replaced by a random one.
# After 1/8 of its rounds a trial continues only if it is in the best 1/2 so far, and so on.
_PRUNING_SCHEDULE = {1 / 8: 1 / 2, 1 / 4: 1 / 3, 1 / 2: 1 / 4}


@dataclass(frozen=True)
class Trial:
    positions: list[float]  # of its values within the ranges, from 0 to 1
    curve: dict[int, float]  # the validation metric by round, negated if lower is better
    status: str  # finished, pruned or diverged

    @property
    def score(self) -> float:
        """The mean over the last tenth of the trial's rounds, since one round's score is noisy."""
        start = 0.9 * max(self.curve, default=0)
        return fmean([score for round, score in self.curve.items() if round > start] or [-math.inf])

    @property
    def sort_key(self) -> tuple[float, float]:
        """A key that orders trials from worst to best: by how far they ran, and then by score."""
        reached = {"finished": math.inf, "pruned": max(self.curve, default=0), "diverged": -1}
        return reached[self.status], 0 if self.status == "diverged" else self.score

    def might_overtake(self, winner: "Trial") -> bool:
        """Return whether this pruned trial would win if it gained as much as in its second half."""
        if self.status != "pruned":
            return False
        middle = min(self.curve, key=lambda round: abs(2 * round - max(self.curve)))
        return self.score + max(0, self.score - self.curve[middle]) > winner.score


def propose(earlier: Sequence[Trial], count: int, dimensions: int, seed: int) -> list[list[float]]:
    """Return the next `count` trials' positions (0 to 1) in each range. This is deterministic."""
    import optuna

    initial = stats.qmc.LatinHypercube(dimensions, seed=seed).random(max(_INITIAL_TRIALS, count))
    if len(earlier) + count <= len(initial):
        return initial[len(earlier) :][:count].tolist()

    names = [str(number) for number in range(dimensions)]
    space: dict = dict.fromkeys(names, optuna.distributions.FloatDistribution(0, 1))
    # The sampler sees ranks, so that a diverged trial's score does not dwarf all other differences.
    order = sorted({trial.sort_key for trial in earlier})
    ranks = stats.rankdata([order.index(trial.sort_key) for trial in earlier])
    with warnings.catch_warnings(action="ignore"), ExitStack() as on_exit:
        on_exit.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.GPSampler(seed=seed + len(earlier), n_startup_trials=1)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for trial, rank in zip(earlier, ranks, strict=True):
            params = dict(zip(names, trial.positions, strict=True))
            study.add_trial(optuna.create_trial(params=params, distributions=space, value=rank))
        proposals = [study.ask(space).params for _ in range(count)]
    taken = [trial.positions for trial in earlier]
    rng = np.random.default_rng([seed, len(earlier)])
    for proposal in proposals:
        positions = [proposal[name] for name in names]
        is_repeat = any(math.dist(positions, other) < _MIN_DISTANCE for other in taken)
        taken.append(rng.random(dimensions).tolist() if is_repeat else positions)
    return taken[len(earlier) :]


def bars(earlier: Sequence[Trial], settings: Settings) -> dict[int, float]:
    """Return the pruning thresholds: by round, the lowest score at which a new trial continues."""
    # The schedule starts after any burn-in, whose scores say too little about the trial.
    start = min(build.burn_in_rounds(settings.algo) or 0, settings.rounds)
    every = settings.eval.every
    curves = [trial.curve for trial in earlier if trial.status != "diverged"]
    thresholds = {}
    for progress, best_fraction in _PRUNING_SCHEDULE.items():
        round = math.ceil((start + progress * (settings.rounds - start)) / every) * every
        scores = sorted(curve.get(round, -math.inf) for curve in curves)
        if scores and round < settings.rounds:
            thresholds[round] = scores[-math.ceil(best_fraction * len(scores))]
    return {round: bar for round, bar in thresholds.items() if bar > -math.inf}
