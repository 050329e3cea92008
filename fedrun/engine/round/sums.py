"""Weighted sums over a cohort, which grow chunk by chunk and are joined across the ranks."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.engine.gradients.objective import weighted_sum
from fedrun.engine.local.chunk import Chunk, is_vector
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.network.inputs import Inputs


class Sums:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self.update: Named = {}
        self._types: dict[str, torch.dtype] = {}
        self.tags: Named = {}
        self.training: Named = {}  # the loss, the examples, and the deltas' squared norms
        self.up_bytes: dict[str, float] = {}
        self.state_bytes = 0  # of the server's state that any one client has read

    def add_training(self, chunk: Chunk) -> None:
        _add(self.training, "loss", chunk.loss)
        _add(self.training, "examples", self._inputs.upload(np.array(chunk.examples)))
        self.state_bytes = max(self.state_bytes, chunk.state_bytes)

    def add_bytes(self, sizes: Mapping[str, float], clients: int = 1) -> None:
        for name, size in sizes.items():
            self.up_bytes[name] = self.up_bytes.get(name, 0) + clients * size

    def add_tags(self, tags: Named, shares: np.ndarray) -> None:
        for name, rows in tags.items():
            _add(self.tags, name, torch.tensordot(self._inputs.upload(shares), rows.double(), 1))

    def add_update(
        self,
        update: Named,
        shares: np.ndarray,
        add_vectors: Callable[[Tensor, Tensor, Tensor | None], Tensor] = weighted_sum,
    ) -> None:
        q = self._inputs.upload(shares)
        _add(self.training, "squares", q @ squared_norms(update["delta"]))
        for name, rows in update.items():
            if is_vector(name, update):
                self.update[name] = add_vectors(q.to(rows.dtype), rows, self.update.get(name))
            else:
                _add(self.update, name, torch.tensordot(q, rows.double(), 1))
                self._types[name] = rows.dtype

    @property
    def mean(self) -> Named:
        """Each value in the type that the clients sent, though small ones are summed in float64."""
        return self.update | {
            name: self.update[name].to(kind) for name, kind in self._types.items()
        }

    def join(self, ranks: Ranks) -> None:
        own = self.update, self.tags, self.training
        self.update, self.tags, self.training = ranks.sum(own, self._inputs.device)
        counted = ranks.gather((self.up_bytes, self.state_bytes, self._types))
        self.up_bytes, self.state_bytes = {}, max(state for _, state, _ in counted)
        for sizes, _, types in counted:
            self._types |= types
            self.add_bytes(sizes)


def squared_norms(vectors: Tensor) -> Tensor:
    """Piece by piece: one float32 sum over millions of terms loses digits."""
    pieces = [piece.norm(dim=-1) for piece in vectors.split(2**15 if vectors.is_cpu else 2**30, -1)]
    return torch.stack(pieces).double().square().sum(0)


def _add(sums: Named, name: str, value: Tensor) -> None:
    sums[name] = sums[name] + value if name in sums else value
