"""Give each metric a 95% interval, by drawing the file's independent units with replacement."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

from fedrun.contracts.part import Named
from fedrun.contracts.task import Task
from fedrun.engine.scoring.tally import Scores
from fedrun.evaluation.totals import BlockTotals
from fedrun.evaluation.two_classes import TwoClasses
from fedrun.support import console

_MAX_BLOCKS = 1000
_TAIL = 0.025
_MIN_DEFINED = 0.8  # A metric needs a value in this share of the resamples to get an interval.


class Estimate(NamedTuple):
    value: float
    low: float | None
    high: float | None


def deal_into_blocks(units: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Deal the units, such as patients, at random into blocks, and return each row's block.

    A unit's rows stay together, so the blocks are independent and can be resampled as units are.
    """
    distinct, numbers = np.unique(units, return_inverse=True)
    return rng.permutation(len(distinct))[numbers] % _MAX_BLOCKS


def estimate(
    totals: BlockTotals,
    task: Task,
    two_classes: TwoClasses,
    resamples: int,
    rng: np.random.Generator,
) -> dict[str, Estimate]:
    count = totals.count
    means, counts = totals.of_all_rows()

    def scores(means: Scores, counts: Named) -> Scores:
        metrics = {name: float(value) for name, value in task.metrics(counts).items()}
        further = two_classes.metrics(counts)
        # Where two have one name, a mean wins over the task's metric, and that over a further one.
        winners = further | metrics | means
        return {name: winners[name] for name in means | metrics | further}

    values = {k: value for k, value in scores(means, counts).items() if not math.isnan(value)}
    if count == 1:
        return {name: Estimate(value, None, None) for name, value in values.items()}
    drawn, gaps = [], []
    for _ in console.track(range(resamples), "resampling", resamples):
        resample = totals.resample(rng.multinomial(count, np.full(count, 1 / count)))
        drawn.append(scores(*resample))
        if "reliability" in counts:
            gaps.append(_calibration_gaps(resample[1]))

    # Plain percentiles are too close for few units. This widens them as Student's t does a mean's.
    tail = stats.norm.cdf(stats.t.ppf(_TAIL, count - 1) * math.sqrt(count / (count - 1)))
    estimates = {}
    for name, value in values.items():
        sample = np.array([scores.get(name, math.nan) for scores in drawn])
        sample = sample[~np.isnan(sample)]
        if len(sample) < _MIN_DEFINED * resamples:
            estimates[name] = Estimate(value, None, None)
            continue
        low, high = np.quantile(sample, [tail, 1 - tail], method="nearest")
        if name == "ece" and gaps:
            low = max(value - _excess_of_ece(_calibration_gaps(counts), np.array(gaps), tail), 0)
        estimates[name] = Estimate(value, float(min(low, value)), float(max(high, value)))
    return estimates


def _calibration_gaps(counts: Named) -> np.ndarray:
    """Return each bin's confidence less its accuracy, times its share. ECE is Σ|gap|."""
    rows, confidence, hits = counts["reliability"].numpy().T
    return (confidence - hits) / rows.sum()


def _excess_of_ece(gaps: np.ndarray, drawn: np.ndarray, tail: float) -> float:
    """Return by how much the measured ECE may exceed the true one.

    Chance raises |gap| wherever the true gap is near 0, so percentiles would miss a small ECE. In
    such a bin, the whole error counts as an excess. In the others, it counts with the gap's sign.
    """
    errors = drawn - gaps
    is_clear = np.abs(gaps) > 3 * errors.std(0)
    excess = np.where(is_clear, np.sign(gaps) * errors, np.abs(errors)).sum(1)
    return float(np.quantile(excess, 1 - tail))
