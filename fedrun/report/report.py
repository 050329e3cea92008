"""From folders to a table and a plot."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedrun.errors import UsageError, nearest
from fedrun.report.groups import Run, grouped, read_runs
from fedrun.report.summary import best_by_validation, summarise, validation_tag
from fedrun.report.tables import render
from fedrun.runs import versions
from fedrun.support import console
from fedrun.support.tags import HEADLINES


def report(
    folders: Sequence[Path],
    metrics: Sequence[str] = (),
    last: int = 1,
    target: float | None = None,
    form: str = "table",
    plot: Path | None = None,
    log: bool = False,
    since: int = 0,
    better: str | None = None,
) -> None:
    if last < 1:
        raise UsageError(f"--last {last} must be 1 or more.")
    if plot and plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise UsageError(f"--plot {plot} must end in .png, .pdf or .svg.")
    panels = [metric.split(",") for metric in metrics]
    tags = [tag for panel in panels for tag in panel] or list(reversed(HEADLINES))
    runs, logged = read_runs(folders, sorted({*tags, *map(validation_tag, tags)}))
    found = [tag for tag in tags if any(run.curves[tag] for run in runs)]
    if not panels:
        tags = found[:1] or ["test/loss"]
        panels = [tags]
    elif logged and (missing := [tag for tag in tags if tag not in found]):
        raise UsageError(
            f"No run has logged {missing[0]}.{nearest(missing[0], logged)} "
            f"The tags: {', '.join(sorted(logged))}."
        )

    if since and not (plot and 0 < since <= max(run.round for run in runs)):
        raise UsageError(f"--since {since} needs --plot, and a round that a run has reached.")

    if better:
        given = dict.fromkeys(tags, better)
        given |= {validation_tag(tag): better for tag in tags if validation_tag(tag) != "val/loss"}
        runs = [replace(run, directions=run.directions | given) for run in runs]
    groups = grouped(runs)
    rows = [summarise(group, tag, last, target) for tag in tags for group in groups]
    notes = [*_mixed_inputs(runs), *best_by_validation(rows)]
    window = "the last round" if last == 1 else f"each run's mean over its last {last} rounds"
    print(
        render(form, rows, target, [f"Mean ± standard deviation over seeds of {window}.", *notes])
    )
    for line in notes if form == "csv" else ():
        console.warn(line, "note")
    if plot:
        from fedrun.report.plot import plot as draw

        draw(groups, panels, plot, log, since)
        console.warn(f"the plot is in {plot}", "note")


def _mixed_inputs(runs: Sequence[Run]) -> list[str]:
    seen: dict[versions.Input, set[str]] = {}
    for run in filter(lambda run: run.record, runs):
        for key, version in versions.of_inputs(run.job.settings, run.record).items():
            seen.setdefault(key, set()).add(version)
    mixed = sorted({key.name for key, found in seen.items() if len(found) > 1})
    return [
        f"These runs differ in more than their settings: {name} changed between them."
        for name in mixed
    ]
