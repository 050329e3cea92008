"""Run `fedrun report`: read run folders, print a table, and draw a plot if one is asked for."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fedrun.errors import UsageError, did_you_mean
from fedrun.report import by_client, tables
from fedrun.report.best import best_by_validation, describe_best, edge_warnings
from fedrun.report.groups import Group, Run, group_runs, read_runs
from fedrun.report.summary import Summary, validation_tag
from fedrun.runs import versions
from fedrun.support import console
from fedrun.support.tags import HEADLINES, metric_of, personal_tag, unseen_tag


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
    paths: bool = False,
    extra_tags: Sequence[str] = (),
) -> None:
    """Print the report. The arguments are the options of `fedrun report`, except the last one.

    Without `metrics`, show the most telling tag that was logged, and then any logged `extra_tags`.
    """
    if last < 1:
        raise UsageError(f"--last {last} must be 1 or more.")
    if plot and plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise UsageError(f"--plot {plot} must end in .png, .pdf or .svg.")
    if paths and (by or not plot):
        advice = "Drop --by." if by else "Give --plot FILE."
        raise UsageError(f"--paths adds a panel to the plot of the curves. {advice}")
    if by and best:
        raise UsageError("--by client shows every group. Drop --best, and name the best folders.")
    if by and (len(metrics) > 1 or last > 1 or target is not None or "val/" in "".join(metrics)):
        raise UsageError("--by client shows one test metric of the last round. Drop the others.")
    if by:
        metric = metric_of(metrics[0]) if metrics else None
        return _report_by_client(read_runs(folders), metric, form, plot)
    if wide and not metrics:
        extra_tags = ["test/accuracy", "test/loss"]
    runs, tags_by_panel = _read_runs_and_tags(folders, metrics, extra_tags, x, paths)
    tags = list(dict.fromkeys(tag for panel in tags_by_panel for tag in panel))
    if since and not (plot and 0 < since <= max(run.round for run in runs)):
        raise UsageError(f"--since {since} needs --plot, and a round that a run has reached.")
    if better:
        val_tags = set(map(validation_tag, tags)) - {"val/loss"}
        for run in runs:
            run.directions |= dict.fromkeys([*tags, *val_tags], better)

    def summarise_all(groups: list[Group]) -> list[Summary]:
        pairs = [(group, tag) for tag in tags for group in groups if _has_row(group, tag, tags)]
        return [Summary(group, tag, last, target, x) for group, tag in pairs]

    groups = group_runs(runs)
    summaries = summarise_all(groups)
    winners = best_by_validation(summaries)
    notes = [*_notes_on_mixed_inputs(runs), *map(describe_best, winners)]
    edges = [line for winner in winners for line in edge_warnings(winner.group, groups)]
    for line in dict.fromkeys(edges):
        console.warn(line)
    if best:  # Grouping again shortens the labels to the settings that still vary.
        groups = group_runs([run for group in _best_groups(groups, winners) for run in group.runs])
        summaries = summarise_all(groups)
    by_title = _split_into_panels(groups, panels_by) if panels_by else {"": groups}
    window = "the last round" if last == 1 else f"each run's mean over its last {last} rounds"
    remarks = [f"Mean ± standard deviation over seeds of {window}.", *notes]
    render = tables.render_wide if wide else tables.render
    _print_table(render(form, summaries, remarks), form, notes)
    if plot:
        from fedrun.report.plot import Panel, plot_curves

        panels = [Panel(by_title[name], tags, name) for tags in tags_by_panel for name in by_title]
        found = None
        if paths:
            from fedrun.report.paths import find_paths

            found = find_paths(panels[0].groups)
        plot_curves(panels, plot, log, since, x or "round", found)


def _read_runs_and_tags(
    folders: Sequence[Path],
    metrics: Sequence[str],
    extra_tags: Sequence[str],
    x: str | None,
    paths: bool,
) -> tuple[list[Run], list[list[str]]]:
    """Return the runs with the curves that the report needs, and the tags to show in each panel."""
    panels = [metric.split(",") for metric in metrics]
    wanted = [tag for panel in panels for tag in panel] or list(reversed(HEADLINES))
    needed = {*wanted, *extra_tags, *map(unseen_tag, wanted)}
    needed |= set(map(personal_tag, needed))
    needed |= {"optimum/w1", "optimum/w2"} if paths else set()
    runs = read_runs(folders, {*needed, *map(validation_tag, needed), x or "round"})
    logged = {tag for run in runs for tag in run.logged_tags}
    if x and logged and not any(run.curves[x] for run in runs):
        raise UsageError(f"No run has logged {x}.{did_you_mean(x, logged)}")

    # A tag stands for both its global and its personal form, whichever the runs have logged.
    forms = {tag: _logged_in(runs, [tag, personal_tag(tag)]) for tag in [*wanted, *extra_tags]}
    if not panels:
        headline = next((tag for tag in wanted if forms[tag]), "test/loss")
        candidates = [unseen_tag(tag) for tag in wanted if tag.startswith("test/")]
        unseen = _logged_in(runs, candidates)[:1]
        forms |= {tag: [tag] for tag in unseen}
        shown = [*unseen, headline, *(tag for tag in extra_tags if forms[tag])]
        panels = [[tag] for tag in dict.fromkeys(shown)]
    elif logged and (missing := [tag for tag in wanted if not forms[tag]]):
        advice = f"{did_you_mean(missing[0], logged)} The tags: {', '.join(sorted(logged))}."
        raise UsageError(f"No run has logged {missing[0]}.{advice}")
    panels = [[form for tag in panel for form in forms[tag] or [tag]] for panel in panels]
    return runs, [list(dict.fromkeys(panel)) for panel in panels]


def _logged_in(runs: list[Run], tags: Iterable[str]) -> list[str]:
    return [tag for tag in tags if any(run.curves[tag] for run in runs)]


def _has_row(group: Group, tag: str, tags: list[str]) -> bool:
    # Of a global tag and its personal form, show those that the group logged, or else the first.
    forms = [other for other in tags if personal_tag(other) == personal_tag(tag)]
    return tag in (_logged_in(group.runs, forms) or forms[:1])


def _best_groups(groups: list[Group], winners: list[Summary]) -> list[Group]:
    """Return each method's best group, or all its groups if none won, so that failures show."""
    best = {winner.group.method_key: winner.group for winner in reversed(winners)}
    if not best and len({group.method_key for group in groups}) < len(groups):
        cause = "--best chooses by validation, and no finished run has a validation score."
        raise UsageError(f"{cause} Run them with data.val_fraction=0.1, or use fedrun tune.")
    return [group for group in groups if best.get(group.method_key, group) is group]


def _split_into_panels(groups: list[Group], key: str) -> dict[str, list[Group]]:
    """Split the groups into panels titled KEY=VALUE, and remove `key` from the groups' labels."""
    varied = {name for group in groups for name in group.varied}
    if key not in varied:
        raise UsageError(f"--panels {key}: the runs differ in {', '.join(sorted(varied))} only.")
    by_title: dict[str, list[Group]] = {}
    for group in groups:
        rest = dict(group.varied)
        by_title.setdefault(f"{key}={rest.pop(key, '-')}", []).append(replace(group, varied=rest))
    return by_title


def _report_by_client(runs: list[Run], metric: str | None, form: str, plot: Path | None) -> None:
    table = by_client.ClientTable(group_runs(runs), metric)
    table.notes.extend(_notes_on_mixed_inputs(runs))
    _print_table(table.render(form), form, table.warnings + table.notes)
    if plot:
        from fedrun.report.plot import plot_clients

        plot_clients(table, plot)


def _print_table(table: str, form: str, notes: list[str]) -> None:
    print(table)
    if form == "csv":  # The other formats include the notes.
        for note in notes:
            console.warn(note, "note")


def _notes_on_mixed_inputs(runs: Sequence[Run]) -> Iterator[str]:
    started = [run for run in runs if run.record]
    seen: dict[versions.Input, set[str]] = {}
    for run in started:
        for key, version in versions.input_versions(run.job.settings, run.record).items():
            seen.setdefault(key, set()).add(version)
    for name in sorted({key.name for key in seen if len(seen[key]) > 1}):
        yield f"These runs differ in more than their settings: {name} changed between them."
    if len({run.record["settings"]["data"].get("protect") is True for run in started}) > 1:
        yield (
            "Private runs prepare the data otherwise than the others, and may hold out other rows. "
            "For a baseline with the same features and test rows, give it data.protect=true."
        )
