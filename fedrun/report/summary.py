"""Compute the numbers of a report: means and standard deviations over seeds."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass

from fedrun.report.groups import Curve, Group, Run
from fedrun.support.tags import is_cost, lower_is_better, metric_of


@dataclass(frozen=True, eq=False)
class Summary:
    """The statistics of one metric over the seeds of one group; one row of the default table."""

    group: Group
    metric: str
    mean: float | None
    std: float | None
    by_seed: dict[tuple[int, int], float]  # each run's score, by `Run.seeds`
    validation: float | None  # the mean of the matching validation metric
    rounds_to_target: list[int]  # one for each run that reached --target
    x: float | None  # the mean last value of the tag that --x names
    notes: list[str]

    def sign(self, tag: str) -> int:
        """Return 1 if a higher value of the tag is better, and −1 if a lower one is."""
        directions = {k: v for run in self.group.runs for k, v in run.directions.items()}
        is_lower = lower_is_better(tag, directions) or (is_cost(tag) and tag not in directions)
        return -1 if is_lower else 1

    @property
    def run_count(self) -> int:
        return len(self.by_seed)

    @property
    def has_failed_run(self) -> bool:
        return any(run.status in ("diverged", "failed") for run in self.group.runs)


def validation_tag(tag: str) -> str:
    """Return the tag of the same metric on the validation split, or val/loss if there is none."""
    if tag.partition("/")[0] not in ("test", "val", "final", "personal"):
        return "val/loss"
    return f"personal/val/{metric_of(tag)}" if "personal/" in tag else f"val/{metric_of(tag)}"


def mean_and_std(scores: Collection[float]) -> tuple[float | None, float | None]:
    return mean_or_none(scores), statistics.stdev(scores) if len(scores) > 1 else None


def summarise(group: Group, metric: str, last: int, target: float | None, x: str | None) -> Summary:
    """Summarise a metric over a group. A run's score is its mean over its `last` rounds."""
    runs = group.counted_runs

    def scores_by_seed(tag: str) -> dict[tuple[int, int], float]:
        means = {run.seeds: _last_mean(run.curves[tag], run.round, last) for run in runs}
        return {seeds: mean for seeds, mean in means.items() if mean is not None}

    scores = scores_by_seed(metric)
    mean, std = mean_and_std(scores.values())
    validation = mean_or_none(scores_by_seed(validation_tag(metric)).values())
    last_xs = [run.curves[x][run.round] for run in runs if x and run.round in run.curves[x]]
    mean_x = mean_or_none(last_xs)
    rounds = [] if target is None else [_round_of_target(run, metric, target) for run in runs]
    reached = [round for round in rounds if round is not None]

    notes = [_why_not_counted(run, metric, last) for run in group.runs if run not in runs]
    if stops := [run.round for run in runs if run.record.get("stopped_at")]:
        notes.append(f"stopped early in round {', '.join(map(str, stops))}")
    if len(scores) < len(runs):
        notes.append(f"{len(runs) - len(scores)} without {metric}")
    windows = {tuple(r for r in run.curves[metric] if r > run.round - last) for run in runs}
    if len(windows - {()}) > 1 and not stops:
        notes.append("the runs were evaluated in different rounds")
    if last > 1 and any(0 in window for window in windows):
        notes.append("the mean includes round 0, before any training")
    return Summary(group, metric, mean, std, scores, validation, reached, mean_x, notes)


def mean_or_none(values: Collection[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _last_mean(curve: Curve, end: int, last: int) -> float | None:
    return mean_or_none([value for round, value in curve.items() if round > end - last])


def _round_of_target(run: Run, metric: str, target: float) -> int | None:
    """Return the first round in which the metric reaches the target, if it ever does."""
    sign = -1 if lower_is_better(metric, run.directions) else 1
    rounds = (round for round, value in run.curves[metric].items() if sign * value >= sign * target)
    return next(rounds, None)


def _why_not_counted(run: Run, metric: str, last: int) -> str:
    seed = f"seed {run.job.settings.seed}"
    if run.status == "finished":
        return f"{seed} again in {run.job.folder.name}, counted once"
    if not run.record:
        return f"{seed} {run.status}"
    curve = run.curves[metric]
    so_far = _last_mean(curve, max(curve, default=0), last)
    value = "" if so_far is None else f" ({so_far:.4g})"
    progress = f"after round {run.round} of {run.job.settings.rounds}{value}"
    return f"{seed} {run.status} {progress}, not counted"
