"""Run a model over some rows of a split, batch by batch, to evaluate it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.contracts.stage import ChangedSplit
from fedrun.contracts.task import Task
from fedrun.data.examples import Split
from fedrun.data.streaming.items import Request
from fedrun.engine.local.plan import MAX_RAGGED_ROWS, Plan
from fedrun.engine.network.derivatives import Arguments
from fedrun.engine.network.inputs import SparseRows
from fedrun.engine.scoring.tally import Scored, Scores, Tally
from fedrun.errors import UsageError
from fedrun.parts import build
from fedrun.support import round_progress, trees
from fedrun.support.trees import Tree

_MAX_SAMPLE_ROWS = 20_000
_MAX_BLOCK_ROWS, _MAX_BLOCK_VALUES = 4096, 2**24
_MAX_CACHED_BYTES = 1e9  # Rows up to this total size stay on the device between evaluations.
_MAX_CACHED_ITEM_BYTES = 2.5e8  # A Dataset may have been chosen because memory is short.


class _Batch(NamedTuple):
    x: Tree
    targets: Tree
    labels: Tree  # as the data has them; kept only for task.metrics
    clients: np.ndarray | None  # of each row
    rows: int
    is_ready: bool = False  # whether x is the model's input already


@dataclass
class EvalPass:
    split: Split
    rows: np.ndarray
    use_cache: bool
    cached_batches: list[_Batch] | None = None
    changed: ChangedSplit | None = None  # how a stage changes these rows


def sample_pass(split: Split) -> EvalPass:
    """Return a pass over at most 20,000 rows at equal steps, which is enough for an estimate."""
    rows = np.arange(0, len(split), math.ceil(len(split) / _MAX_SAMPLE_ROWS))
    return EvalPass(split, rows, use_cache=False)


class PassRunner:
    """Evaluates a model on the rows that an `EvalPass` selects. Call `set_model` before `run`.

    A loss that couples rows, and task.metrics, are given the rows in blocks of `block_rows`. That
    number is the same on any device and with any number of workers. If `model` is given, it is
    called in place of the module, and returns logits.
    """

    def __init__(
        self, plan: Plan, task: Task, model: Callable[[Arguments], Tensor] | None = None
    ) -> None:
        self._task, self._network, self._plan, self._model = task, plan.network, plan, model
        self._metrics = None if model else build.load_metrics(plan.settings.task)
        self._stays_sparse = plan.data.is_sparse and plan.is_linear and not model
        self._features = 0 if self._stays_sparse else math.prod(plan.data.input_shape)
        reader = plan.data.items.reader if plan.data.items else None
        output_format = plan.network.output_format
        is_ragged = reader is not None and not reader.has_fixed_shapes
        has_collate = reader is not None and reader.has_collate
        can_join = output_format.is_one_tensor and not (is_ragged or has_collate)
        self._uses_blocks = bool(task.couples_rows or self._metrics)

        is_as_on_cpu = plan.network.inputs.device.type == "cpu" or (
            self._uses_blocks and not can_join
        )
        values_per_row = max(plan.network.cost.largest_activation, self._features, 1)
        min_rows = np.clip(32e6 / values_per_row, 1, 32)
        rows = int(np.clip((1e6 if is_as_on_cpu else 64e6) / values_per_row, min_rows, 8192))
        if reader and is_ragged:
            rows = 1 if reader.shape_error else min(rows, MAX_RAGGED_ROWS)
        self.rows_per_batch, self.block_rows = rows, 1
        if self._uses_blocks:
            most = _MAX_BLOCK_VALUES // max(output_format.values_per_row, 1) if can_join else rows
            self.block_rows = _power_of_two_below(min(most, _MAX_BLOCK_ROWS))
            self.rows_per_batch = min(self.block_rows, _power_of_two_below(rows))

    def can_cache(self, rows: int) -> bool:
        if items := self._plan.data.items:
            return rows * items.bytes_per_item <= _MAX_CACHED_ITEM_BYTES
        values = self._features + self._network.target_values
        return rows * values * self._network.inputs.dtype.itemsize <= _MAX_CACHED_BYTES

    def set_model(self, weights: Tensor, buffers: Named) -> None:
        self._network.module.eval()
        self._weights, self._buffers, self._is_bound = weights, buffers, False

    def run(self, eval_pass: EvalPass, client_count: int = 0) -> Tally:
        round_progress.begin_evaluation(len(eval_pass.rows))
        if eval_pass.use_cache and eval_pass.cached_batches is None:
            eval_pass.cached_batches = list(self._read(eval_pass))
        read = eval_pass.cached_batches or self._read(eval_pass)
        if eval_pass.changed:
            changed = (self._change(batch, eval_pass.changed) for batch in read)
            read = (batch for batch in changed if batch.rows)
        batches = map(self._predict, read)
        tally = Tally(self._task, client_count)
        while block := list(islice(batches, max(1, self.block_rows // self.rows_per_batch))):
            tensors, clients, rows = zip(*block, strict=True)
            outputs, targets, *raw = tensors[0] if len(block) == 1 else trees.concatenate(tensors)
            row_clients = None if clients[0] is None else np.concatenate(clients)
            extra = self._metrics(*raw) if self._metrics and raw else {}
            tally.add(Scored(outputs, targets, sum(rows), row_clients, extra))
        return tally

    def _change(self, batch: _Batch, changed: ChangedSplit) -> _Batch:
        if isinstance(batch.x, SparseRows):
            raise UsageError("A stage changes the test rows, and cannot change sparse ones.")
        inputs = self._network.inputs
        x, targets = changed.change(inputs.unstandardized(batch.x), trees.copy(batch.targets))
        rows = len(trees.tensors_in(targets)[0])
        return _Batch(
            inputs.standardize(x) if rows else x, targets, None, None, rows, is_ready=True
        )

    def _predict(self, batch: _Batch) -> tuple[tuple[Tree, ...], np.ndarray | None, int]:
        """Return the arguments of the task and of task.metrics, and the rows' clients and count."""
        network, x = self._network, batch.x
        if not (batch.is_ready or isinstance(x, SparseRows)):
            x = network.inputs.features(trees.copy(x))  # The module may change its input in place.
        raw = self._outputs(x, batch.rows)
        round_progress.advance(batch.rows)
        targets = batch.targets
        if network.output_format.is_untouched:  # So may a user's loss.
            targets = trees.copy(targets)
        for_metrics = () if batch.labels is None else (raw, trees.copy(batch.labels))
        outputs = network.output_format(raw, network.inputs.dtype)
        return (outputs, targets, *for_metrics), batch.clients, batch.rows

    def _outputs(self, x: Tree, rows: int) -> Tree:
        network, trace, compiled = self._network, self._plan.trace, self._plan.compiled
        if trace and (chain := trace.form.chain) and not self._model:
            if isinstance(x, SparseRows) and trace.holds_for([], training=False):
                [layer], views = chain.weighted, network.layout.views(self._weights)
                outputs = x @ views[layer.weight].T.contiguous()
                outputs = outputs.add_(views[layer.bias]) if layer.bias else outputs
                return outputs.view(rows, *chain.output_shape)
            # On such large batches, only convolutions are faster compiled.
            pays = compiled and "conv2d" in trace.form.functions and compiled.fits(x)
            if compiled and pays and trace.holds_for([rows], training=False):
                return compiled.evaluate(self._weights, x)
        if not self._is_bound:
            network.bind_copy(self._weights, self._buffers)
            self._is_bound = True
        x = x.to_dense(self._plan.data.input_shape[0]) if isinstance(x, SparseRows) else x
        return self._model(network.call.arguments(x)) if self._model else network.run(x)

    def _read(self, eval_pass: EvalPass) -> Iterator[_Batch]:
        network, inputs, size = self._network, self._network.inputs, self.rows_per_batch
        starts = range(0, len(eval_pass.rows), size)
        batches: Any = (eval_pass.split.take(eval_pass.rows[at : at + size]) for at in starts)
        if loader := self._plan.loader:
            batches = list(batches)
            loaded = loader.batches([Request(examples.x.numbers) for examples in batches])
        upload = inputs.upload_sparse if self._stays_sparse else inputs.upload_rows
        for examples in batches:
            x, labels = (
                inputs.upload_tree(next(loaded)[:2]) if loader else (upload(examples.x), None)
            )
            labels = inputs.upload_labels(examples.y) if labels is None else labels
            targets = network.targets(labels)
            if (
                isinstance(x, Tensor)
                and network.ignores_padding
                and not (self._uses_blocks or loader)
            ):
                x, targets = network.trim_padding(x, targets, torch.from_numpy(examples.x))
            yield _Batch(
                x, targets, labels if self._metrics else None, examples.client, len(examples)
            )


def changed_split_metrics(name: str, changed: ChangedSplit, tally: Tally) -> Scores:
    """Return by tag the scores that a stage wants for its changed split."""
    scores = tally.scores() if tally.examples else {}
    names = {metric: metric for metric in scores} if changed.metrics is None else changed.metrics
    return {f"{name}/{new}": scores[metric] for metric, new in names.items() if metric in scores}


def _power_of_two_below(number: int) -> int:
    return 2 ** int(math.log2(max(number, 1)))
