"""QSGD: Alistarh et al., Communication-Efficient SGD via Gradient Quantization and Encoding,
NeurIPS 2017.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedrun.contracts.stage import Sender, Stage


@dataclass
class QSGD(Stage):
    """For each bucket v of Δ, sends ‖v‖·sign(v)·ℓ/s, where ℓ is s|v|/‖v‖ rounded at random
    without bias. As in the paper's experiments, ‖v‖ is by default the largest |v|."""

    bits: int
    bucket: int | None
    norm: str

    def send(self, update: dict[str, Tensor], client: Sender) -> dict[str, Tensor]:
        delta, size = update["delta"], len(update["delta"])
        width = min(self.bucket or size, size)

        def in_buckets(vector: Tensor) -> Tensor:
            return F.pad(vector, (0, -size % width)).view(-1, width)

        sizes, order = in_buckets(delta.abs()), math.inf if self.norm == "max" else 2
        norms = torch.linalg.vector_norm(sizes, order, 1, keepdim=True, dtype=torch.float64)
        top = 2 ** (self.bits - 1) - 1
        steps = (norms / top).to(delta)
        chance = torch.from_numpy(client.rng.random(size, dtype="float32")).to(delta)
        levels = sizes.div_(steps.where(steps > 0, 1)).add_(in_buckets(chance)).floor_()
        levels.clamp_(max=top)  # Rounding may carry the largest entry past the last level.
        encoded = min(self.bits * size, _elias_bits(levels.flatten()))
        client.bytes["delta"] = 4 * len(norms) + math.ceil(encoded / 8)
        return update | {"delta": levels.mul_(steps).flatten()[:size].copysign_(delta)}


def _elias_bits(levels: Tensor) -> int:
    """The size of the paper's sparse code: a gap, a sign and a level for each entry that is not 0.

    Elias's gamma code writes the number k in 2⌊log₂k⌋ + 1 bits.
    """
    places = levels.nonzero().flatten()
    gaps = places.diff(prepend=places.new_full((1,), -1))
    numbers = torch.cat([gaps.double(), levels[places].double().nan_to_num(1)])
    return len(places) + int((2 * numbers.log2().floor() + 1).sum())
