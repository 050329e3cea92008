"""Scores that several tasks make from their counts."""

import numpy as np
from torch import Tensor


def f1(hits: Tensor, predicted: Tensor, actual: Tensor) -> Tensor:
    """2·TP / (predicted + actual), with 0/0 as 0."""
    return 2 * hits / (predicted + actual).clamp(min=1)


def ranking(scores: Tensor, is_positive: Tensor) -> dict[str, float]:
    """AUROC, and AUPRC as average precision. With one class they are undefined, and left out."""
    if is_positive.all() or not is_positive.any():
        return {}
    _, ranks = np.unique(-scores.numpy(), return_inverse=True)  # Ties share a threshold.
    hits = np.bincount(ranks, is_positive.numpy())
    misses = np.bincount(ranks) - hits
    found, false = hits.cumsum(), misses.cumsum()
    return {
        "auroc": float(misses @ (found - hits / 2) / (found[-1] * false[-1])),
        "auprc": float(hits @ (found / (found + false)) / found[-1]),
    }
