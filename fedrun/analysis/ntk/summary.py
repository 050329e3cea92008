"""What a run says and draws at its end, with either kernel."""

import math

from matplotlib.figure import Figure
from torch import Tensor

from fedrun.analysis.figures import new_figure
from fedrun.support.tags import History


def plot_spectra(eigenvalues_by_name: dict[str, Tensor]) -> dict[str, Figure]:
    figure, axes = new_figure("The kernel's spectrum", "rank", "eigenvalue")
    for style, (name, ascending) in zip(".-", eigenvalues_by_name.items(), strict=False):
        positive = ascending[ascending > 0].flip(0)
        axes.semilogy(range(1, len(positive) + 1), positive, style, label=name)
    axes.legend()
    return {"ntk/spectrum": figure}


def describe_forecast(history: History) -> str:
    rows = [row for row in history if row.get("ntk/error")]
    misses = [abs(row.get("ntk/forecast", math.inf) / row["ntk/error"] - 1) for row in rows]
    return f"ntk/forecast differed from ntk/error by at most {max(misses, default=0):.1%}."
