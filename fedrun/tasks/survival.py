"""Survival analysis with Cox's proportional hazards."""

import bisect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrun import Task
from fedrun.contracts.task import Predictions, logits_of


class Survival(Task):
    """Predicts a log-hazard, with the negative partial log-likelihood of the batch as the loss.

    Outputs are [rows, 1]. Targets are [rows, 2]: a time, and 1 for an event or 0 if censored.
    Tied times are handled in Breslow's way.
    """

    kind = "survival"
    main_metric = "c_index"
    couples_rows = True

    def targets(self, labels: Any, outputs: int, dtype: torch.dtype) -> Tensor:
        if isinstance(labels, Tensor):
            return labels.to(dtype)
        return torch.stack([column.flatten().to(dtype) for column in labels], 1)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        risk, (time, event) = outputs[:, 0], targets.unbind(1)
        has_left = time < time[:, None]  # whether the column's patient left before the row's time
        return event * (torch.where(has_left, -math.inf, risk).logsumexp(1) - risk)

    def samples(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"risk": outputs[:, 0], "time": targets[:, 0], "event": targets[:, 1]}

    def metrics(self, counts: dict[str, Tensor]) -> dict[str, float]:
        risk, time, event = (counts[name].numpy() for name in ("risk", "time", "event"))
        return {"c_index": concordance(risk, time, event)}

    def predict(self, model: Callable[..., Any], inputs: Any, data: Any) -> Predictions:
        return {"risk": logits_of(model(inputs)).flatten()}

    def exported_outputs(self, outputs: Any) -> dict[str, Tensor]:
        return {"risk": logits_of(outputs).flatten()}


def concordance(risk: np.ndarray, time: np.ndarray, event: np.ndarray) -> float:
    """Return Harrell's C: the share of comparable pairs whose earlier event has the higher risk.

    An event is comparable with any later row, and with a row that is censored at the same time.
    Equal risks count as half.
    """
    order = np.lexsort((event, -time))
    starts = np.flatnonzero((np.diff(time[order]) != 0) | (np.diff(event[order]) != 0)) + 1
    survivors: list[float] = []  # the sorted risks of the rows that outlive the current ones
    concordant = pairs = 0.0
    for rows in np.split(order, starts):
        values = risk[rows].tolist()
        if event[rows[0]]:
            pairs += len(values) * len(survivors)
            for value in values:
                lower = bisect.bisect_left(survivors, value)
                concordant += (lower + bisect.bisect_right(survivors, value)) / 2
        for value in values:
            bisect.insort(survivors, value)
    return concordant / pairs if pairs else math.nan
