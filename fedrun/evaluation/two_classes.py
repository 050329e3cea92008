"""Further metrics of a classifier with two classes, of which the second is the positive one."""

import math

import numpy as np
from scipy.special import expit

from fedrun.contracts.part import Named
from fedrun.engine.scoring.tally import Scores

# The row at the threshold must stay above it when its logit is rounded in another way.
_ROUNDING = 2e-6


class TwoClasses:
    """Gives no metrics unless the task's counts hold each row's "margin", its positive logit.

    `cutoff` is the threshold as a margin. If it is None, the rows in `counts` choose it.
    """

    def __init__(self, counts: Named, sensitivity: float, cutoff: float | None = None) -> None:
        self._applies = {"margin", "is_positive"} <= counts.keys()
        self._sensitivity, self._chooses = sensitivity, cutoff is None
        if cutoff is None:
            cutoff = self._choose_cutoff(counts) if self._applies else math.nan
        self.cutoff = cutoff

    def metrics(self, counts: Named) -> Scores:
        """Score a resample.

        It chooses its own threshold for the specificity, whose interval then includes that choice.
        The sensitivity is taken at the file's threshold, since at its own it would hardly vary.
        """
        if not self._applies:
            return {}
        margins, is_positive = counts["margin"].numpy(), counts["is_positive"].numpy()
        positives, negatives = margins[is_positive], margins[~is_positive]
        scores = {
            "prevalence": _mean(is_positive),
            "mean_probability": _mean(expit(margins)),
            "sensitivity": _mean(positives > 0),
            "specificity": _mean(negatives <= 0),
            "precision": _mean(is_positive[margins > 0]),
        }
        cutoff = self._choose_cutoff(counts) if self._chooses else self.cutoff
        if math.isnan(cutoff):
            return scores
        if self._chooses:
            scores["threshold"] = float(expit(cutoff))
        scores["sensitivity_at_threshold"] = _mean(positives >= self.cutoff)
        scores["specificity_at_threshold"] = _mean(negatives < cutoff)
        return scores

    def _choose_cutoff(self, counts: Named) -> float:
        """Return the highest margin at or above which the wanted share of the positives lies."""
        positives = np.sort(counts["margin"].numpy()[counts["is_positive"].numpy()])[::-1]
        if not len(positives):
            return math.nan
        is_reached = np.arange(1, len(positives) + 1) / len(positives) >= self._sensitivity
        return float(positives[is_reached.argmax()]) - _ROUNDING


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else math.nan
