"""QSGD: Alistarh et al., Communication-Efficient SGD via Gradient Quantization and Encoding,
NeurIPS 2017.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedrun import Sender, Stage
from fedrun.stages.arithmetic import norm


@dataclass
class QSGD(Stage):
    """Sends ‖Δ‖·sign(Δ)·ℓ/s, where ℓ is s|Δ|/‖Δ‖ rounded at random, without bias."""

    bits: int

    def send(self, update: dict[str, Tensor], client: Sender) -> dict[str, Tensor]:
        delta = update["delta"]
        step = (norm(delta) / (2 ** (self.bits - 1) - 1)).to(delta)
        chance = torch.from_numpy(client.rng.random(len(delta), dtype="float32")).to(delta)
        levels = (delta.abs() / step.where(step > 0, 1)).add_(chance).floor_()
        client.bytes["delta"] = 4 + math.ceil(self.bits * len(delta) / 8)  # with the norm
        return update | {"delta": levels.mul_(step).copysign_(delta)}
