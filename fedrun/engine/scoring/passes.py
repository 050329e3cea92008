"""Running a model over held-out rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.data.examples import Split
from fedrun.engine.network.inputs import SparseRows
from fedrun.engine.plan import Plan

_MOST_KEPT_BYTES = 1e9  # Up to this many rows stay on the device between evaluations.
_Batch = tuple[Tensor | SparseRows, Tensor, np.ndarray | None]  # inputs, targets, clients


@dataclass
class Pass:
    split: Split
    rows: np.ndarray
    is_kept: bool
    batches: list[_Batch] | None = None


class Runner:
    def __init__(self, plan: Plan) -> None:
        data, self._network = plan.data, plan.network
        self._stays_sparse = data.is_sparse and plan.network.is_linear
        self._features = 0 if self._stays_sparse else math.prod(data.input_shape)
        values = 1e6 if plan.network.inputs.device.type == "cpu" else 64e6
        widest = max(plan.network.cost.widest, self._features, 1)
        self.batch_rows = int(np.clip(values / widest, np.clip(32e6 / widest, 1, 32), 8192))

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
        """Each batch's outputs, targets and the data's own client numbers."""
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
            if isinstance(x, Tensor):
                x, targets = self._network.trimmed(x, targets)
            return x, targets, examples.client

        batches = map(read, range(0, len(one.rows), self.batch_rows))
        if one.batches is None and one.is_kept:
            one.batches = list(batches)
        return batches if one.batches is None else one.batches
