"""Read examples one client's batch at a time: from a Dataset, or to let a part change them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.part import RawBatch, StatefulPart
from fedrun.data.streaming.items import ItemBatch, Request
from fedrun.engine.gradients.custom_loss import CustomLoss
from fedrun.engine.gradients.objective import BatchRows, Problem
from fedrun.engine.local.batches import Batches, ChunkWork, Relabel
from fedrun.engine.local.plan import Plan
from fedrun.errors import UsageError
from fedrun.support import seeds, trees
from fedrun.support.trees import Tree
from fedrun.support.usercode import seed_user_code


class Wanted(NamedTuple):
    """Some rows of one client."""

    position: int  # the client's, in the chunk
    rows: np.ndarray  # indices into `Problem.x`
    keys: np.ndarray | None = None  # They seed the augmentation. Without them, there is none.


@dataclass
class RowReader:
    """Turns row indices of a chunk into the model's inputs and the task's targets."""

    plan: Plan
    problem: Problem
    work: ChunkWork
    relabel: Relabel | None
    changers: Sequence[StatefulPart]  # the parts that define `change_batch`

    def __post_init__(self) -> None:
        self._unread = 0  # the number of batches that the loader is reading ahead

    def read(self, batches: list[Wanted], for_training: bool) -> Iterator[tuple[Tree, Tree]]:
        """Yield each batch's inputs and targets. Parts change only the batches for training."""
        inputs = self.plan.network.inputs
        items = self._read_items(batches) if self.plan.loader else None
        for wanted in batches:
            if items:
                x, labels = inputs.upload_tree(next(items)[:2])
            else:
                x, labels = self._select(wanted.rows), None
            targets = self._targets(wanted, labels)
            keys = None if wanted.keys is None else inputs.upload(wanted.keys)
            if for_training and self.changers:
                x, targets = self._change(inputs.unstandardized(x, keys), targets, wanted)
                yield inputs.standardize(x), targets
            else:
                yield inputs.features(x, keys), targets

    def _read_items(self, batches: list[Wanted]) -> Iterator[ItemBatch]:
        requests = [Request(self.problem.x.numbers[rows], keys) for _, rows, keys in batches]
        if self._unread or not self.plan.loader:  # The loader can follow one list only.
            yield from map(self.problem.x.reader.read, requests)
            return
        self._unread = len(requests)
        for batch in self.plan.loader.batches(requests):
            self._unread -= 1
            yield batch

    def _select(self, rows: np.ndarray) -> Tensor:
        x, inputs = self.problem.x, self.plan.network.inputs
        return inputs.upload_rows(x[inputs.upload(rows) if isinstance(x, Tensor) else rows])

    def _targets(self, wanted: Wanted, labels: Tree) -> Tree:
        network = self.plan.network
        if self.problem.targets is not None:
            return self.problem.targets[network.inputs.upload(wanted.rows)]
        targets = network.targets(labels)
        if self.relabel is None:
            return targets
        client, size = self.work.ids[wanted.position], len(wanted.rows)
        return self.relabel(targets, ChunkWork(self.work.round, [client], np.array([size])))

    def _change(self, x: Tree, targets: Tree, wanted: Wanted) -> tuple[Tree, Tree]:
        client, rng = self.work.ids[wanted.position], self._rngs[wanted.position]
        rows = wanted.rows - self.work.first_rows[wanted.position]
        settings = self.plan.settings
        if settings.runs_foreign_code:  # Then the global generators do not depend on the chunk.
            seed_user_code(settings, "change_batch", int(rng.integers(2**31)))
        for part in self.changers:
            before = trees.describe((x, targets))
            changed = part.change_batch(RawBatch(x, targets, rows, client, self.work.round, rng))
            if (after := trees.describe(changed)) != before:
                raise UsageError(
                    f"{type(part).__name__}.change_batch must return inputs and targets of the "
                    f"shapes and types that it got, {before}, and it returned {after}."
                )
            x, targets = changed
        return x, targets

    @cached_property
    def _rngs(self) -> list[np.random.Generator]:
        seed, work = self.plan.settings.seed, self.work
        return [seeds.generator(seed, "change_batch", work.round, client) for client in work.ids]


@dataclass
class ReadBatches(Batches):
    """Draws the same rows as `Batches`, and gives each batch its inputs and targets."""

    reader: RowReader
    count_examples: Callable[[Tensor], Tensor] | None  # `Task.sizes`, for a Dataset's targets

    def epoch(self, padded: bool, loss: CustomLoss | None = None) -> Iterator[list[BatchRows]]:
        steps = list(super().epoch(False, loss))  # Padding would be read and changed too.
        return self._read_steps(steps, is_counted=True)

    def first_batches(self, padded: bool) -> list[BatchRows]:
        return next(self._read_steps([next(super().epoch(False))], is_counted=False))

    def second_batches(self, step: int) -> list[BatchRows]:
        return next(self._read_steps([super().second_batches(step)], is_counted=False))

    def _read_steps(
        self, steps: list[list[BatchRows]], is_counted: bool
    ) -> Iterator[list[BatchRows]]:
        wanted = [
            Wanted(batch.clients.start + row, rows, batch.host_keys[row] if self.keyed else None)
            for step in steps
            for batch in step
            for row, rows in enumerate(batch.host_rows)
        ]
        loaded = self.reader.read(wanted, for_training=True)
        for step in steps:
            yield [self._with_examples(batch, loaded, is_counted) for batch in step]

    def _with_examples(
        self, batch: BatchRows, loaded: Iterator[tuple[Tree, Tree]], is_counted: bool
    ) -> BatchRows:
        x, targets = zip(*(next(loaded) for _ in batch.host_rows), strict=True)
        batch = batch._replace(examples=(list(x), list(targets)))
        if self.count_examples is None:
            return batch
        # Count the examples as the task does. Until it was read, each row counted as one.
        sizes = torch.stack([*map(self.count_examples, targets)]).sum(1, keepdim=True)
        if is_counted:
            self.examples += sizes.sum().item() - batch.host_rows.size
        if self.settings.client.reduction == "sum":
            return batch
        mean_size = sizes.to(batch.scale) / batch.rows.shape[1]
        return batch._replace(scale=batch.scale / mean_size.where(sizes > 0, 1))
