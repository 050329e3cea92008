"""Classification metrics and columns of predictions that several tasks share."""

from typing import Any

import numpy as np
from torch import Tensor


def f1(hits: Tensor, predicted: Tensor, actual: Tensor) -> Tensor:
    """Return the F1 score, or 0 if it is undefined. `hits` is the number of true positives."""
    return 2 * hits / (predicted + actual).clamp(min=1)


def ranking_metrics(scores: Tensor, is_positive: Tensor) -> dict[str, float]:
    """Return AUROC and AUPRC (average precision), or nothing if only one class occurs."""
    if is_positive.all() or not is_positive.any():
        return {}
    _, ranks = np.unique(-scores.numpy(), return_inverse=True)  # Ties share a threshold.
    hits = np.bincount(ranks, is_positive.numpy())
    misses = np.bincount(ranks) - hits
    tp, fp = hits.cumsum(), misses.cumsum()  # the true and false positives at each threshold
    auroc = misses @ (tp - hits / 2) / (tp[-1] * fp[-1])
    auprc = hits @ (tp / (tp + fp)) / tp[-1]
    return {"auroc": float(auroc), "auprc": float(auprc)}


def probability_columns(labels: list[Any], probabilities: Tensor) -> dict[str, Tensor]:
    return {f"p_{label}": column for label, column in zip(labels, probabilities.T, strict=True)}
