"""Plot mean scores, with one standard deviation over seeds, against a tag or a setting."""

import math
import textwrap
from typing import Any

import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedrun.report import labels, titles
from fedrun.report.contents import Contents, Panel
from fedrun.report.drawing import DASHES, STYLE, add_legend, line_style, show_covered_lines
from fedrun.report.groups import Group, Run
from fedrun.report.metrics import Metric
from fedrun.support.tags import format_label, metric_of

_MARKERS_PER_CURVE = 5


@rc_context(STYLE)
def draw_panels(contents: Contents, panels: list[Panel], has_paths: bool) -> Figure:
    """Return a figure of the panels, and perhaps of the paths of the first one's groups."""
    count = len(panels) + has_paths
    columns = math.ceil(count / math.ceil(count / 3))
    per_metric = len({panel.title for panel in panels})
    if 1 < per_metric <= 4 and per_metric < len(panels):
        columns = per_metric  # Each metric then has a row.
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(1.2 + 3.6 * columns, 3.2 * rows), layout="constrained")
    painter = _Painter(contents)
    axes_by_metrics: dict[tuple, Axes] = {}  # Panels with the same metrics share a y axis.
    for number, panel in enumerate(panels, 1):
        shared = axes_by_metrics.get(tuple(panel.metrics))
        axes = figure.add_subplot(rows, columns, number, sharey=shared)
        axes_by_metrics.setdefault(tuple(panel.metrics), axes)
        painter.draw(axes, panel)
    if has_paths:
        painter.draw_paths(figure.add_subplot(rows, columns, count), contents.panels()[0].groups)
    add_legend(figure, painter.legend())
    return figure


def method_names(contents: Contents) -> list[str]:
    """Return the groups' labels. A label's position gives its colour, in every figure."""
    groups = (group for panel in contents.panels() for group in panel.groups)
    return list(dict.fromkeys(map(titles.legend, groups)))


class _Painter:
    """Draws panels, and collects the entries of their one legend."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self._options = contents, contents.options
        self._names = method_names(contents)
        self._remarks: dict[str, dict[str, None]] = {}  # by the name of each drawn label
        self._symbols: dict[str, Artist] = {}  # the legend's entries that are no groups

    def legend(self) -> dict[str, Artist]:
        entries: dict[str, Artist] = {}
        for number, name in enumerate(self._names):
            remarks = ", ".join(self._remarks.get(name, ()))
            text = f"{name} ({remarks})".lstrip() if remarks else name
            if text and name in self._remarks:
                entries[text] = Line2D([], [], **line_style(number))
        return entries | self._symbols

    def draw(self, axes: Axes, panel: Panel) -> None:
        if key := self._contents.x_setting:
            self._draw_by_setting(axes, panel, key)
        else:
            self._draw_curves(axes, panel, self._contents.x_tag or "round")
        # With several metrics the legend names their splits, so the axis does not.
        names = {metric.name: format_label(metric.name) for metric in panel.metrics}
        if len(names) > 1:
            for position, text in enumerate(names.values()):
                style = self._style(panel.groups[0], position)
                if len(self._names) > 1:
                    style = {"color": "grey", "linestyle": DASHES[position % len(DASHES)]}
                self._symbols[text] = Line2D([], [], **style)
            names = {tag: format_label(metric_of(tag)) for tag in names}
        texts = dict.fromkeys(self._contents.numbers.with_unit(x, tag) for tag, x in names.items())
        axes.set_ylabel(textwrap.fill(", ".join(texts), 45), parse_math=False)
        axes.set_title(textwrap.fill(panel.title, 50), fontsize=9, parse_math=False)
        if self._options.log and axes.dataLim.y1 > 0:
            axes.set_yscale("log")
        axes.grid()
        show_covered_lines(axes)

    def draw_paths(self, axes: Axes, groups: list[Group]) -> None:
        """Draw each group's path on a least-squares problem, with a marker at its end."""
        from fedrun.report.paths import find_paths  # This imports torch.

        paths = find_paths(groups)
        optima = paths.problem.draw(axes, np.vstack(list(paths.by_label.values())))
        self._symbols |= {str(marker.get_label()): marker for marker in optima}
        for group in groups:
            if group.label in paths.by_label:
                style = self._style(group)
                del style["markerfacecolor"]
                axes.plot(*paths.by_label[group.label].T, markevery=[-1], **style)
                self._add_entry(group, [])
        axes.set_title(paths.title, fontsize=9)

    def _style(self, group: Group, metric: int = 0) -> dict[str, Any]:
        if len(self._names) == 1:  # The colours are then free to tell the metrics apart.
            return line_style(metric, metric)
        return line_style(self._names.index(titles.legend(group)), metric)

    def _add_entry(self, group: Group, remarks: list[str]) -> None:
        self._remarks.setdefault(titles.legend(group), {}).update(dict.fromkeys(remarks))

    def _draw_curves(self, axes: Axes, panel: Panel, x: str) -> None:
        for group in panel.groups:
            # A group without a finished run shows what it has so far, and its label says so.
            runs = group.counted_runs or [run for run in group.runs if run.record]
            for position, metric in enumerate(panel.metrics):
                self._draw_mean(axes, group, runs, x, metric, position)
            missing = [] if group.has_logged(x) else [f"no {x}"]
            self._add_entry(group, [*_remarks([group], panel.metrics), *missing])
        axes.set_xlabel(format_label(x), parse_math=False)
        if x != "round":
            _choose_x_scale(axes, [np.max(line.get_xdata()) for line in axes.lines])
            return
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        if not self._options.log and not panel.title:
            _fit_later_rounds(axes)
        for settings in (group.example.job.settings for group in panel.groups):
            if self._options.since < (end := settings.burn_in_rounds or 0) < settings.rounds:
                self._symbols["end of burn-in"] = axes.axvline(end, color="grey", ls=":", lw=0.9)

    def _draw_mean(
        self, axes: Axes, group: Group, runs: list[Run], x: str, metric: Metric, position: int
    ) -> None:
        """Draw the metric's mean against that of tag `x`, in the rounds that all runs logged."""
        y = metric.tag_of(group)
        runs = [run for run in runs if run.curves[y]]
        logged = [set(run.curves[tag]) for run in runs for tag in (x, y)] or [set()]
        rounds = sorted(
            round for round in set.intersection(*logged) if round >= self._options.since
        )
        if not rounds:
            return
        xs = np.mean([[run.curves[x][round] for round in rounds] for run in runs], 0)
        scores = np.array([[run.curves[y][round] for round in rounds] for run in runs], float)
        scores *= self._contents.numbers.factor(y)
        mean, style = scores.mean(0), self._style(group, position)
        # Each label's markers stand in other rounds, so that they do not pile up.
        offset = (self._names.index(titles.legend(group)) + 0.5) / len(self._names)
        marked = (np.arange(_MARKERS_PER_CURVE) + offset) / _MARKERS_PER_CURVE * len(xs)
        axes.plot(xs, mean, markevery=sorted(set(marked.astype(int).tolist())), **style)
        if len(runs) > 1:
            std = scores.std(0, ddof=1)
            low = (
                np.where(mean > std, mean - std, scores.min(0)) if self._options.log else mean - std
            )
            axes.fill_between(xs, low, mean + std, color=style["color"], alpha=0.18, linewidth=0)

    def _draw_by_setting(self, axes: Axes, panel: Panel, key: str) -> None:
        """Draw each label's last scores. A method that lacks the setting is a horizontal line."""
        values: dict[Group, Any] = {
            g: g.settings.get(key, g.settings.get(f"{key}.name")) for g in panel.groups
        }
        having = {g: value for g, value in values.items() if key in labels.setting_keys([g])}
        are_numbers = all(type(value) in (int, float) for value in having.values())
        texts = {g: titles.value_of(g, key, is_printed=True) for g in having}
        ticks = list(dict.fromkeys(texts.values()))
        xs = having if are_numbers else {g: ticks.index(text) for g, text in texts.items()}
        by_name: dict[str, list[Group]] = {}
        for group in sorted(panel.groups, key=lambda group: xs.get(group, 0)):
            by_name.setdefault(titles.legend(group), []).append(group)

        for groups in by_name.values():
            for position, metric in enumerate(panel.metrics):
                style = self._style(groups[0], position)
                points = []
                for group in groups:
                    score = self._contents.summarise(group, metric.tag_of(group))
                    factor = self._contents.numbers.factor(score.metric)
                    mean, std = factor * np.array([score.mean, score.std], float)
                    if score.mean is None:
                        continue
                    if group in xs:
                        points.append((xs[group], mean, std))
                    else:
                        axes.axhline(mean, markevery=[], **style)
                if points:
                    axes.errorbar(*np.array(points).T, capsize=2, elinewidth=0.8, **style)
            self._add_entry(groups[0], _remarks(groups, panel.metrics))

        axes.set_xlabel(format_label(key), parse_math=False)
        places = sorted(set(xs.values()))
        if are_numbers:
            _choose_x_scale(axes, places)
            ticks = [f"{place:g}" for place in places]
        if not are_numbers or len(places) <= 8:
            is_crowded = sum(map(len, ticks)) > 40
            slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if is_crowded else {}
            axes.set_xticks(places, ticks, parse_math=False, **slant)


def _remarks(groups: list[Group], metrics: list[Metric]) -> list[str]:
    """Return what a legend must say about these groups besides their label."""
    remarks = []
    if any(metric.tag_of(group) != metric.name for group in groups for metric in metrics):
        remarks.append("personal")
    runs = [run for group in groups for run in group.runs]
    if not (counted := sum(len(group.counted_runs) for group in groups)):
        remarks += sorted({run.status for run in runs})
    elif counted < len(runs):
        remarks.append(f"{counted} of {len(runs)} runs")
    return remarks


def _choose_x_scale(axes: Axes, values: list[float]) -> None:
    """Make the x axis logarithmic if a linear one would hide the smallest of the values."""
    if values and max(values) > 10 * min(values) > 0:
        axes.set_xscale("log", nonpositive="mask")
        if max(values) < 1000:
            axes.xaxis.set_major_locator(ticker.LogLocator(subs=[1, 2, 5]))
            axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")


def _fit_later_rounds(axes: Axes) -> None:
    """Fit the y axis to the last 95% of the rounds if the earlier scores would flatten them."""
    bands = [path.vertices for band in axes.collections for path in band.get_paths()]
    curves = [line.get_xydata() for line in axes.lines if line.get_transform() is axes.transData]
    rounds, scores = np.vstack([np.empty((0, 2)), *bands, *curves]).T
    later = scores[rounds >= rounds.max(initial=0) / 20]
    if len(later) and 0 < np.ptp(later) < 0.6 * np.ptp(scores):
        axes.set_ylim(later.min() - 0.15 * np.ptp(later), later.max() + 0.15 * np.ptp(later))
