"""Take whole steps of SGD in compiled code: both passes, the loss and the update."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.task import one_hot
from fedrun.engine.compiled import formats
from fedrun.engine.compiled.formats import Steps, Work
from fedrun.engine.compiled.objective import CompiledObjective
from fedrun.engine.compiled.runner import as_table
from fedrun.engine.gradients.objective import BatchRows
from fedrun.engine.network.standard_loss import StandardLoss

_LOSSES = {
    "cross_entropy": formats.CROSS_ENTROPY,
    "binary_cross_entropy": formats.BINARY_CROSS_ENTROPY,
    "squared_error": formats.SQUARED_ERROR,
}
# Steps are taken in blocks. Signals wait for a block's end, and its inputs may have to be made.
_BLOCK_ROWS, _BLOCK_VALUES = 2**16, 2**22


@dataclass(frozen=True)
class SgdState:
    """A chunk's SGD. It adds `decays` times the weights, and `offset`, to the gradient."""

    weights: Tensor  # [clients, parameters], as are the next three
    velocity: Tensor | None
    offset: Tensor | None  # A single row serves all clients.
    total: Tensor | None  # It gets the weights after each step.
    decays: Tensor  # [clients]
    lr: float
    momentum: float
    is_nesterov: bool


Block = list[list[BatchRows]]  # some steps, each with its batches


class WholeSteps:
    """Trains a chunk's weights in place.

    Set `are_read` if each batch holds its own examples, as one from a Dataset does.
    """

    def __init__(
        self,
        objective: CompiledObjective,
        loss: StandardLoss,
        sgd: SgdState,
        batch_size: int,
        are_read: bool,
    ) -> None:
        self._objective, self._compiled, self._loss = objective, objective.compiled, loss
        self._vectors = self._compiled.vectors(
            weights=sgd.weights, velocity=sgd.velocity, offset=sgd.offset, total=sgd.total
        )
        self._decays, self._shape = sgd.decays.numpy(), (len(sgd.weights), batch_size)
        self._work = Work(
            forward=True,
            loss=_LOSSES[loss.name],
            loss_factor=loss.factor,
            backward=True,
            lr=float(sgd.lr),
            momentum=float(sgd.momentum),
            is_nesterov=sgd.is_nesterov,
        )
        # Otherwise the kernels pick each batch's rows from all of the chunk's.
        self._makes_inputs = are_read or objective.network.inputs.images is not None

    def blocks(self, steps: Iterator[list[BatchRows]]) -> Iterator[Block]:
        rows = (
            _BLOCK_VALUES // self._compiled.chain.input_size if self._makes_inputs else _BLOCK_ROWS
        )
        while block := list(islice(steps, max(1, rows // math.prod(self._shape)))):
            yield block

    def take(self, block: Block) -> float | None:
        """Return the loss, summed over the rows. Or return None, and leave the block to PyTorch.

        That happens if the examples are not as traced, or if a class number is out of range, since
        PyTorch ignores some such rows.
        """
        shape = len(block), *self._shape
        rows, scale = np.zeros(shape, np.int64), np.zeros(shape, self._decays.dtype)
        lengths, keys = np.zeros((2, *shape[:2]), np.int64)
        for at, batch in _places(block):
            rows[at], scale[at], lengths[at[:2]] = (
                batch.host_rows,
                batch.scale.numpy(),
                batch.lengths,
            )
            if batch.host_keys is not None:
                keys[at[:2]] = batch.host_keys[:, 0]
        if self._makes_inputs:
            all_x, all_targets = self._make_examples(block, rows)
        else:
            all_x, all_targets = [self._objective.x], [self._objective.problem.targets]
        if not all(map(self._compiled.fits, all_x)):
            return None
        x, targets = (
            torch.cat(each) if len(each) > 1 else each[0] for each in (all_x, all_targets)
        )

        outputs, unused = self._compiled.chain.output_size, self._compiled.unused
        if self._loss.name == "cross_entropy" and targets.ndim == 1:
            if targets.min() < 0 or targets.max() >= outputs:
                return None
            targets = one_hot(targets, outputs, x.dtype)
        if targets.numel() != len(x) * outputs:
            return None
        steps = Steps(
            as_table(x), as_table(targets.to(x.dtype)), rows, scale, lengths, keys, unused
        )
        return self._compiled.take_steps(self._vectors, steps, self._work, self._decays)

    def _make_examples(self, block: Block, rows: np.ndarray) -> tuple[list[Tensor], list[Tensor]]:
        """Return the inputs and targets of each batch, and number `rows` as if they were joined."""
        all_x: list[Tensor] = []
        all_targets: list[Tensor] = []
        count = 0
        for at, batch in _places(block):
            x, targets = batch.examples or self._objective.load(batch)
            all_x.extend(x)
            all_targets.extend(targets)
            rows[at] = count + np.arange(batch.host_rows.size).reshape(batch.host_rows.shape)
            count += batch.host_rows.size
        return all_x, all_targets


def _places(block: Block) -> Iterator[tuple[tuple, BatchRows]]:
    """Yield each batch with its index into an array of [steps, clients, rows]."""
    for step, batches in enumerate(block):
        for batch in batches:
            yield (step, batch.clients, slice(batch.rows.shape[1])), batch
