"""From folders to a table and a plot."""

from collections.abc import Sequence
from pathlib import Path

from fedrun.errors import UsageError, nearest
from fedrun.report.groups import grouped, read_runs
from fedrun.report.summary import best_by_validation, summarise, validation_tag
from fedrun.report.tables import render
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

    groups = grouped(runs)
    rows = [summarise(group, tag, last, target) for tag in tags for group in groups]
    best = best_by_validation(rows)
    window = "the last round" if last == 1 else f"each run's mean over its last {last} rounds"
    print(render(form, rows, target, [f"Mean ± standard deviation over seeds of {window}.", *best]))
    for line in best if form == "csv" else ():
        console.warn(line, "note")
    if plot:
        from fedrun.report.plot import plot as draw

        draw(groups, panels, plot, log, since)
        console.warn(f"the plot is in {plot}", "note")
