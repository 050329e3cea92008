"""From folders to a table and a plot."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedrun.errors import UsageError, nearest
from fedrun.report import by_client, tables
from fedrun.report import wide as wide_table
from fedrun.report.best import best_line, contests, edges, method_of
from fedrun.report.groups import Group, Run, grouped, read_runs
from fedrun.report.summary import Row, summarise, validation_tag
from fedrun.runs import versions
from fedrun.support import console
from fedrun.support.tags import HEADLINES, metric_of, personal_twin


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
    by: str | None = None,
    x: str | None = None,
    panels_by: str | None = None,
    best: bool = False,
    wide: bool = False,
    beside: Sequence[str] = (),
) -> None:
    """The tags `beside` follow the headline, if the runs have logged them."""
    if last < 1:
        raise UsageError(f"--last {last} must be 1 or more.")
    if plot and plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise UsageError(f"--plot {plot} must end in .png, .pdf or .svg.")
    if by and best:
        raise UsageError("--by client shows every group. Drop --best, and name the best folders.")
    if by:
        return _by_client(folders, metrics, form, plot, is_windowed=last > 1 or target is not None)
    asked = [metric.split(",") for metric in metrics]
    wanted = [tag for panel in asked for tag in panel] or list(reversed(HEADLINES))
    beside = ["test/accuracy", "test/loss"] if wide and not asked else list(beside)
    twins = {*wanted, *beside, *map(personal_twin, wanted + beside)}
    runs, logged = read_runs(folders, sorted({*twins, *map(validation_tag, twins), x or "round"}))
    if x and logged and not any(run.curves[x] for run in runs):
        raise UsageError(f"No run has logged {x}.{nearest(x, logged)}")

    def with_twin(tag: str) -> list[str]:
        """Personal scores stand beside the global ones, and in for those that a run lacks."""
        own = dict.fromkeys([tag, personal_twin(tag)])
        return [one for one in own if any(run.curves[one] for run in runs)]

    if asked and logged and (missing := [tag for tag in wanted if not with_twin(tag)]):
        raise UsageError(
            f"No run has logged {missing[0]}.{nearest(missing[0], logged)} "
            f"The tags: {', '.join(sorted(logged))}."
        )
    headline = next(filter(with_twin, wanted), "test/loss")
    asked = asked or [[tag] for tag in dict.fromkeys([headline, *filter(with_twin, beside)])]
    panels = [
        list(dict.fromkeys(one for tag in panel for one in with_twin(tag) or [tag]))
        for panel in asked
    ]
    tags = list(dict.fromkeys(tag for panel in panels for tag in panel))

    if since and not (plot and 0 < since <= max(run.round for run in runs)):
        raise UsageError(f"--since {since} needs --plot, and a round that a run has reached.")

    if better:
        given = dict.fromkeys(tags, better)
        given |= {validation_tag(tag): better for tag in tags if validation_tag(tag) != "val/loss"}
        runs = [replace(run, directions=run.directions | given) for run in runs]

    def summarised(groups: list[Group]) -> list[Row]:
        pairs = [(group, tag) for tag in tags for group in groups if _shows(group, tag, tags)]
        return [summarise(group, tag, last, target, x) for group, tag in pairs]

    groups = grouped(runs)
    rows = summarised(groups)
    winners = [contest[0] for contest in contests(rows)]
    notes = [*_mixed_inputs(runs), *map(best_line, winners)]
    for edge in dict.fromkeys(edge for row in winners for edge in edges(row.group, groups)):
        console.warn(edge)
    if best:
        groups = grouped([run for group in _best(groups, winners) for run in group.runs])
        rows = summarised(groups)
    titled = _titled(groups, panels_by) if panels_by else {"": groups}
    window = "the last round" if last == 1 else f"each run's mean over its last {last} rounds"
    remarks = [f"Mean ± standard deviation over seeds of {window}.", *notes]
    print((wide_table if wide else tables).render(form, rows, target, x, remarks))
    for line in notes if form == "csv" else ():
        console.warn(line, "note")
    if plot:
        from fedrun.report.plot import Panel
        from fedrun.report.plot import plot as draw

        parts = [Panel(own, tags, title) for tags in panels for title, own in titled.items()]
        draw(parts, plot, log, since, x or "round")
        console.warn(f"the plot is in {plot}", "note")


def _best(groups: list[Group], winners: list[Row]) -> list[Group]:
    """One group for each method. One without a winner stays whole, so that its failures show."""
    chosen = {method_of(row.group): row.group for row in reversed(winners)}
    if not chosen and len({*map(method_of, groups)}) < len(groups):
        raise UsageError(
            "--best chooses by validation, and no finished run has a validation score. Run them "
            "with data.val_fraction=0.1, or use fedrun tune."
        )
    return [group for group in groups if chosen.get(method_of(group), group) is group]


def _titled(groups: list[Group], key: str) -> dict[str, list[Group]]:
    """The groups by their value of a setting, which their labels then leave out."""
    varied = {name for group in groups for name in group.varied}
    if key not in varied:
        raise UsageError(f"--panels {key}: the runs differ in {', '.join(sorted(varied))} only.")
    titled: dict[str, list[Group]] = {}
    for group in groups:
        rest = dict(group.varied)
        titled.setdefault(f"{key}={rest.pop(key, '-')}", []).append(replace(group, varied=rest))
    return titled


def _shows(group: Group, tag: str, tags: list[str]) -> bool:
    """Of a global score and its personal twin, a group gets a row for those that it has."""
    pair = [own for own in tags if personal_twin(own) == personal_twin(tag)]
    logged = [own for own in pair if any(run.curves[own] for run in group.runs)]
    return tag in (logged or pair[:1])


def _by_client(
    folders: Sequence[Path], metrics: Sequence[str], form: str, plot: Path | None, is_windowed: bool
) -> None:
    if len(metrics) > 1 or is_windowed or any("val/" in own for own in metrics):
        raise UsageError("--by client shows one test metric of the last round. Drop the others.")
    runs, _ = read_runs(folders, [])
    table = by_client.client_table(grouped(runs), metric_of(metrics[0]) if metrics else None)
    table.notes.extend(_mixed_inputs(runs))
    print(by_client.render(form, table))
    for line in [*table.warnings, *table.notes[1:]] if form == "csv" else ():
        console.warn(line, "note")
    if plot:
        from fedrun.report.plot import plot_clients

        plot_clients(table, plot)
        console.warn(f"the plot is in {plot}", "note")


def _mixed_inputs(runs: Sequence[Run]) -> list[str]:
    seen: dict[versions.Input, set[str]] = {}
    for run in filter(lambda run: run.record, runs):
        for key, version in versions.of_inputs(run.job.settings, run.record).items():
            seen.setdefault(key, set()).add(version)
    mixed = sorted({key.name for key, found in seen.items() if len(found) > 1})
    notes = [
        f"These runs differ in more than their settings: {name} changed between them."
        for name in mixed
    ]
    protected = {
        run.record["settings"]["data"].get("protect") is True for run in runs if run.record
    }
    if len(protected) > 1:
        notes.append(
            "Private runs prepare the data otherwise than the others, and may hold out other rows. "
            "For a baseline with the same features and test rows, give it data.protect=true."
        )
    return notes
