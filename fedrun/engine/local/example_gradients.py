"""Compute the gradient of each example, by treating each as a client with a batch of one."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedrun.engine.gradients.custom_loss import CustomLoss
from fedrun.engine.gradients.module import ModuleObjective
from fedrun.engine.gradients.objective import BatchRows, Workspace
from fedrun.engine.gradients.trees import TreeObjective
from fedrun.engine.local.reading import RowReader, Wanted
from fedrun.support.trees import Tree


class Piece(NamedTuple):
    """The results for as many rows as fit in memory at once."""

    losses: Tensor  # [rows]
    gradients: Tensor  # [rows, parameters]; the next piece overwrites them
    targets: list[Tree]  # each row's, if they were read one by one


class ExampleGradients:
    """No example meets another, so this is exact for any model and any loss."""

    def __init__(self, reader: RowReader, for_training: bool) -> None:
        self._reader, self._for_training = reader, for_training
        plan, problem = reader.plan, reader.problem
        self._count = plan.examples_at_once
        buffers = {
            k: rows[:1].expand(self._count, *rows.shape[1:]) for k, rows in problem.buffers.items()
        }
        kind = TreeObjective if plan.takes_trees else ModuleObjective
        self._objective = kind(replace(problem, buffers=buffers, workspace=Workspace(), form=None))
        self._gradients = problem.workspace.vectors("examples", self._count, problem.weights)

    def of_rows(
        self,
        weights: Tensor,
        buffers: dict[str, Tensor],
        wanted: Wanted,
        loss: CustomLoss | None = None,
    ) -> Iterator[Piece]:
        """Yield the gradients of one client's rows at its weights, piece by piece."""
        reader, objective = self._reader, self._objective
        inputs = objective.network.inputs
        rows = wanted.rows[:, None]
        keys = None if wanted.keys is None else wanted.keys[:, None]
        loaded = None
        if reader.plan.loader or (self._for_training and reader.changers):
            singles = [
                Wanted(wanted.position, rows[row], None if keys is None else keys[row])
                for row in range(len(rows))
            ]
            loaded = reader.read(singles, self._for_training)
        objective.network.module.train(self._for_training)
        for start in range(0, len(rows), self._count):
            piece = slice(start, start + self._count)
            count = len(rows[piece])
            ones = inputs.upload(np.ones((count, 1)), inputs.dtype)
            examples = list(islice(loaded, count)) if loaded else []
            x, targets = [example[0] for example in examples], [example[1] for example in examples]
            batch = BatchRows(
                clients=slice(0, count),
                rows=inputs.upload(rows[piece]),
                host_rows=rows[piece],
                keys=None if keys is None else inputs.upload(keys[piece]),
                mask=ones,
                scale=ones,
                custom_loss=loss.for_examples(count) if loss else None,
                examples=(x, targets) if examples else None,
            )
            for name, buffer in objective.buffers.items():
                buffer.copy_(buffers[name])
            out = self._gradients[:count]
            losses, _ = objective.gradient(weights.expand(count, -1), batch, out, fill=True)
            yield Piece(losses[:, 0], out, targets)
