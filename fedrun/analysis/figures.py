"""Draw the clients' label distributions, and the final model's errors on the test split."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from fedrun.data.examples import evenly_spaced
from fedrun.data.federated import FederatedData
from fedrun.data.prepare.labels import strata
from fedrun.support.console import printable
from fedrun.tasks.scores import f1

_MAX_CLIENTS = 200
_MAX_LABELS = 100
_MAX_NAMED = 30  # An axis with more items shows numbers in place of names.


def new_figure(title: str, x: str, y: str, fit_margins: bool = True) -> tuple[Figure, Axes]:
    """Return an empty figure. Fitting its margins to the tick labels doubles the time to draw."""
    figure = Figure(figsize=(6.4, 4.8), dpi=110, layout="constrained" if fit_margins else None)
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.set_title(title, y=1)  # With fixed places, Matplotlib need not measure the tick labels.
    if not fit_margins:
        axes.xaxis.set_label_coords(0.5, -0.075)
        axes.yaxis.set_label_coords(-0.1, 0.5)
    return figure, axes


def label_counts(data: FederatedData) -> np.ndarray:
    """Return [clients, labels] counts for up to 200 clients. A regression's labels are deciles."""
    clients = evenly_spaced(len(data.sizes), min(len(data.sizes), _MAX_CLIENTS))
    ys = [data.targets_of(client) for client in clients]
    if data.task == "multilabel":
        return np.stack([np.asarray(y.sum(axis=0)).ravel() for y in ys])
    if data.task == "next_token" and not data.has_live_targets:
        counts = np.stack([np.bincount(y[y >= 0], minlength=data.outputs) for y in ys])
        return counts[:, np.argsort(-counts.sum(0), kind="stable")[: counts.any(0).sum()]]
    classes = strata(np.concatenate(ys), data.task)
    by_client = np.split(classes, np.cumsum([len(y) for y in ys])[:-1])
    width = len(data.labels) if data.labels else classes.max() + 1
    return np.stack([np.bincount(labels, minlength=width) for labels in by_client])


def plot_partition(data: FederatedData, counts: np.ndarray | None = None) -> Figure:
    """Draw each client's shares of the labels or, if there are no labels, its number of rows."""
    counts = label_counts(data) if counts is None else counts
    if counts.shape[1] == 1 and not data.has_labels:
        names = data.client_names
        title = f"Sizes by client: {data.partition.name}"
        figure, axes = new_figure(title, "client", "training rows")
        axes.bar(range(len(counts)), counts[:, 0])
        _name_ticks(axes.xaxis, names)
        return figure
    shares = (counts / np.maximum(counts.sum(1, keepdims=True), 1))[:, :_MAX_LABELS]
    nouns = {"multiclass": "class", "multilabel": "tag", "next_token": "token, by frequency"}
    nouns |= {"segmentation": "a mask's highest class", "survival": "censored (0) or event (1)"}
    noun = nouns.get(data.task, "target, low to high")
    if counts.shape[1] > _MAX_LABELS:
        noun += f" (the first {_MAX_LABELS})"
    sample = f" ({len(counts)} of {len(data.sizes):,})" if len(counts) < len(data.sizes) else ""
    fit_margins = _has_long_names(data.client_names) or _has_long_names(data.labels)
    title = f"Labels by client: {data.partition.name}"
    figure, axes = new_figure(title, f"client{sample}", noun, fit_margins)
    # The cap keeps a few clients with a single label from making all the others look pale.
    cap = float(np.quantile(shares[shares > 0], 0.99)) if shares.any() else 1
    image = axes.imshow(shares.T, aspect="auto", interpolation="nearest", vmin=0, vmax=cap)
    figure.colorbar(image, label="share of the client's labels")
    _name_ticks(axes.xaxis, data.client_names)
    _name_ticks(axes.yaxis, data.labels)
    return figure


def plot_test_results(
    data: FederatedData, counts: dict[str, Tensor], posterior_counts: dict[str, Tensor]
) -> dict[str, Figure]:
    pictures = {}
    if "confusion" in counts:
        pictures["test/confusion"] = _confusion_matrix(data.labels, counts["confusion"].numpy())
    elif "hits" in counts:
        pictures["test/f1_by_tag"] = _f1_by_tag(data.labels or [], counts)
    if "reliability" in counts:
        bins = {"model": counts["reliability"].numpy()}
        if posterior_counts:
            bins["posterior predictive"] = posterior_counts["reliability"].numpy()
        pictures["test/reliability"] = plot_reliability(bins, "Reliability on the test split")
    return pictures


def plot_reliability(bins_by_name: dict[str, np.ndarray], title: str) -> Figure:
    """Draw each bin's accuracy against its mean confidence, and the bins' sizes below them."""
    figure, axes = new_figure(title, "confidence", "accuracy (lines), share of rows (bars)", False)
    axes.plot([0, 1], [0, 1], ":", color="grey", label="perfect calibration")
    for number, (name, bins) in enumerate(bins_by_name.items()):
        rows, confidence, hits = bins[bins[:, 0] > 0].T
        axes.plot(confidence / rows, hits / rows, "o-", color=f"C{number}", label=name)
        edges = np.linspace(0, 1, len(bins) + 1)
        axes.stairs(bins[:, 0] / rows.sum(), edges, fill=True, color=f"C{number}", alpha=0.2)
    axes.set(xlim=(0, 1.02), ylim=(0, 1.02))
    axes.legend(loc="upper left", fontsize=8)
    return figure


def _confusion_matrix(labels: list[Any] | None, counts: np.ndarray) -> Figure:
    title = "Confusion on the test split"
    figure, axes = new_figure(title, "predicted class", "true class", _has_long_names(labels))
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    image = axes.imshow(shares, "Blues", vmin=0)
    _name_ticks(axes.xaxis, labels)
    _name_ticks(axes.yaxis, labels)
    if len(counts) > 15:  # The cells are too small to hold numbers.
        figure.colorbar(image, label="share of the true class")
    else:
        for y, x in np.argwhere(counts):
            colour = "white" if shares[y, x] > shares.max() / 2 else "black"
            axes.text(x, y, f"{counts[y, x]:,.0f}", ha="center", va="center", c=colour, size=8)
    return figure


def _f1_by_tag(labels: list[Any], counts: dict[str, Tensor]) -> Figure:
    order = counts["actual"].argsort(descending=True, stable=True)
    scores = f1(counts["hits"], counts["predicted"], counts["actual"])[order].numpy()
    figure = Figure(figsize=(9, 4.8), dpi=110, layout="constrained")
    frequent, every = figure.subplots(1, 2)
    frequent.barh(range(len(scores[:_MAX_NAMED])), scores[:_MAX_NAMED])
    _name_ticks(frequent.yaxis, [labels[tag] for tag in order[:_MAX_NAMED].tolist()])
    frequent.set(title="The most frequent test tags", xlabel="F1", xlim=(0, 1))
    frequent.invert_yaxis()
    every.scatter(range(1, len(scores) + 1), scores, s=10)
    every.set(title="All tags", xlabel="rank by frequency", ylabel="F1", ylim=(-0.02, 1.02))
    return figure


def _has_long_names(labels: list[Any] | None) -> bool:
    if labels is None or len(labels) > _MAX_NAMED:
        return False
    return any(len(str(label)) > 2 for label in labels)


def _name_ticks(axis: Any, labels: list[Any] | None) -> None:
    if labels is None or len(labels) > _MAX_NAMED:
        axis.set_major_locator(MaxNLocator(integer=True))
        return
    names = [printable(str(label))[:28] for label in labels]
    rotation = 90 if axis.axis_name == "x" and _has_long_names(labels) else 0
    axis.set_ticks(range(len(names)), names, fontsize=8, rotation=rotation, parse_math=False)
