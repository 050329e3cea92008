"""Plot the scores of `fedrun report --by client`."""

from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from fedrun.report.by_client import ClientTable
from fedrun.report.drawing import STYLE, add_legend, line_style, show_covered_lines
from fedrun.support.tags import format_label

_MAX_NAMED_CLIENTS = 30


@rc_context(STYLE)
def draw_clients(
    table: ClientTable, names: list[str], all_names: list[str], max_named: int = _MAX_NAMED_CLIENTS
) -> Figure:
    """Draw each client's score or, if there are many clients, each method's sorted scores.

    `names` labels the table's columns, and a name's position in `all_names` gives its colour.
    """
    is_named = len(table.rows) <= max_named
    height = 1.2 + len(table.rows) * (0.15 + 0.1 * len(names)) if is_named else 3.2
    figure = Figure(figsize=(4.8, height), layout="constrained")
    axes = figure.add_subplot()
    legend: dict[str, Any] = {}
    for index, name in enumerate(names):
        scores = np.array([row[index][:2] for row in table.rows.values()], float)
        means, stds = scores.T * table.numbers.factor(table.metric)
        style = line_style(all_names.index(name))
        if is_named:
            y = np.arange(len(means)) + 0.7 * ((index + 0.5) / len(names) - 0.5)
            style["linestyle"] = ""
            legend[name] = axes.errorbar(means, y, xerr=stds, **style)
        else:
            ranked = np.sort(table.pooled[index]) * table.numbers.factor(table.metric)
            style["markevery"] = 0.2 * index / len(names), 0.2
            [legend[name]] = axes.plot(np.linspace(0, 100, len(ranked)), ranked, **style)
    metric = table.numbers.with_unit(format_label(table.metric), table.metric)
    if is_named:
        axes.set_yticks(range(len(table.rows)), list(table.rows), parse_math=False)
        axes.set_ylim(len(table.rows) - 0.5, -0.5)
        axes.set_xlabel(metric, parse_math=False)
    else:
        axes.set_xlabel("clients, from the lowest score (%)")
        axes.set_ylabel(metric, parse_math=False)
    axes.grid(axis="x" if is_named else "both")
    show_covered_lines(axes)
    add_legend(figure, legend if any(names) else {})
    return figure
