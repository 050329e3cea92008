"""The numbers of a report."""

import statistics
from dataclasses import dataclass

from fedrun.report.groups import Curve, Group, Run
from fedrun.support.tags import is_cost, lower_is_better, metric_of


@dataclass(frozen=True)
class Row:
    group: Group
    metric: str
    mean: float | None
    std: float | None
    runs: int
    validation: float | None
    to_target: float | None  # mean rounds, over the runs that reached it
    reached: int
    notes: str
    x: float | None  # the mean last value of the tag that --x names
    by_seed: dict[tuple[int, int], float]

    def sign(self, tag: str) -> int:
        """1 if higher is better, else −1."""
        directions = {k: v for run in self.group.runs for k, v in run.directions.items()}
        is_lower = lower_is_better(tag, directions) or (is_cost(tag) and tag not in directions)
        return -1 if is_lower else 1

    @property
    def is_sound(self) -> bool:
        return not any(run.status in ("diverged", "failed") for run in self.group.runs)


def validation_tag(tag: str) -> str:
    """The validation split's twin of a tag, or its loss where there is no twin."""
    if tag.partition("/")[0] not in ("test", "val", "final", "personal"):
        return "val/loss"
    return f"{'personal/' * ('personal/' in tag)}val/{metric_of(tag)}"


def summarise(group: Group, metric: str, last: int, target: float | None, x: str | None) -> Row:
    def means(tag: str) -> dict[tuple[int, int], float]:
        found = {run.seeds: _last_mean(run.curves[tag], run.round, last) for run in group.counted}
        return {seeds: value for seeds, value in found.items() if value is not None}

    by_seed = means(metric)
    scores, validation = list(by_seed.values()), means(validation_tag(metric)).values()
    ends = [run.curves[x][run.round] for run in group.counted if x and run.round in run.curves[x]]
    firsts = [] if target is None else [_reaches(run, metric, target) for run in group.counted]
    reached = [round for round in firsts if round is not None]
    counted = {run.job.folder for run in group.counted}
    notes = [_note(run, metric, last) for run in group.runs if run.job.folder not in counted]
    if stops := [run.round for run in group.counted if run.record.get("stopped_at")]:
        notes.append(f"stopped early in round {', '.join(map(str, stops))}")
    if len(scores) < len(counted):
        notes.append(f"{len(counted) - len(scores)} without {metric}")
    windows = {
        tuple(r for r in run.curves[metric] if r > run.round - last) for run in group.counted
    }
    if len(windows - {()}) > 1 and not stops:
        notes.append("the runs were evaluated in different rounds")
    if last > 1 and any(0 in window for window in windows):
        notes.append("the mean includes round 0, before any training")
    return Row(
        group,
        metric,
        statistics.fmean(scores) if scores else None,
        statistics.stdev(scores) if len(scores) > 1 else None,
        len(scores),
        statistics.fmean(validation) if validation else None,
        statistics.fmean(reached) if reached else None,
        len(reached),
        "; ".join(notes),
        statistics.fmean(ends) if ends else None,
        by_seed,
    )


def _last_mean(curve: Curve, end: int, last: int) -> float | None:
    window = [value for round, value in curve.items() if round > end - last]
    return statistics.fmean(window) if window else None


def _reaches(run: Run, metric: str, target: float) -> int | None:
    sign = -1 if lower_is_better(metric, run.directions) else 1
    return next(
        (r for r, value in run.curves[metric].items() if sign * value >= sign * target), None
    )


def _note(run: Run, metric: str, last: int) -> str:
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
