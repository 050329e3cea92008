"""The style, legends and files of a report's figures."""

import math
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedrun.runs.storage import writing
from fedrun.support import console, drawing

# Colour-blind readers can tell these apart. They are Okabe and Ito's palette, without its yellow.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_MARKERS = "os^vDP<X>"
DASHES: list[Any] = ["-", "--", ":", "-."]
STYLE: Any = {
    "font.size": 9,
    "pdf.fonttype": 42,
    "svg.hashsalt": "fedrun",  # The same runs then give the same file.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.25,
    "grid.linewidth": 0.5,
}


def line_style(number: int, metric: int = 0) -> dict[str, Any]:
    """Return the colour, dashes and marker for the legend's entry with this number.

    The markers are hollow, so that one does not hide another at the same point.
    """
    dash, colour = divmod(number, len(_COLOURS))
    return {
        "color": _COLOURS[colour],
        "linestyle": DASHES[(dash + metric) % len(DASHES)],
        "linewidth": 1.2,
        "marker": _MARKERS[number % len(_MARKERS)],
        "markersize": 4.5,
        "markerfacecolor": "none",
    }


def show_covered_lines(axes: Axes) -> None:
    """Where a later line lies on an earlier one, draw the earlier one again on top, in dashes."""
    lines = [line for line in axes.lines if line.get_transform() is axes.transData]
    lines = [line for line in lines if line.get_linestyle() != "None"]
    axes.autoscale_view()
    heights = [axes.transData.transform(line.get_xydata())[:, 1] for line in lines]
    for first, line in enumerate(lines):
        x, y = np.asarray(line.get_xydata()).T
        covers = [
            np.abs(heights[later] - heights[first]) < axes.bbox.height / 200
            for later in range(first + 1, len(lines))
            if np.array_equal(lines[later].get_xdata(), x)
        ]
        above = np.sum(covers, axis=0) if covers else np.zeros(len(x), int)
        # Lines that merely cross are left alone.
        if np.count_nonzero(above[1:] * above[:-1]) > len(x) / 10:
            # A line that lies deeper gets shorter dashes, so that each of a pile keeps a part.
            depth = int(np.median(above[above > 0]))
            dashes = (4 / depth, 8 - 4 / depth)
            style: dict[str, Any] = {"color": line.get_color(), "linewidth": line.get_linewidth()}
            axes.plot(
                x, np.where(above, y, np.nan), dashes=dashes, zorder=2.2 + depth / 1000, **style
            )


def add_legend(figure: Figure, handles: dict[str, Artist]) -> None:
    """Put the legend below the panels, and make the figure taller by its height."""
    if not handles:
        return
    characters = int(figure.get_figwidth() * 14)  # that fit into the figure's width
    texts = [textwrap.fill(label, min(70, characters - 10)) for label in handles]
    longest = max(len(line) for text in texts for line in text.split("\n"))
    rows = math.ceil(len(texts) / max(1, min(5, characters // (longest + 8))))
    lines = rows * max(text.count("\n") + 1 for text in texts)
    figure.set_figheight(figure.get_figheight() + 0.2 * lines)
    columns = math.ceil(len(texts) / rows)
    legend = figure.legend(
        list(handles.values()), texts, loc="outside lower center", frameon=False, ncols=columns
    )
    for text in legend.texts:
        text.set_parse_math(False)


@rc_context(STYLE)
def write(figure: Figure, path: Path) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        drawing.save(figure, path, dpi=200)
    console.warn(f"the plot is in {path}", "note")
