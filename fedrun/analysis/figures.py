"""Pictures of the partition and of the final model's mistakes."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from fedrun.data.examples import FederatedData
from fedrun.data.labels import strata
from fedrun.tasks import f1

_MOST_CLIENTS, _MOST_LABELS, _MOST_NAMED = 200, 100, 30


def blank(title: str, x: str, y: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6.4, 4.8), dpi=110, layout="constrained")
    axes = figure.add_subplot(xlabel=x, ylabel=y, title=title)
    return figure, axes


def label_counts(data: FederatedData) -> np.ndarray:
    """[clients, labels], for up to 200 evenly spaced clients. Regression has deciles for labels."""
    count = len(data.sizes)
    clients = np.linspace(0, count - 1, min(count, _MOST_CLIENTS)).astype(int)
    ys = [data.targets_of(client) for client in clients]
    if data.task == "multilabel":
        return np.stack([np.asarray(y.sum(axis=0)).ravel() for y in ys])
    classes = strata(np.concatenate(ys), data.task)
    own = np.split(classes, np.cumsum([len(y) for y in ys])[:-1])
    width = data.outputs if data.labels else classes.max() + 1
    return np.stack([np.bincount(one, minlength=width) for one in own])


def partition(data: FederatedData, counts: np.ndarray | None = None) -> Figure:
    counts = label_counts(data) if counts is None else counts
    shares = (counts / np.maximum(counts.sum(1, keepdims=True), 1))[:, :_MOST_LABELS]
    noun = {"multiclass": "class", "multilabel": "tag", "regression": "target, low to high"}[
        data.task
    ]
    noun += f" (the first {_MOST_LABELS})" * (counts.shape[1] > _MOST_LABELS)
    some = f" ({len(counts)} of {len(data.sizes):,})" * (len(counts) < len(data.sizes))
    figure, axes = blank(f"Labels by client: {data.partition.name}", f"client{some}", noun)
    # The cap keeps a few one-label clients from washing the rest out.
    cap = float(np.quantile(shares[shares > 0], 0.99)) if shares.any() else 1
    image = axes.imshow(shares.T, aspect="auto", interpolation="nearest", vmin=0, vmax=cap)
    figure.colorbar(image, label="share of the client's labels")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _name_ticks(axes.yaxis, data.labels)
    return figure


def of_test(data: FederatedData, counts: dict[str, Tensor]) -> dict[str, Figure]:
    if "confusion" in counts:
        confusion = counts["confusion"].numpy()
        figure, axes = blank("Confusion on the test split", "predicted class", "true class")
        shares = confusion / np.maximum(confusion.sum(1, keepdims=True), 1)
        figure.colorbar(axes.imshow(shares, "Blues", vmin=0), label="share of the true class")
        _name_ticks(axes.xaxis, data.labels, rotation=90)
        _name_ticks(axes.yaxis, data.labels)
        return {"test/confusion": figure}
    if "hits" in counts:
        figure, axes = blank("F1 of each tag on the test split", "test examples with the tag", "F1")
        scores = f1(counts["hits"], counts["predicted"], counts["actual"])
        axes.scatter(counts["actual"].numpy(), scores.numpy(), s=12)
        for tag in counts["actual"].argsort(descending=True)[:5].tolist():
            point = counts["actual"][tag].item(), scores[tag].item()
            name = f"{(data.labels or [])[tag]} "
            axes.annotate(name, point, fontsize=7, ha="right", va="center", parse_math=False)
        axes.set_xscale("symlog", linthresh=1)
        axes.set_xlim(left=max(0.7 * counts["actual"].min().item(), 0))
        return {"test/f1_by_tag": figure}
    return {}


def _name_ticks(axis: Any, labels: list[Any] | None, rotation: int = 0) -> None:
    if labels is None or len(labels) > _MOST_NAMED:
        axis.set_major_locator(MaxNLocator(integer=True))
        return
    names = [str(label)[:20] for label in labels]
    rotation *= max(map(len, names)) > 2
    axis.set_ticks(range(len(names)), names, fontsize=8, rotation=rotation, parse_math=False)
