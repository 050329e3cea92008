"""Mean curves with a band of one standard deviation over seeds."""

import math
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator

from fedrun.report.by_client import ClientTable
from fedrun.report.groups import Group
from fedrun.runs.storage import writing
from fedrun.support import drawing
from fedrun.support.tags import in_words, metric_of

# Okabe and Ito's palette, which colour-blind readers can tell apart, less its faint yellow.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_MOST_NAMED = 30
_DASHES: list[Any] = ["-", "--", ":", "-."]
_STYLE: Any = {
    "font.size": 9,
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass(frozen=True)
class Panel:
    groups: list[Group]
    tags: list[str]
    title: str = ""


def plot(panels: list[Panel], path: Path, log: bool, since: int, x: str) -> None:
    """A label has one colour in all panels."""
    labels = list(dict.fromkeys(group.label for panel in panels for group in panel.groups))
    rows = math.ceil(len(panels) / 3)
    across = math.ceil(len(panels) / rows)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(1.6 + 3.6 * across, 3.2 * rows), layout="constrained")
        handles: dict[object, Line2D] = {}
        for number, panel in enumerate(panels, 1):
            alike = (a for a, p in zip(figure.axes, panels, strict=False) if p.tags == panel.tags)
            axes = figure.add_subplot(rows, across, number, sharey=next(alike, None))
            axes.set_title(panel.title, fontsize=9, parse_math=False)
            drawn = _panel(axes, panel, labels, log, since, x)
            handles |= {handle.get_label(): handle for handle in drawn}
            if not log and x == "round" and not panel.title:
                _fit_later_rounds(axes)
        legend = list(handles.values())
        longest = max(
            len(line) for handle in legend for line in str(handle.get_label()).split("\n")
        )
        columns = max(1, min(4, len(legend), int(figure.get_figwidth() * 14 / (longest + 8))))
        figure.set_figheight(3.2 * rows + 0.2 * np.ceil(len(legend) / columns))
        box = figure.legend(
            handles=legend, loc="outside lower center", ncols=columns, frameon=False
        )
        for text in box.get_texts():
            text.set_parse_math(False)
        _save(figure, path)


def plot_clients(table: ClientTable, path: Path) -> None:
    """A few clients by name, and many as each method's scores in order."""
    is_few, count = len(table.clients) <= _MOST_NAMED, len(table.methods)
    with matplotlib.rc_context(_STYLE):
        height = 1.4 + len(table.clients) * (0.15 + 0.1 * count) if is_few else 3.6
        figure = Figure(figsize=(5.6, height), layout="constrained")
        axes = figure.add_subplot()
        for method, label in enumerate(table.methods):
            means, stds, _ = np.array(
                [table.summary(method, own) for own in table.clients], float
            ).T
            style: dict[str, Any] = {"color": _COLOURS[method % len(_COLOURS)], "label": label}
            if is_few:
                places = np.arange(len(means)) + 0.7 * ((method + 0.5) / count - 0.5)
                axes.errorbar(
                    means, places, xerr=stds, fmt="os^vD"[method % 5], ms=4, lw=1, **style
                )
            else:
                known = np.sort(means[~np.isnan(means)])
                axes.plot(np.linspace(0, 100, len(known)), known, lw=1.2, **style)
        if is_few:
            axes.set_yticks(range(len(table.clients)), table.clients, parse_math=False)
            axes.set(xlabel=in_words(table.metric), ylim=(len(table.clients) - 0.5, -0.5))
        else:
            axes.set(xlabel="clients, from the lowest score (%)", ylabel=in_words(table.metric))
        axes.grid(axis="x" if is_few else "both", alpha=0.25, linewidth=0.5)
        columns = max(1, min(4, 70 // (max(map(len, table.methods)) + 8)))
        for text in figure.legend(loc="outside lower center", ncols=columns, frameon=False).texts:
            text.set_parse_math(False)
        _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        drawing.save(figure, path, dpi=200)


def _panel(
    axes: Axes, panel: Panel, labels: list[str], log: bool, since: int, x: str
) -> list[Line2D]:
    legend, groups, tags = [], panel.groups, panel.tags
    for group in groups:
        # A group with nothing finished shows what it has so far, and says so.
        runs = group.counted or [run for run in group.runs if run.record]
        label = group.label
        if not group.counted:
            label += f" ({', '.join(sorted({run.status for run in group.runs}))})"
        elif len(runs) < len(group.runs):
            label += f" ({len(runs)} of {len(group.runs)} runs)"
        lap, number = divmod(labels.index(group.label), len(_COLOURS))
        colour = _COLOURS[number]
        for position, tag in enumerate(tags):
            curves, xs = ([run.curves[own] for run in runs if run.curves[tag]] for own in (tag, x))
            shared = set.intersection(*map(set, curves + xs)) if curves else set()
            rounds = sorted(round for round in shared if round >= since)
            if not rounds:
                continue
            scores = np.array([[curve[round] for round in rounds] for curve in curves])
            places = np.mean([[own[round] for round in rounds] for own in xs], 0)
            mean, marker = scores.mean(0), "o" * (len(rounds) == 1)
            dashes = _DASHES[(position + lap) % len(_DASHES)]
            axes.plot(places, mean, linestyle=dashes, marker=marker, color=colour, linewidth=1.2)
            if len(curves) > 1:
                std = scores.std(0, ddof=1)
                low = np.where(mean > std, mean - std, scores.min(0)) if log else mean - std
                axes.fill_between(places, low, mean + std, color=colour, alpha=0.18, linewidth=0)
        dashes = _DASHES[lap % len(_DASHES)]
        if not any(run.curves[x] for run in runs):
            label += f" (no {x})"
        legend.append(
            Line2D([], [], color=colour, linestyle=dashes, label=textwrap.fill(label, 70))
        )

    for position, tag in enumerate(tags if len(tags) > 1 else []):
        legend.append(Line2D([], [], color="grey", linestyle=_DASHES[position % 4], label=tag))
    settings = [group.runs[0].job.settings for group in groups]
    ends = {
        own.burn_in_rounds for own in settings if since < (own.burn_in_rounds or 0) < own.rounds
    }
    marks = [
        axes.axvline(end, color="grey", linestyle=":", lw=0.9, label="end of burn-in")
        for end in filter(None, ends if x == "round" else ())
    ]
    axes.set_xlabel(in_words(x), parse_math=False)
    # With several tags, the legend tells their splits apart.
    metrics = dict.fromkeys(map(metric_of, tags)) if len(tags) > 1 else tags
    axes.set_ylabel(textwrap.fill(", ".join(map(in_words, metrics)), 45), parse_math=False)
    axes.set_yscale("log" if log else "linear")
    lasts = [np.max(line.get_xdata()) for line in axes.lines]
    if x == "round":
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    elif lasts and max(lasts) > 10 * min(lasts) > 0:  # or the shortest curve would be a dot
        axes.set_xscale("log", nonpositive="mask")
        if max(lasts) < 1000:
            axes.xaxis.set_major_locator(LogLocator(subs=[1, 2, 5]))
            axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    axes.grid(alpha=0.25, linewidth=0.5)
    return legend + marks[:1]


def _fit_later_rounds(axes: Axes) -> None:
    """An untrained model's score would flatten the rest, so the first twentieth may run off."""
    bands = [path.vertices for band in axes.collections for path in band.get_paths()]
    curves = [line.get_xydata() for line in axes.lines if line.get_transform() is axes.transData]
    rounds, scores = np.vstack([np.empty((0, 2)), *bands, *curves]).T
    later = scores[rounds >= rounds.max(initial=0) / 20]
    if len(later) and 0 < np.ptp(later) < 0.6 * np.ptp(scores):
        axes.set_ylim(later.min() - 0.15 * np.ptp(later), later.max() + 0.15 * np.ptp(later))
