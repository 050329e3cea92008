"""Pictures of the partition and of the final model's mistakes."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from fedrun.data.examples import FederatedData, evenly_spaced
from fedrun.data.prepare.labels import strata
from fedrun.support.console import printable
from fedrun.tasks.scores import f1

_MOST_CLIENTS, _MOST_LABELS, _MOST_NAMED = 200, 100, 30


def blank(title: str, x: str, y: str, is_fitted: bool = True) -> tuple[Figure, Axes]:
    """Fitting the margins to the ticks' names doubles the time to draw."""
    figure = Figure(figsize=(6.4, 4.8), dpi=110, layout="constrained" if is_fitted else None)
    axes = figure.add_subplot(xlabel=x, ylabel=y, title=title)
    return figure, axes


def label_counts(data: FederatedData) -> np.ndarray:
    """[clients, labels], for up to 200 evenly spaced clients. Regression has deciles for labels."""
    count = len(data.sizes)
    clients = evenly_spaced(count, min(count, _MOST_CLIENTS))
    ys = [data.targets_of(client) for client in clients]
    if data.task == "multilabel":
        return np.stack([np.asarray(y.sum(axis=0)).ravel() for y in ys])
    if data.task == "next_token":
        counts = np.stack([np.bincount(y[y >= 0], minlength=data.outputs) for y in ys])
        return counts[:, np.argsort(-counts.sum(0), kind="stable")[: counts.any(0).sum()]]
    classes = strata(np.concatenate(ys), data.task)
    own = np.split(classes, np.cumsum([len(y) for y in ys])[:-1])
    width = data.outputs if data.labels else classes.max() + 1
    return np.stack([np.bincount(one, minlength=width) for one in own])


def partition(data: FederatedData, counts: np.ndarray | None = None) -> Figure:
    counts = label_counts(data) if counts is None else counts
    shares = (counts / np.maximum(counts.sum(1, keepdims=True), 1))[:, :_MOST_LABELS]
    nouns = {"multiclass": "class", "multilabel": "tag", "next_token": "token, by frequency"}
    noun = nouns.get(data.task, "target, low to high")
    noun += f" (the first {_MOST_LABELS})" * (counts.shape[1] > _MOST_LABELS)
    some = f" ({len(counts)} of {len(data.sizes):,})" * (len(counts) < len(data.sizes))
    is_fitted = _has_long(data.client_names) or _has_long(data.labels)
    title = f"Labels by client: {data.partition.name}"
    figure, axes = blank(title, f"client{some}", noun, is_fitted)
    # The cap keeps a few one-label clients from washing the rest out.
    cap = float(np.quantile(shares[shares > 0], 0.99)) if shares.any() else 1
    image = axes.imshow(shares.T, aspect="auto", interpolation="nearest", vmin=0, vmax=cap)
    figure.colorbar(image, label="share of the client's labels")
    _name_ticks(axes.xaxis, data.client_names, rotation=90)
    _name_ticks(axes.yaxis, data.labels)
    return figure


def of_test(data: FederatedData, counts: dict[str, Tensor]) -> dict[str, Figure]:
    if "confusion" in counts:
        confusion = counts["confusion"].numpy()
        title = "Confusion on the test split"
        figure, axes = blank(title, "predicted class", "true class", _has_long(data.labels))
        shares = confusion / np.maximum(confusion.sum(1, keepdims=True), 1)
        image, has_counts = axes.imshow(shares, "Blues", vmin=0), len(confusion) <= 15
        if not has_counts:
            figure.colorbar(image, label="share of the true class")
        _name_ticks(axes.xaxis, data.labels, rotation=90)
        _name_ticks(axes.yaxis, data.labels)
        for true, predicted in np.argwhere(confusion) if has_counts else []:
            count = confusion[true, predicted]
            colour = "white" if shares[true, predicted] > shares.max() / 2 else "black"
            axes.text(predicted, true, f"{count:,.0f}", ha="center", va="center", c=colour, size=8)
        return {"test/confusion": figure}
    if "hits" in counts:
        return {"test/f1_by_tag": _f1_by_tag(data.labels or [], counts)}
    return {}


def _f1_by_tag(labels: list[Any], counts: dict[str, Tensor]) -> Figure:
    order = counts["actual"].argsort(descending=True, stable=True)
    scores = f1(counts["hits"], counts["predicted"], counts["actual"])[order].numpy()
    figure = Figure(figsize=(9, 4.8), dpi=110, layout="constrained")
    named, every = figure.subplots(1, 2)
    named.barh(range(len(scores[:_MOST_NAMED])), scores[:_MOST_NAMED])
    _name_ticks(named.yaxis, [labels[tag] for tag in order[:_MOST_NAMED].tolist()])
    named.set(title="The most frequent test tags", xlabel="F1", xlim=(0, 1))
    named.invert_yaxis()
    every.scatter(range(1, len(scores) + 1), scores, s=10)
    every.set(title="All tags", xlabel="rank by frequency", ylabel="F1", ylim=(-0.02, 1.02))
    return figure


def _has_long(labels: list[Any] | None) -> bool:
    if labels is None or len(labels) > _MOST_NAMED:
        return False
    return any(len(str(label)) > 2 for label in labels)


def _name_ticks(axis: Any, labels: list[Any] | None, rotation: int = 0) -> None:
    if labels is None or len(labels) > _MOST_NAMED:
        axis.set_major_locator(MaxNLocator(integer=True))
        return
    names = [printable(str(label))[:28] for label in labels]
    rotation *= _has_long(labels)
    axis.set_ticks(range(len(names)), names, fontsize=8, rotation=rotation, parse_math=False)
