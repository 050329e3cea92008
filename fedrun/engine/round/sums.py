"""Weighted sums over a cohort's clients."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.engine.local.chunk import ChunkResult, is_vector
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.network.inputs import Inputs
from fedrun.errors import UsageError

GROUP = "group"  # the name in an update for `Algorithm.sums_by_group`
AddVectors = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # (shares, rows, sum so far) to sum


class Sums:
    """Sums that grow chunk by chunk on one rank, and are then added up across the ranks."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self.update: Named = {}
        self.by_group: Named = {}  # the same sums for each group; GROUP has the groups' shares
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

    def add_by_group(self, update: Named, shares: np.ndarray, groups: int) -> None:
        if GROUP not in update or update[GROUP].numel() != len(shares):
            raise UsageError(f'With sums_by_group, an update needs a "{GROUP}" for each client.')
        numbers = torch.arange(groups, device=self._inputs.device)
        is_member = update[GROUP].flatten() == numbers[:, None]
        q = is_member * self._inputs.upload(shares)  # [groups, clients]
        for name, rows in update.items():
            sums = q.sum(1) if name == GROUP else torch.tensordot(q.to(rows.dtype), rows, 1)
            _add(self.by_group, name, sums)

    def group_means(self) -> tuple[Named, Tensor]:
        """Return each group's mean update, and each group's share of the cohort's weight."""
        sums = dict(self.by_group)
        shares = sums.pop(GROUP)
        if abs(shares.sum().item() - 1) > 1e-9:
            raise UsageError(
                f'An update\'s "{GROUP}" must be a number from 0 to {len(shares) - 1}.'
            )
        divisors = shares.where(shares > 0, 1)
        means = {k: v / divisors.to(v).view(-1, *[1] * (v.ndim - 1)) for k, v in sums.items()}
        return means, shares

    def combine(self, ranks: Ranks) -> None:
        sums = self.update, self.by_group, self.tags, self.totals
        self.update, self.by_group, self.tags, self.totals = ranks.sum(sums, self._inputs.device)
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
