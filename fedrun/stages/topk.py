"""Top-k with error feedback: Stich, Cordonnier and Jaggi, Sparsified SGD with Memory,
NeurIPS 2018.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedrun import Sender, Stage
from fedrun.stages.arithmetic import least_of_largest, portion


@dataclass
class TopK(Stage):
    """e ← e + Δ. The largest entries of e are sent, and zeroed in e."""

    fraction: float
    error_feedback: bool

    def first_client_state(self, start: Tensor) -> dict[str, Tensor]:
        return {"error": torch.zeros_like(start)} if self.error_feedback else {}

    def send(self, update: dict[str, Tensor], client: Sender) -> dict[str, Tensor]:
        error = update["delta"]
        if self.error_feedback:
            error = client.state["error"].add_(error)
        count, sizes = max(1, math.ceil(portion(self.fraction, len(error)))), error.abs()
        least = least_of_largest(sizes, count)
        places = (sizes < least if least else sizes == 0).logical_not_().nonzero().flatten()
        if len(places) > count:  # Of equal entries, the first are sent.
            places = places[sizes[places].argsort(descending=True, stable=True)[:count]]
        sent = torch.zeros_like(error).index_copy_(0, places, error[places])
        error.index_fill_(0, places, 0)
        client.bytes["delta"] = 8 * count  # an index and a value
        return update | {"delta": sent}
