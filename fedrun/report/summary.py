"""The numbers of a report."""

import shlex
import statistics
from dataclasses import dataclass

from fedrun.config.values import key_of
from fedrun.report.groups import Curve, Group, Run
from fedrun.support.tags import lower_is_better, metric_of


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


def validation_tag(tag: str) -> str:
    """The validation split's twin of a tag, or its loss where there is no twin."""
    if tag.partition("/")[0] not in ("test", "val", "final", "personal"):
        return "val/loss"
    return f"{'personal/' * ('personal/' in tag)}val/{metric_of(tag)}"


def summarise(group: Group, metric: str, last: int, target: float | None, x: str | None) -> Row:
    def means(tag: str) -> list[float]:
        found = (_last_mean(run.curves[tag], run.round, last) for run in group.counted)
        return [value for value in found if value is not None]

    scores, validation = means(metric), means(validation_tag(metric))
    ends = [run.curves[x][run.round] for run in group.counted if x and run.round in run.curves[x]]
    firsts = [] if target is None else [_reaches(run, metric, target) for run in group.counted]
    reached = [round for round in firsts if round is not None]
    counted = {run.job.folder for run in group.counted}
    notes = [_note(run, metric, last) for run in group.runs if run.job.folder not in counted]
    notes += sorted({note for run in group.runs for note in run.record.get("corrections", [])})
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
    )


def best_by_validation(rows: list[Row]) -> list[str]:
    """A line for each algorithm, the best first. Settings that broke a seed are left out."""
    tag = validation_tag(rows[0].metric)
    sound = [
        row
        for row in rows
        if metric_of(row.metric) == metric_of(rows[0].metric)
        and row.validation is not None
        and not any(run.status in ("diverged", "failed") for run in row.group.runs)
    ]
    lines: dict[tuple, str] = {}
    directions = {
        k: v for row in sound for run in row.group.runs for k, v in run.directions.items()
    }
    falling = not lower_is_better(tag, directions)
    for row in sorted(sound, key=lambda row: row.validation or 0, reverse=falling):
        job = row.group.runs[0].job
        kind = job.settings.algo.title, job.settings.data.name, "personal/" in row.metric
        counted, listed = len(row.group.counted), len(row.group.runs)
        score = f"{row.validation:.4g}"
        if counted < listed:
            score += f", from {counted} of {listed} runs"
        lines.setdefault(
            kind, f"Best by {validation_tag(row.metric)} ({score}): {_to_paste(row.group)}"
        )
    return list(lines.values())


def _to_paste(group: Group) -> str:
    """The typed settings, less what names one run. A split that all the runs shared stays."""
    dropped = {"seed", "name"}
    if len({run.job.settings.data_seed for run in group.runs}) > 1:
        dropped.add("partition.seed")
    return shlex.join(line for line in group.runs[0].job.overrides if key_of(line) not in dropped)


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
