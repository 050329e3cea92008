"""Running a model over held-out rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.data.examples import Split
from fedrun.engine.local.plan import Plan
from fedrun.engine.network.inputs import SparseRows

COUPLED_ROWS = 4096  # A loss that couples rows is scored on so many at a time.
_MOST_KEPT_BYTES = 1e9  # Up to this many rows stay on the device between evaluations.
_Batch = tuple[Tensor | SparseRows, Tensor, np.ndarray | None]  # inputs, targets, clients


@dataclass
class Pass:
    split: Split
    rows: np.ndarray
    is_kept: bool
    batches: list[_Batch] | None = None


class Runner:
    def __init__(self, plan: Plan, couples_rows: bool) -> None:
        self._couples_rows = couples_rows
        data, self._network = plan.data, plan.network
        self._stays_sparse = data.is_sparse and plan.network.is_linear
        self._features = 0 if self._stays_sparse else math.prod(data.input_shape)
        values = 1e6 if plan.network.inputs.device.type == "cpu" else 64e6
        widest = max(plan.network.cost.widest, self._features, 1)
        self.batch_rows = int(np.clip(values / widest, np.clip(32e6 / widest, 1, 32), 8192))
        if couples_rows:  # A whole number of batches must make a block.
            self.batch_rows = math.gcd(COUPLED_ROWS, 2 ** int(math.log2(self.batch_rows)))

    def can_keep(self, rows: int) -> bool:
        inputs = self._network.inputs
        targets = self._features if inputs.per_position else inputs.outputs
        return rows * (self._features + targets) * inputs.dtype.itemsize <= _MOST_KEPT_BYTES

    def use(self, weights: Tensor, buffers: Named) -> None:
        """The model of the passes that follow."""
        self._network.module.eval()
        self._tensors = self._network.layout.views(weights)
        if not self._stays_sparse:
            self._network.bind_copy(weights, buffers)

    def outputs(self, one: Pass) -> Iterator[tuple[Tensor, Tensor, np.ndarray | None]]:
        """Each batch's outputs, targets and the data's own client numbers.

        A loss that couples rows gets the same blocks of them, whatever the model and the device.
        """
        batches = self._outputs(one)
        if not self._couples_rows:
            yield from batches
            return
        while block := list(islice(batches, COUPLED_ROWS // self.batch_rows)):
            outputs, targets, owners = zip(*block, strict=True)
            owner = None if owners[0] is None else np.concatenate(owners)
            yield torch.cat(outputs), torch.cat(targets), owner

    def _outputs(self, one: Pass) -> Iterator[tuple[Tensor, Tensor, np.ndarray | None]]:
        network, tensors = self._network, self._tensors
        for x, targets, owner in self._batches(one):
            if isinstance(x, SparseRows):
                yield (x @ tensors["weight"].T).add_(tensors.get("bias", 0)), targets, owner
            else:  # A copy, in case the module changes its input in place.
                yield network(network.inputs.features(x.clone())), targets, owner

    def _batches(self, one: Pass) -> Iterator[_Batch] | list[_Batch]:
        inputs = self._network.inputs

        def read(start: int) -> _Batch:
            examples = one.split.take(one.rows[start : start + self.batch_rows])
            x = inputs.sparse(examples.x) if self._stays_sparse else inputs.stored(examples.x)
            targets = inputs.targets(examples.y)
            if isinstance(x, Tensor) and not self._couples_rows:
                x, targets = self._network.trimmed(x, targets)
            return x, targets, examples.client

        batches = map(read, range(0, len(one.rows), self.batch_rows))
        if one.batches is None and one.is_kept:
            one.batches = list(batches)
        return batches if one.batches is None else one.batches
