"""Compute the numbers of a report: means and standard deviations over seeds."""

import statistics
from collections.abc import Collection

from fedrun.report.groups import Group, Run
from fedrun.support.tags import is_cost, is_personal, lower_is_better, metric_of, unseen_tag


class Summary:
    """A metric's statistics over a group's seeds. Each run is averaged over its `last` rounds."""

    def __init__(
        self, group: Group, metric: str, last: int, target: float | None, x: str | None
    ) -> None:
        self.group = group
        self.metric = metric
        self.target = target
        self.x_tag = x
        self.by_seed = _last_scores(group, metric, last)  # each run's score, by `Run.seeds`
        self.run_count = len(self.by_seed)
        self.mean, self.std = mean_and_std(self.by_seed.values())
        self.validation = mean_or_none(_last_scores(group, validation_tag(metric), last).values())
        self.has_failed_run = any(run.status in ("diverged", "failed") for run in group.runs)
        # Its runs have yet to give a score, which might be the best.
        self.is_pending = not (group.counted_runs or self.has_failed_run)

        runs = group.counted_runs
        last_xs = [run.curves[x][run.round] for run in runs if x and run.round in run.curves[x]]
        self.x = mean_or_none(last_xs)  # the mean last value of the tag that --x names
        rounds = [] if target is None else [_rounds_to_reach(run, metric, target) for run in runs]
        self.rounds_to_target = [round for round in rounds if round is not None]

        # These are reasons not to take the mean as it stands.
        self.doubts = [_why_not_counted(run, metric, last) for run in group.runs if run not in runs]
        if self.run_count < len(runs):
            self.doubts.append(f"{len(runs) - self.run_count} without {metric}")
        # Under data.test_clients, the unseen rows are no part of the test split.
        has_unseen_test_rows = group.has_logged(unseen_tag(f"test/{metric_of(metric)}"))
        has_unseen_test_rows &= not group.settings.get("data.test_clients")
        self.lacks_test_rows = is_personal(metric) and has_unseen_test_rows
        if self.lacks_test_rows:
            self.doubts.append(f"{metric} leaves out the test rows of clients that never train")
        stops = [run.round for run in runs if run.record.get("stopped_at")]
        windows = {tuple(r for r in run.curves[metric] if r > run.round - last) for run in runs}
        if len(windows - {()}) > 1 and not stops:
            self.doubts.append("the runs were evaluated in different rounds")
        if last > 1 and any(0 in window for window in windows):
            self.doubts.append("the mean includes round 0, before any training")
        self.notes = list(self.doubts)
        if stops:
            self.notes.append(f"stopped early in round {', '.join(map(str, stops))}")

    def sign(self, tag: str) -> int:
        """Return 1 if a higher value of the tag is better, and −1 if a lower one is."""
        directions = {k: v for run in self.group.runs for k, v in run.directions.items()}
        is_lower = lower_is_better(tag, directions) or (is_cost(tag) and tag not in directions)
        return -1 if is_lower else 1


def validation_tag(tag: str) -> str:
    if tag.startswith("posterior/"):
        return f"posterior/val/{metric_of(tag)}"
    if tag.partition("/")[0] not in ("test", "val", "final", "personal"):
        return "val/loss"
    return f"personal/val/{metric_of(tag)}" if "personal/" in tag else f"val/{metric_of(tag)}"


def mean_and_std(scores: Collection[float]) -> tuple[float | None, float | None]:
    return mean_or_none(scores), statistics.stdev(scores) if len(scores) > 1 else None


def mean_or_none(values: Collection[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _last_scores(group: Group, tag: str, last: int) -> dict[tuple[int, int], float]:
    means = {run.seeds: _last_mean(run.curves[tag], run.round, last) for run in group.counted_runs}
    return {seeds: mean for seeds, mean in means.items() if mean is not None}


def _last_mean(curve: dict[int, float], end: int, last: int) -> float | None:
    return mean_or_none([value for round, value in curve.items() if round > end - last])


def _rounds_to_reach(run: Run, metric: str, target: float) -> int | None:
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
