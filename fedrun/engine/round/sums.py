"""Weighted sums over a cohort's clients."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.engine.local.chunk import ChunkResult, is_vector
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.network.inputs import Inputs

AddVectors = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # (shares, rows, sum so far) to sum


class Sums:
    """Sums that grow chunk by chunk on one rank, and are then added up across the ranks."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self.update: Named = {}
        self.tags: Named = {}  # what the algorithm and the stages log for each client
        self.totals: Named = {}  # of the loss, the examples, and the deltas' squared norms
        self._dtypes: dict[str, torch.dtype] = {}  # of the small values, which add up in float64

    def add_metrics(self, result: ChunkResult, shares: np.ndarray) -> None:
        _add(self.totals, "loss", result.loss)
        _add(self.totals, "examples", self._inputs.upload(np.array(result.examples)))
        for name, rows in result.tags.items():
            _add(self.tags, name, torch.tensordot(self._inputs.upload(shares), rows.double(), 1))

    def add_update(self, update: Named, shares: np.ndarray, add_vectors: AddVectors) -> None:
        q = self._inputs.upload(shares)
        _add(self.totals, "squared_norms", q @ squared_norms(update["delta"]))
        for name, rows in update.items():
            if is_vector(name, update):
                self.update[name] = add_vectors(q.to(rows.dtype), rows, self.update.get(name))
            else:
                _add(self.update, name, torch.tensordot(q, rows.double(), 1))
                self._dtypes[name] = rows.dtype

    def combine(self, ranks: Ranks) -> None:
        sums = self.update, self.tags, self.totals
        self.update, self.tags, self.totals = ranks.sum(sums, self._inputs.device)
        for dtypes in ranks.gather(self._dtypes):
            self._dtypes = self._dtypes | dtypes

    @property
    def mean(self) -> Named:
        small = {name: self.update[name].to(dtype) for name, dtype in self._dtypes.items()}
        return self.update | small


def squared_norms(vectors: Tensor) -> Tensor:
    """Return the vectors' squared norms, summed in pieces since a long float32 sum loses digits."""
    pieces = [piece.norm(dim=-1) for piece in vectors.split(2**15 if vectors.is_cpu else 2**30, -1)]
    return torch.stack(pieces).double().square().sum(0)


def _add(sums: Named, name: str, value: Tensor) -> None:
    sums[name] = sums[name] + value if name in sums else value
