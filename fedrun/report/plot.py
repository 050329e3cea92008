"""Plot mean curves with a band of one standard deviation over seeds, or the clients' scores."""

import math
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedrun.report.by_client import ClientTable
from fedrun.report.groups import Group, Run
from fedrun.runs.storage import writing
from fedrun.support import console, drawing
from fedrun.support.tags import format_label, metric_of

if TYPE_CHECKING:  # That module imports torch.
    from fedrun.report.paths import Paths

# Colour-blind readers can tell these apart. They are Okabe and Ito's palette, without its yellow.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_MAX_NAMED_CLIENTS = 30
_DASHES: list[Any] = ["-", "--", ":", "-."]
_OPEN_FRAME = {"axes.spines.top": False, "axes.spines.right": False}
_STYLE: Any = {"font.size": 9, "pdf.fonttype": 42, **_OPEN_FRAME}


class Panel(NamedTuple):
    groups: list[Group]
    tags: list[str]
    title: str


@rc_context(_STYLE)
def plot_curves(
    panels: list[Panel], path: Path, log: bool, since: int, x: str, paths: "Paths | None"
) -> None:
    """Save a figure of the panels and any paths, in which each label keeps one colour."""
    labels = list(dict.fromkeys(group.label for panel in panels for group in panel.groups))
    count = len(panels) + 1 if paths else len(panels)
    rows = math.ceil(count / 3)
    columns = math.ceil(count / rows)
    figure = Figure(figsize=(1.6 + 3.6 * columns, 3.2 * rows), layout="constrained")
    legend: dict[str, Line2D] = {}
    axes_by_tags: dict[tuple[str, ...], Axes] = {}  # Panels with the same tags share a y axis.
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number, sharey=axes_by_tags.get(tuple(panel.tags)))
        axes_by_tags.setdefault(tuple(panel.tags), axes)
        for handle in _draw_panel(axes, panel, labels, log, since, x):
            legend[str(handle.get_label())] = handle
        _format_axes(axes, panel, log, x)
    if paths:
        markers = _draw_paths(figure.add_subplot(rows, columns, count), paths, labels)
        legend |= {str(marker.get_label()): marker for marker in markers}
    longest = max(len(line) for label in legend for line in label.split("\n"))
    legend_columns = max(1, min(4, len(legend), int(figure.get_figwidth() * 14 / (longest + 8))))
    figure.set_figheight(3.2 * rows + 0.2 * math.ceil(len(legend) / legend_columns))
    _save_with_legend(figure, path, handles=list(legend.values()), ncols=legend_columns)


@rc_context(_STYLE)
def plot_clients(table: ClientTable, path: Path) -> None:
    """Save a figure of each client's score, or of each method's sorted scores if there are many."""
    has_names = len(table.rows) <= _MAX_NAMED_CLIENTS
    height = 1.4 + len(table.rows) * (0.15 + 0.1 * len(table.methods)) if has_names else 3.6
    figure = Figure(figsize=(5.6, height), layout="constrained")
    axes = figure.add_subplot()
    for index, label in enumerate(table.methods):
        means, stds, _ = np.array([row[index] for row in table.rows.values()], float).T
        style: dict[str, Any] = {"color": _COLOURS[index % len(_COLOURS)], "label": label}
        if has_names:
            y = np.arange(len(means)) + 0.7 * ((index + 0.5) / len(table.methods) - 0.5)
            axes.errorbar(means, y, xerr=stds, fmt="os^vD"[index % 5], ms=4, lw=1, **style)
        else:
            scores = np.sort(means[~np.isnan(means)])
            axes.plot(np.linspace(0, 100, len(scores)), scores, lw=1.2, **style)
    if has_names:
        axes.set_yticks(range(len(table.rows)), list(table.rows), parse_math=False)
        axes.set(xlabel=format_label(table.metric), ylim=(len(table.rows) - 0.5, -0.5))
    else:
        axes.set(xlabel="clients, from the lowest score (%)", ylabel=format_label(table.metric))
    axes.grid(axis="x" if has_names else "both", alpha=0.25, linewidth=0.5)
    _save_with_legend(figure, path, ncols=max(1, min(4, 70 // (max(map(len, table.methods)) + 8))))


def _save_with_legend(figure: Figure, path: Path, **options: Any) -> None:
    for text in figure.legend(loc="outside lower center", frameon=False, **options).texts:
        text.set_parse_math(False)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        drawing.save(figure, path, dpi=200)
    console.warn(f"the plot is in {path}", "note")


def _draw_panel(
    axes: Axes, panel: Panel, labels: list[str], log: bool, since: int, x: str
) -> list[Line2D]:
    """Draw a panel's curves and mark where burn-in ends. Return the entries for the legend."""
    legend = []
    for group in panel.groups:
        # A group without a finished run shows what it has so far, and its label says so.
        runs = group.counted_runs or [run for run in group.runs if run.record]
        label = group.label
        if not group.counted_runs:
            label += f" ({', '.join(sorted({run.status for run in group.runs}))})"
        elif len(runs) < len(group.runs):
            label += f" ({len(runs)} of {len(group.runs)} runs)"
        if not any(run.curves[x] for run in runs):
            label += f" (no {x})"
        number = labels.index(group.label)
        for position, tag in enumerate(panel.tags):
            _draw_mean(axes, runs, x, tag, since, log, _line_style(number, position))
        legend.append(Line2D([], [], label=textwrap.fill(label, 70), **_line_style(number)))
    if len(panel.tags) > 1:
        for dash, tag in enumerate(panel.tags):
            legend.append(Line2D([], [], color="grey", ls=_DASHES[dash % len(_DASHES)], label=tag))
    if x == "round":
        settings = [group.runs[0].job.settings for group in panel.groups]
        ends = {s.burn_in_rounds for s in settings if since < (s.burn_in_rounds or 0) < s.rounds}
        for end in filter(None, ends):
            legend.append(axes.axvline(end, color="grey", ls=":", lw=0.9, label="end of burn-in"))
    return legend


def _draw_paths(axes: Axes, paths: "Paths", labels: list[str]) -> list[Line2D]:
    """Draw each path, with a dot at its end. Return the optima's markers, for the legend."""
    markers = paths.problem.draw(axes, np.vstack(list(paths.by_label.values())))
    for label, points in paths.by_label.items():
        axes.plot(*points.T, marker="o", markevery=[-1], ms=4, **_line_style(labels.index(label)))
    axes.set_title(paths.title, fontsize=9)
    return markers


def _line_style(number: int, tag: int = 0) -> dict[str, Any]:
    """Return a label's colour and dashes. When the colours run out, they repeat with new dashes."""
    dash, colour = divmod(number, len(_COLOURS))
    return {"color": _COLOURS[colour], "ls": _DASHES[(dash + tag) % len(_DASHES)]}


def _draw_mean(
    axes: Axes, runs: list[Run], x: str, y: str, since: int, log: bool, style: dict[str, Any]
) -> None:
    """Draw the mean of tag `y` against that of tag `x`, in the rounds that all runs have logged."""
    runs = [run for run in runs if run.curves[y]]
    logged = [set(run.curves[tag]) for run in runs for tag in (x, y)] or [set()]
    rounds = sorted(round for round in set.intersection(*logged) if round >= since)
    if not rounds:
        return
    xs = np.mean([[run.curves[x][round] for round in rounds] for run in runs], 0)
    scores = np.array([[run.curves[y][round] for round in rounds] for run in runs])
    mean = scores.mean(0)
    axes.plot(xs, mean, marker="o" if len(xs) == 1 else "", linewidth=1.2, **style)
    if len(runs) > 1:
        std = scores.std(0, ddof=1)
        low = np.where(mean > std, mean - std, scores.min(0)) if log else mean - std
        axes.fill_between(xs, low, mean + std, color=style["color"], alpha=0.18, linewidth=0)


def _format_axes(axes: Axes, panel: Panel, log: bool, x: str) -> None:
    axes.set_title(panel.title, fontsize=9, parse_math=False)
    axes.set_xlabel(format_label(x), parse_math=False)
    # With several tags the legend names their splits, so the axis names only the metrics.
    metrics = dict.fromkeys(map(metric_of, panel.tags)) if len(panel.tags) > 1 else panel.tags
    axes.set_ylabel(textwrap.fill(", ".join(map(format_label, metrics)), 45), parse_math=False)
    axes.set_yscale("log" if log else "linear")
    ends = [np.max(line.get_xdata()) for line in axes.lines]
    if x == "round":
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        if not log and not panel.title:
            _fit_later_rounds(axes)
    elif ends and max(ends) > 10 * min(ends) > 0:  # A linear axis would hide the shortest curve.
        axes.set_xscale("log", nonpositive="mask")
        if max(ends) < 1000:
            axes.xaxis.set_major_locator(ticker.LogLocator(subs=[1, 2, 5]))
            axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    axes.grid(alpha=0.25, linewidth=0.5)


def _fit_later_rounds(axes: Axes) -> None:
    """Fit the y axis to the last 95% of the rounds if the earlier scores would flatten them."""
    bands = [path.vertices for band in axes.collections for path in band.get_paths()]
    curves = [line.get_xydata() for line in axes.lines if line.get_transform() is axes.transData]
    rounds, scores = np.vstack([np.empty((0, 2)), *bands, *curves]).T
    later = scores[rounds >= rounds.max(initial=0) / 20]
    if len(later) and 0 < np.ptp(later) < 0.6 * np.ptp(scores):
        axes.set_ylim(later.min() - 0.15 * np.ptp(later), later.max() + 0.15 * np.ptp(later))
