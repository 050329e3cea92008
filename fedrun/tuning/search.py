"""Which values to try next, and when to give up on them. Only validation scores come here."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy import stats

from fedrun.config.schema import Settings
from fedrun.parts import build

_FIRST = 6  # trials that cover the ranges evenly, before any follows from the others
_SAME = 0.005  # places nearer than this part of the ranges would repeat a trial
# After this part of its rounds, a trial goes on if it is among that best part of the earlier ones.
_RUNGS = {1 / 8: 1 / 2, 1 / 4: 1 / 3, 1 / 2: 1 / 4}


@dataclass(frozen=True)
class Trial:
    places: list[float]  # within the ranges
    curve: dict[int, float]  # by round; negated where lower is better
    ending: str  # finished, pruned or diverged

    @property
    def score(self) -> float:
        """The mean over the last tenth of its rounds, since one round's score is noisy."""
        last = max(self.curve, default=0)
        return fmean([own for at, own in self.curve.items() if at > 0.9 * last] or [-math.inf])

    @property
    def standing(self) -> tuple[float, float]:
        """A trial that came further is ahead, whatever its score."""
        reached = {"finished": math.inf, "pruned": max(self.curve, default=0), "diverged": -1}
        return reached[self.ending], 0 if self.ending == "diverged" else self.score

    def might_overtake(self, winner: "Trial") -> bool:
        """Whether a pruned trial would, if it gained as much again as in its second half."""
        if self.ending != "pruned":
            return False
        halfway = self.curve[min(self.curve, key=lambda at: abs(2 * at - max(self.curve)))]
        return self.score + max(0, self.score - halfway) > winner.score


def proposed(earlier: Sequence[Trial], count: int, dimensions: int, seed: int) -> list[list[float]]:
    """The places of the next trials. They depend on nothing but these arguments."""
    import optuna

    spread = stats.qmc.LatinHypercube(dimensions, seed=seed).random(max(_FIRST, count))
    if len(earlier) + count <= len(spread):
        return spread[len(earlier) :][:count].tolist()

    names = [str(number) for number in range(dimensions)]
    space: dict = dict.fromkeys(names, optuna.distributions.FloatDistribution(0, 1))
    # By rank, so that a diverged trial is the worst and does not flatten the differences.
    order = sorted({trial.standing for trial in earlier})
    ranks = stats.rankdata([order.index(trial.standing) for trial in earlier])
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            sampler = optuna.samplers.GPSampler(seed=seed + len(earlier), n_startup_trials=1)
            study = optuna.create_study(direction="maximize", sampler=sampler)
            study.add_trials(
                optuna.trial.create_trial(
                    params=dict(zip(names, trial.places, strict=True)),
                    distributions=space,
                    value=rank,
                )
                for trial, rank in zip(earlier, ranks, strict=True)
            )
            asked = [study.ask(space).params for _ in range(count)]
    finally:
        optuna.logging.set_verbosity(verbosity)
    taken, rng = [trial.places for trial in earlier], np.random.default_rng([seed, len(earlier)])
    for own in asked:
        places = [own[name] for name in names]
        is_repeat = any(math.dist(places, other) < _SAME for other in taken)
        taken.append(rng.random(dimensions).tolist() if is_repeat else places)
    return taken[len(earlier) :]


def bars(earlier: Sequence[Trial], settings: Settings) -> dict[int, float]:
    """The least score with which a trial passes each rung. A burn-in shows too little to judge."""
    begin, every = (
        min(build.burn_in_rounds(settings.algo) or 0, settings.rounds),
        settings.eval.every,
    )
    found = {}
    for part, kept in _RUNGS.items():
        round = math.ceil((begin + part * (settings.rounds - begin)) / every) * every
        scores = [own.curve.get(round, -math.inf) for own in earlier if own.ending != "diverged"]
        if scores and round < settings.rounds:
            found[round] = sorted(scores)[-math.ceil(kept * len(scores))]
    return {round: bar for round, bar in found.items() if bar > -math.inf}
