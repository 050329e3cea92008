"""Top-k with error feedback: Stich et al., Sparsified SGD with Memory, NeurIPS 2018."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedrun import Sender, Stage
from fedrun.stages import portion


@dataclass
class TopK(Stage):
    """Sends only the largest `fraction` of a delta's entries, by absolute value over all layers."""

    fraction: float
    error_feedback: bool  # whether the client adds the unsent entries to its next delta

    def first_client_state(self, start: Tensor) -> dict[str, Tensor]:
        return {"error": torch.zeros_like(start)} if self.error_feedback else {}

    def send(self, update: dict[str, Tensor], client: Sender) -> dict[str, Tensor]:
        error = update["delta"]
        if self.error_feedback:
            error = client.state["error"].add_(error)
        count = max(1, math.ceil(portion(self.fraction, len(error))))
        # Compare in float32, so that float64's rounding errors cannot break a tie between entries.
        magnitudes = error.abs().float()
        threshold = _kth_largest(magnitudes, count)
        is_small = magnitudes < threshold if threshold else magnitudes == 0  # False for NaN.
        indices = is_small.logical_not_().nonzero().flatten()
        if len(indices) > count:  # Among equal entries, the first ones are sent.
            indices = indices[magnitudes[indices].argsort(descending=True, stable=True)[:count]]
        sent = torch.zeros_like(error).index_copy_(0, indices, error[indices])
        error.index_fill_(0, indices, 0)
        client.bytes["delta"] = 8 * count  # 4 for each index and 4 for each value
        return update | {"delta": sent}


def _kth_largest(magnitudes: Tensor, k: int) -> Tensor:
    """Return the k-th largest magnitude. On a CPU, NumPy finds it ten times as fast as torch."""
    if not magnitudes.is_cpu:
        return magnitudes.topk(k, sorted=False).values.min()
    values = magnitudes.numpy()
    nonzero = values[values != 0]  # The many zeros of a sparse update make `partition` very slow.
    if len(nonzero) < k:
        return magnitudes.new_zeros(())
    return torch.tensor(np.partition(nonzero, -k)[-k])
