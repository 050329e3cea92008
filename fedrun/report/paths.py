"""Find the runs whose paths `fedrun report --paths` draws, and the problem that they share."""

from typing import Any, NamedTuple

import numpy as np

from fedrun.analysis.least_squares import LeastSquares
from fedrun.config import values
from fedrun.data.load import load_data
from fedrun.errors import UsageError
from fedrun.report.groups import Group, Run
from fedrun.support import console


class Paths(NamedTuple):
    problem: LeastSquares
    by_label: dict[str, np.ndarray]  # the first two weights after each round, [rounds, 2]
    title: str


def find_paths(groups: list[Group]) -> Paths:
    """Take one run from each group. Each seed has other data, so paths cannot be averaged."""
    drawable = [(g.label, run) for g in groups for run in g.runs if run.curves["optimum/w1"]]
    if not drawable:
        raise UsageError("--paths needs runs of a linear model on data=least_squares, without ntk.")
    by_problem: dict[str, dict[str, Run]] = {}
    for label, run in sorted(drawable, key=lambda pair: pair[1].job.settings.seed):
        by_problem.setdefault(repr(_problem_settings(run)), {}).setdefault(label, run)
    runs = max(by_problem.values(), key=len)
    if left_out := [group.label for group in groups if group.label not in runs]:
        console.warn(f"--paths leaves out {'; '.join(left_out)}, which solved another problem.")
    settings = next(iter(runs.values())).job.settings
    with console.quiet():
        problem = LeastSquares(settings, load_data(settings))
    by_label = {label: _path(run) for label, run in runs.items()}
    return Paths(problem, by_label, f"paths on the data of seed {settings.data_seed}")


def _problem_settings(run: Run) -> dict[str, Any]:
    """Return the settings on which the clients' losses and the optimum depend."""
    settings = run.job.settings
    prefixes = "data.", "partition.", "model.bias", "server.weighting"
    used = {key: value for key, value in values.used(settings).items() if key.startswith(prefixes)}
    return used | {"partition.seed": settings.data_seed}


def _path(run: Run) -> np.ndarray:
    w1, w2 = run.curves["optimum/w1"], run.curves["optimum/w2"]
    return np.array([(w1[round], w2[round]) for round in sorted(w1.keys() & w2.keys())])
