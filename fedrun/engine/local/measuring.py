"""Compute sums over each client's training rows, without training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.batch import Batch
from fedrun.contracts.task import Task, per_row
from fedrun.engine.gradients.objective import Objective
from fedrun.engine.gradients.trees import features_by_row
from fedrun.engine.local.example_gradients import ExampleGradients
from fedrun.engine.local.reading import RowReader, Wanted
from fedrun.engine.network.kronecker import kronecker_sums
from fedrun.errors import UsageError
from fedrun.parts.hooks import overrides
from fedrun.support import trees
from fedrun.support.private_torch import map_tree
from fedrun.support.trees import Tree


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

        def sums(_position: int, x: Tree, targets: Tree, rows: int) -> tuple[Tensor, Tensor]:
            losses = per_row(task.loss(self._network(x), targets), rows).to(weights)
            sizes = (
                task.sizes(targets) if overrides(task, Task, "sizes") else torch.ones_like(losses)
            )
            return losses.sum(), sizes.sum().to(weights)

        losses, sizes = self._sum_over_batches(weights, sums)
        return (losses / sizes.where(sizes > 0, 1))[:, None]

    def evaluate(
        self, function: Callable[[Batch], Any], weights: Tensor, label_counts: Tensor | None
    ) -> Any:
        def call(position: int, x: Tree, targets: Tree, rows: int) -> Any:
            with self._network.head_inputs() as head_inputs:
                outputs = self._network(trees.copy(x))
            features = features_by_row(head_inputs[-1], rows, self.objective.problem.x)
            counts = None if label_counts is None else label_counts[position]
            return function(Batch(x, targets, outputs, features, {}, self._task, lambda: counts))

        return self._sum_over_batches(weights, call)

    def kronecker_factors(self, weights: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        def sums(_position: int, x: Tree, targets: Tree, rows: int) -> Any:
            def total_loss() -> Tensor:
                return per_row(self._task.loss(self._network(x), targets), rows).sum()

            return kronecker_sums(self._network.module, total_loss, rows)

        sizes = self._network.inputs.upload(self.reader.work.sizes, weights.dtype)[:, None, None]
        return trees.map_tensors(lambda sums: sums / sizes, self._sum_over_batches(weights, sums))

    def sum_example_gradients(self, function: Callable[[Tensor], Any], weights: Tensor) -> Any:
        with self._evaluating():
            examples, totals = ExampleGradients(self.reader, for_training=False), []
            for position, client_weights in enumerate(weights):
                wanted = Wanted(position, self._rows_of(position))
                pieces = examples.of_rows(client_weights, self._buffers_of(position), wanted)
                totals.append(_add_up(function(piece.gradients) for piece in pieces))
        return trees.stack(totals)

    def _sum_over_batches(
        self, weights: Tensor, call: Callable[[int, Tree, Tree, int], Any]
    ) -> Any:
        totals, most = [], self.reader.plan.rows_at_once
        with self._evaluating():
            for position, client_weights in enumerate(weights):
                self._network.bind_copy(client_weights, self._buffers_of(position))
                rows = self._rows_of(position)
                wanted = [
                    Wanted(position, rows[at : at + most]) for at in range(0, len(rows), most)
                ]
                batches = zip(self.reader.read(wanted, for_training=False), wanted, strict=True)
                results = (call(position, *batch, len(asked.rows)) for batch, asked in batches)
                totals.append(_add_up(results))
        return trees.stack(totals)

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
