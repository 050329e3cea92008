"""Further metrics of a classifier with two classes, of which the second is the positive one."""

import math

import numpy as np
from scipy.special import expit

from fedrun.engine.scoring.tally import Scores

# The row at the threshold must stay above it when its logit is rounded in another way.
_ROUNDING = 2e-6


def cutoff_for(margins: np.ndarray, is_positive: np.ndarray, sensitivity: float) -> float:
    """Return the highest margin at or above which that share of the positive rows lies."""
    positives = np.sort(margins[is_positive])[::-1]
    reached = np.arange(1, len(positives) + 1) / max(len(positives), 1) >= sensitivity
    return float(positives[reached.argmax()]) if len(positives) else math.nan


def two_class_metrics(
    margins: np.ndarray, is_positive: np.ndarray, sensitivity: float, file_cutoff: float
) -> Scores:
    """A margin is the logit of the positive class. `file_cutoff` is that of the whole file.

    A resample chooses its own threshold, so the specificity's interval includes that choice. The
    sensitivity is taken at the file's threshold, since at its own it would hardly vary.
    """
    cutoff = cutoff_for(margins, is_positive, sensitivity)
    positives, negatives = margins[is_positive], margins[~is_positive]
    scores = {
        "prevalence": _mean(is_positive),
        "mean_probability": _mean(expit(margins)),
        "sensitivity": _mean(positives > 0),
        "specificity": _mean(negatives <= 0),
        "precision": _mean(is_positive[margins > 0]),
    }
    if math.isnan(cutoff):
        return scores
    return scores | {
        "threshold": float(expit(cutoff - _ROUNDING)),
        "sensitivity_at_threshold": _mean(positives >= file_cutoff),
        "specificity_at_threshold": _mean(negatives < cutoff),
    }


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else math.nan
