"""Scores that several tasks make from their counts."""

from torch import Tensor


def f1(hits: Tensor, predicted: Tensor, actual: Tensor) -> Tensor:
    """2·TP / (predicted + actual), with 0/0 as 0."""
    return 2 * hits / (predicted + actual).clamp(min=1)
