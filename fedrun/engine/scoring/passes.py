"""Run a model over some rows of a split, batch by batch, to evaluate it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.contracts.task import Task
from fedrun.data.examples import Split
from fedrun.engine.local.plan import Plan
from fedrun.engine.network.inputs import SparseRows
from fedrun.engine.scoring.tally import Tally

COUPLED_ROWS = 4096  # A loss that couples rows sees blocks of this size, on any model and device.
_MAX_CACHED_BYTES = 1e9  # Rows up to this total size stay on the device between evaluations.
_Batch = tuple[Tensor | SparseRows, Tensor, np.ndarray | None]  # inputs, targets, rows' clients


@dataclass
class EvalPass:
    split: Split
    rows: np.ndarray
    use_cache: bool
    cached_batches: list[_Batch] | None = None


class PassRunner:
    """Evaluates a model on the rows that an `EvalPass` selects. Call `set_model` before `run`."""

    def __init__(self, plan: Plan, task: Task) -> None:
        self._task, self._network = task, plan.network
        self._stays_sparse = plan.data.is_sparse and plan.network.is_linear
        self._features = 0 if self._stays_sparse else math.prod(plan.data.input_shape)
        batch_values = 1e6 if plan.network.inputs.device.type == "cpu" else 64e6
        values_per_row = max(plan.network.cost.largest_activation, self._features, 1)
        min_rows = np.clip(32e6 / values_per_row, 1, 32)
        self.rows_per_batch = int(np.clip(batch_values / values_per_row, min_rows, 8192))
        if task.couples_rows:  # A block must hold a whole number of batches.
            self.rows_per_batch = math.gcd(COUPLED_ROWS, 2 ** int(math.log2(self.rows_per_batch)))

    def can_cache(self, rows: int) -> bool:
        inputs = self._network.inputs
        targets = self._features if inputs.per_position else inputs.outputs
        return rows * (self._features + targets) * inputs.dtype.itemsize <= _MAX_CACHED_BYTES

    def set_model(self, weights: Tensor, buffers: Named) -> None:
        self._network.module.eval()
        self._tensors = self._network.layout.views(weights)
        if not self._stays_sparse:
            self._network.bind_copy(weights, buffers)

    def run(self, eval_pass: EvalPass, client_count: int = 0) -> Tally:
        tally = Tally(self._task, client_count)
        batches = self._predict(eval_pass)
        if not self._task.couples_rows:
            for batch in batches:
                tally.add(*batch)
            return tally
        while block := list(islice(batches, COUPLED_ROWS // self.rows_per_batch)):
            outputs, targets, clients = zip(*block, strict=True)
            row_clients = None if clients[0] is None else np.concatenate(clients)
            tally.add(torch.cat(outputs), torch.cat(targets), row_clients)
        return tally

    def _predict(self, eval_pass: EvalPass) -> Iterator[tuple[Tensor, Tensor, np.ndarray | None]]:
        """Yield each batch's outputs and targets, and its rows' clients if the data has them."""
        network, tensors = self._network, self._tensors
        if eval_pass.use_cache and eval_pass.cached_batches is None:
            eval_pass.cached_batches = list(self._read(eval_pass))
        for x, targets, clients in eval_pass.cached_batches or self._read(eval_pass):
            if isinstance(x, SparseRows):
                yield (x @ tensors["weight"].T).add_(tensors.get("bias", 0)), targets, clients
            else:  # The module gets a copy, because it may change its input in place.
                yield network(network.inputs.features(x.clone())), targets, clients

    def _read(self, eval_pass: EvalPass) -> Iterator[_Batch]:
        inputs = self._network.inputs
        upload = inputs.upload_sparse if self._stays_sparse else inputs.upload_rows
        for start in range(0, len(eval_pass.rows), self.rows_per_batch):
            examples = eval_pass.split.take(eval_pass.rows[start : start + self.rows_per_batch])
            x, targets = upload(examples.x), inputs.targets(examples.y)
            if isinstance(x, Tensor) and not self._task.couples_rows:
                x, targets = self._network.trim_padding(x, targets)
            yield x, targets, examples.client
