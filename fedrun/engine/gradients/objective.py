"""The gradient of some clients' losses: what all ways of taking it share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.contracts.task import Task
from fedrun.data.examples import Matrix
from fedrun.engine.gradients.own_loss import OwnLoss
from fedrun.engine.network.network import Network


class BatchRows(NamedTuple):
    """One batch each for some neighbouring clients. The rest are all [clients, rows]."""

    part: slice
    rows: Tensor  # into the clients' examples, taken one client after another
    host_rows: np.ndarray
    keys: Tensor | None  # a random whole number per row, for augmentation and dropout
    real: Tensor  # 0 where a row only pads a shorter batch, else 1
    scale: Tensor  # each row's weight in the gradient

    @staticmethod
    def joined(batches: list["BatchRows"]) -> "BatchRows":
        """The same clients' batches, one after another."""
        parts, rows, host_rows, keys, real, scale = zip(*batches, strict=True)
        return BatchRows(
            parts[0],
            torch.cat(rows, 1),
            np.concatenate(host_rows, 1),
            None if keys[0] is None else torch.cat(keys, 1),
            torch.cat(real, 1),
            torch.cat(scale, 1),
        )

    def of(self, table: Tensor) -> Tensor:
        """These rows of a [rows, columns] table, as [clients, rows, columns]."""
        return torch.embedding(table, self.rows)


class Product(NamedTuple):
    """A wide layer's gradient as its two thin factors, with room for their product."""

    left: Tensor
    right: Tensor
    room: Tensor

    def computed(self) -> Tensor:
        return torch.mm(self.left, self.right, out=self.room)


Pieces = dict[int, Tensor | Product]  # by the tensor's place in the layout


class Gradient(NamedTuple):
    losses: Tensor  # the task's, [clients, rows]
    pieces: Pieces | None = None  # for a client alone: just the tensors that the loss depends on


@dataclass(frozen=True)
class Problem:
    """What a chunk of clients trains on, with their rows one client after another."""

    network: Network
    task: Task
    x: Matrix
    targets: Tensor
    sizes: np.ndarray  # rows
    weights: Tensor  # θ
    buffers: Named  # each client's, as the round begins; [clients, ...]


class Objective(ABC):
    """Holds a problem on the device for one round."""

    def __init__(self, problem: Problem, start: Tensor) -> None:
        self.problem, self.network = problem, problem.network
        self.start = start  # θ, in the coordinates that the clients train in
        self.buffers: Named = {}  # as training changes them

    @abstractmethod
    def gradient(
        self, weights: Tensor, batch: BatchRows, out: Tensor, own_loss: OwnLoss | None = None
    ) -> Gradient:
        """Fill `out` with the gradients at `weights`. Both have a row per client of the batch."""

    def loose_gradient(
        self, weights: Tensor, batch: BatchRows, out: Tensor, own_loss: OwnLoss | None = None
    ) -> Gradient:
        """The same, but where it gives pieces, they may lie outside `out`, which saves a copy."""
        return self.gradient(weights, batch, out, own_loss)

    def weighted_sum(self, shares: Tensor, vectors: Tensor, total: Tensor | None) -> Tensor:
        """`total` plus the clients' vectors times their shares, in the model's own coordinates."""
        return weighted_sum(shares, vectors, total)

    def lifted(self, vector: Tensor, client: int) -> Tensor:
        """One client's vector in the model's own coordinates."""
        return vector

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A copy that the caller may change. The task's own tensor may be expanded or shared."""
        losses = self.problem.task.loss(outputs.flatten(0, 1), targets.flatten(0, 1))
        return losses.reshape(outputs.shape[:2]).clone()

    def _errors(self, outputs: Tensor, targets: Tensor, scale: Tensor) -> Tensor:
        """The gradient of the batches' losses with respect to the outputs."""
        errors = self.problem.task.gradient(outputs.flatten(0, 1), targets.flatten(0, 1))
        scale = scale.view(*scale.shape, *[1] * (errors.ndim - 1))
        errors = errors.reshape(outputs.shape)
        is_expanded = 0 in errors.stride()
        return errors * scale if is_expanded else errors.mul_(scale)


class DenseObjective(Objective):
    """In the model's own coordinates. Sparse features are made dense one batch at a time."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, problem.weights)
        is_sparse = sparse.issparse(problem.x)
        self._x = problem.x if is_sparse else problem.network.inputs.stored(problem.x)

    def _inputs(self, batch: BatchRows) -> Tensor:
        inputs = self.network.inputs
        if isinstance(self._x, Tensor):
            stored = self._x.index_select(0, batch.rows.flatten())
        else:
            stored = inputs.stored(self._x[batch.host_rows.ravel()])
        x = inputs.features(stored, None if batch.keys is None else batch.keys.flatten())
        return x.view(*batch.rows.shape, *x.shape[1:])


def weighted_sum(shares: Tensor, vectors: Tensor, total: Tensor | None) -> Tensor:
    if len(shares) == 1:
        return shares * vectors[0] if total is None else total.addcmul_(vectors[0], shares)
    return shares @ vectors if total is None else total.addmv_(vectors.T, shares)
