"""Measure whether a classifier is right as often as its probabilities say."""

import torch
from torch import Tensor

BINS = 15


def calibration_counts(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Return one batch's sums for the calibration metrics. The targets are one-hot rows.

    A row's confidence is its highest probability, and bin b holds those in (b/15, (b+1)/15].
    "reliability" has, for each bin, the number of rows and their sums of confidence and of hits.
    """
    probabilities = logits.double().softmax(-1)
    confidence = probabilities.amax(-1)
    is_right = logits.argmax(-1) == targets.argmax(-1)
    # On a GPU, a matrix product repeats exactly, and a weighted bincount does not.
    in_bin = (confidence * BINS).ceil() == torch.arange(1, BINS + 1, device=logits.device)[:, None]
    values = torch.stack([torch.ones_like(confidence), confidence, is_right.double()], 1)
    return {
        "reliability": in_bin.double() @ values,
        "squared_errors": probabilities.sub_(targets).square_().sum(),
    }


def calibration_metrics(counts: dict[str, Tensor]) -> dict[str, float]:
    """Return the top label's expected calibration error, and the Brier score."""
    rows, confidence, hits = counts["reliability"].T
    return {
        "ece": ((confidence - hits).abs().sum() / rows.sum()).item(),
        "brier": (counts["squared_errors"] / rows.sum()).item(),
    }
