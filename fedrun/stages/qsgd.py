"""QSGD: Alistarh et al., Communication-Efficient SGD via Gradient Quantization and Encoding,
NeurIPS 2017.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedrun import Sender, Stage


@dataclass
class QSGD(Stage):
    """Quantises each entry of a delta to `bits` bits, by random rounding without bias.

    Each bucket v of entries is sent as ‖v‖·sign(v)·ℓ/s, where s is the top level and ℓ is s|v|/‖v‖,
    rounded. As in the paper's experiments, ‖v‖ is by default the largest |v|.
    """

    bits: int
    bucket: int | None
    norm: str

    def send(self, update: dict[str, Tensor], client: Sender) -> dict[str, Tensor]:
        delta, size = update["delta"], len(update["delta"])
        width = min(self.bucket or size, size)

        def in_buckets(vector: Tensor) -> Tensor:
            return F.pad(vector, (0, -size % width)).view(-1, width)

        magnitudes = in_buckets(delta.abs())
        order = math.inf if self.norm == "max" else 2
        norms = torch.linalg.vector_norm(magnitudes, order, 1, keepdim=True, dtype=torch.float64)
        top_level = 2 ** (self.bits - 1) - 1
        steps = (norms / top_level).to(delta)
        uniform = torch.from_numpy(client.rng.random(size, dtype="float32")).to(delta)
        levels = magnitudes.div_(steps.where(steps > 0, 1)).add_(in_buckets(uniform)).floor_()
        levels.clamp_(max=top_level)  # Rounding may carry the largest entry past the top level.
        encoded_bits = min(self.bits * size, _elias_bits(levels.flatten()))
        client.bytes["delta"] = 4 * len(norms) + math.ceil(encoded_bits / 8)
        return update | {"delta": levels.mul_(steps).flatten()[:size].copysign_(delta)}


def _elias_bits(levels: Tensor) -> int:
    """Count the bits of the paper's sparse code: a gap, a sign and a level per nonzero entry."""
    indices = levels.nonzero().flatten()
    gaps = indices.diff(prepend=indices.new_full((1,), -1))
    numbers = torch.cat([gaps.double(), levels[indices].double().nan_to_num(1)])
    # Elias's gamma code writes the number k in 2⌊log₂k⌋ + 1 bits.
    return len(indices) + int((2 * numbers.log2().floor() + 1).sum())
