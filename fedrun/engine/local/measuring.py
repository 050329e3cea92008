"""Compute sums over each client's training rows, without training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.batch import Batch
from fedrun.contracts.task import Task, logits_of, per_row
from fedrun.engine.gradients.custom_loss import CustomLoss
from fedrun.engine.gradients.objective import Objective
from fedrun.engine.gradients.trees import features_by_row
from fedrun.engine.local.example_gradients import ExampleGradients
from fedrun.engine.local.reading import RowReader, Wanted
from fedrun.errors import UsageError
from fedrun.parts.hooks import overrides
from fedrun.support import trees
from fedrun.support.private_torch import map_tree
from fedrun.support.trees import Tree


class ReadBatch(NamedTuple):
    wanted: Wanted
    x: Tree
    targets: Tree

    @property
    def rows(self) -> int:
        return len(self.wanted.rows)


@dataclass
class Measurer:
    """Runs the model in evaluation mode, on rows that are neither augmented nor changed by a part.

    Clients are taken one at a time, since their batches can be large. All `weights` are
    [clients, parameters]. See `fedrun.Clients` for the methods.
    """

    objective: Objective
    reader: RowReader

    def __post_init__(self) -> None:
        self._network, self._task = self.objective.network, self.objective.problem.task

    def mean_loss(self, weights: Tensor) -> Tensor:
        task = self._task

        def sums(batch: ReadBatch) -> tuple[Tensor, Tensor]:
            _, x, targets = batch
            losses = per_row(task.loss(self._network(x), targets), batch.rows).to(weights)
            sizes = (
                task.sizes(targets) if overrides(task, Task, "sizes") else torch.ones_like(losses)
            )
            return losses.sum(), sizes.sum().to(weights)

        losses, sizes = self.sum_over_batches(weights, sums)
        return (losses / sizes.where(sizes > 0, 1))[:, None]

    def evaluate(
        self, function: Callable[[Batch], Any], weights: Tensor, label_counts: Tensor | None
    ) -> Any:
        def call(batch: ReadBatch) -> Any:
            wanted, x, targets = batch
            with self._network.head_inputs() as head_inputs:
                outputs = self._network(trees.copy(x))
            features = features_by_row(head_inputs[-1], batch.rows, self.objective.problem.x)
            counts = None if label_counts is None else label_counts[wanted.position]
            return function(Batch(x, targets, outputs, features, {}, self._task, lambda: counts))

        return self.sum_over_batches(weights, call)

    def sum_example_gradients(self, function: Callable[[Tensor], Any], weights: Tensor) -> Any:
        with self._evaluating():
            totals = []
            for position, client_weights in enumerate(weights):
                wanted = Wanted(position, self._rows_of(position))
                pieces = self._examples.of_rows(client_weights, self._buffers_of(position), wanted)
                totals.append(_add_up(function(piece.gradients) for piece in pieces))
        return trees.stack(totals)

    def logits_and_loss(self, batch: ReadBatch) -> tuple[Tensor, Tensor]:
        """Run the model on a batch of `sum_over_batches`. The training loss is summed over rows."""
        outputs = self._network(batch.x)
        losses = self._task.training_loss(outputs, trees.copy(batch.targets))
        return logits_of(outputs), per_row(losses, batch.rows).sum()

    def jacobians(self, weights: Tensor, wanted: Wanted, outputs: int) -> Tensor:
        """Return ∂outputs/∂weights at one client's weights, [rows, outputs, parameters]."""
        result = weights.new_empty(len(wanted.rows), outputs, len(weights))
        buffers = self._buffers_of(wanted.position)
        with self._evaluating():
            for output in range(outputs):
                loss = CustomLoss(partial(_one_output, output), self._task, None, {})
                pieces = self._examples.of_rows(weights, buffers, wanted, loss)
                parts = result[:, output].split(self.reader.plan.examples_at_once)
                for part, piece in zip(parts, pieces, strict=True):
                    part.copy_(piece.gradients)
        return result

    def sum_over_batches(
        self, weights: Tensor, call: Callable[[ReadBatch], Any], most_rows: int = 2**31
    ) -> Any:
        totals, most = [], min(most_rows, self.reader.plan.rows_at_once)
        with self._evaluating():
            for position, client_weights in enumerate(weights):
                rows = self._rows_of(position)
                wanted = [
                    Wanted(position, rows[at : at + most]) for at in range(0, len(rows), most)
                ]
                totals.append(_add_up(map(call, self._read(client_weights, wanted))))
        return trees.stack(totals)

    def _read(self, weights: Tensor, wanted: list[Wanted]) -> Iterator[ReadBatch]:
        """Yield one client's batches, each with the model set to that client's weights."""
        for asked, batch in zip(wanted, self.reader.read(wanted, for_training=False), strict=True):
            self._network.bind_copy(weights, self._buffers_of(asked.position))
            yield ReadBatch(asked, *batch)

    @cached_property
    def _examples(self) -> ExampleGradients:
        return ExampleGradients(self.reader, for_training=False)

    def _rows_of(self, position: int) -> np.ndarray:
        work = self.reader.work
        return work.first_rows[position] + np.arange(work.sizes[position])

    def _buffers_of(self, position: int) -> dict[str, Tensor]:
        return {name: rows[position] for name, rows in self.objective.buffers.items()}

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self._network.module.eval()
        try:
            yield
        finally:
            self.objective.rebind()


def _one_output(number: int, batch: Batch) -> Tensor:
    return logits_of(batch.outputs).reshape(1, -1)[:, number]


def _add_up(results: Iterator[Any]) -> Any:
    total = trees.copy(next(results))
    for result in results:
        if trees.describe(result) != trees.describe(total):
            raise UsageError(
                f"The function returned {trees.describe(total)} for one batch, and "
                f"{trees.describe(result)} for another. It must sum over the batch's rows."
            )
        total = map_tree(torch.add, total, result)
    return total
