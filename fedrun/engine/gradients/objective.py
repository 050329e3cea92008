"""The base class and the types that all ways of computing the clients' gradients share."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.contracts.task import Task
from fedrun.data.examples import Matrix
from fedrun.engine.gradients.custom_loss import CustomLoss
from fedrun.engine.gradients.graphs import GraphCache
from fedrun.engine.network.chain import Chain
from fedrun.engine.network.network import Network
from fedrun.engine.network.trace import Form
from fedrun.support.trees import Tree


class BatchRows(NamedTuple):
    """Holds one batch per client for a slice of a chunk. All arrays are [clients, rows]."""

    clients: slice  # the clients' positions in the chunk
    rows: Tensor  # indices into `Problem.x` and `Problem.targets`
    host_rows: np.ndarray  # the same indices, in NumPy
    keys: Tensor | None  # a random integer for each row, which seeds augmentation and dropout
    mask: Tensor  # 0 where a row only pads a shorter batch, else 1
    scale: Tensor  # each row's weight in the gradient
    custom_loss: CustomLoss | None = None  # what to minimise instead of the task's loss
    host_keys: Any = None  # the keys, in NumPy
    lengths: Any = None  # each client's number of rows without padding, in NumPy
    # Each client's inputs and targets, if they come from a Dataset or a part has changed them.
    examples: tuple[list[Tree], list[Tree]] | None = None
    # It maps the norm of each row's gradient to a factor on it. See `Objective.weighs_examples`.
    weigh: Callable[[Tensor], Tensor] | None = None

    @property
    def dropout_keys(self) -> Tensor:
        """A key for each client. A model without dropout reads none, so any number serves."""
        return (self.rows if self.keys is None else self.keys)[:, 0]

    def select(self, table: Tensor) -> Tensor:
        """Return the batch's rows of a [rows, ...] table, as [clients, rows, ...]."""
        return torch.embedding(table, self.rows) if table.ndim == 2 else table[self.rows]


class Product(NamedTuple):
    """A large linear layer's gradient, kept as two factors until `left @ right` is needed."""

    left: Tensor
    right: Tensor
    out: Tensor  # the memory for the product

    def compute(self) -> Tensor:
        return torch.mm(self.left, self.right, out=self.out)


# One client's gradients by the parameter's index in the layout. Unused parameters have no entry.
ByParameter = dict[int, Tensor | Product]
# The task's losses, [clients, rows], and the gradients by parameter if autograd ran on one client.
StepResult = tuple[Tensor, ByParameter | None]


class Workspace:
    """Reuses named tensors, because allocating is slow and CUDA graphs need fixed addresses."""

    def __init__(self) -> None:
        self._vectors: Named = {}
        self._buffers: dict[str, Named] = defaultdict(dict)
        self.graphs = GraphCache()  # They use this memory, so they are dropped if it must grow.

    def vectors(self, purpose: str, clients: int, like: Tensor) -> Tensor:
        """Return uninitialised memory for one vector per client, each the size of `like`."""
        needed = clients * len(like)
        if len(self._vectors.get(purpose, ())) < needed:
            self._vectors[purpose] = like.new_empty(needed)
            self.graphs = GraphCache()
        return self._vectors[purpose][:needed].view(clients, -1)

    def buffers(self, purpose: str, like: Named) -> Named:
        """Return uninitialised tensors with the shapes of the buffers `like`, [clients, ...]."""
        memory = self._buffers[purpose]
        for name, buffer in like.items():
            if len(memory.get(name, ())) < len(buffer):
                memory[name] = buffer.new_empty(buffer.shape)
                self.graphs = GraphCache()
        return {name: memory[name][: len(buffer)] for name, buffer in like.items()}


@dataclass(frozen=True)
class Problem:
    network: Network
    task: Task
    x: Matrix  # the rows of all clients, one client after another
    targets: Any  # of those rows; None if each batch brings its targets
    sizes: np.ndarray  # each client's number of rows
    weights: Tensor  # θ, the global weights
    buffers: Named  # each client's buffers at the start of the round, [clients, ...]
    workspace: Workspace  # memory that is reused from one chunk to the next
    form: Form | None = None  # what the model computes; None if it must run as it is written

    @property
    def chain(self) -> Chain:
        """The model's layers, for the objectives that are chosen only if it is a chain."""
        assert self.form and self.form.chain
        return self.form.chain


class Objective(ABC):
    """Holds a chunk's model and data on the device for one round, and computes batch gradients."""

    weighs_examples = False  # whether `gradient` follows `BatchRows.weigh`, in closed form

    def __init__(self, problem: Problem) -> None:
        self.problem, self.network = problem, problem.network
        self.start = problem.weights  # θ, in the coordinates that the clients train in
        self.buffers: Named = {}  # the clients' current buffers, which training changes

    @abstractmethod
    def gradient(self, weights: Tensor, batch: BatchRows, out: Tensor, fill: bool) -> StepResult:
        """Write the gradients at `weights` to `out`. Both have a row per client of the batch.

        If `fill` is false, the gradients may be returned in a dict instead, one per parameter.
        """

    def weighted_sum(self, shares: Tensor, vectors: Tensor, total: Tensor | None) -> Tensor:
        """Add the clients' vectors, times their shares, to `total` in the model's coordinates."""
        return weighted_sum(shares, vectors, total)

    def rebind(self) -> None:  # noqa: B027
        """Make ready to train again, after other code has run the module."""

    def to_model_space(self, vector: Tensor, client: int) -> Tensor:
        """Convert a vector from the coordinates that this client trains in to the model's."""
        return vector

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return a copy of each row's loss, since the task's tensor may be unsafe to modify."""
        losses = self.problem.task.loss(outputs.flatten(0, 1), targets.flatten(0, 1))
        return losses.reshape(outputs.shape[:2]).clone()

    def _errors(self, outputs: Tensor, targets: Tensor, scale: Tensor) -> Tensor:
        """Return the gradient of each client's batch loss with respect to the model's outputs."""
        errors = self.problem.task.gradient(outputs.flatten(0, 1), targets.flatten(0, 1))
        scale = scale.view(*scale.shape, *[1] * (errors.ndim - 1))
        errors = errors.reshape(outputs.shape)
        is_expanded = 0 in errors.stride()
        return errors * scale if is_expanded else errors.mul_(scale)

    @cached_property
    def x(self) -> Matrix:
        """The rows on the device. Sparse rows stay on the host, and `load` makes them dense."""
        x = self.problem.x
        return x if sparse.issparse(x) else self.network.inputs.upload_rows(x)

    def load(self, batch: BatchRows) -> tuple[Tensor, Tensor]:
        """Return the batch's model inputs and targets, each [clients, rows, ...]."""
        if batch.examples:
            return torch.stack(batch.examples[0]), torch.stack(batch.examples[1])
        inputs = self.network.inputs
        if isinstance(self.x, Tensor):
            stored = self.x.index_select(0, batch.rows.flatten())
        else:
            stored = inputs.upload_rows(self.x[batch.host_rows.ravel()])
        x = inputs.features(stored, None if batch.keys is None else batch.keys.flatten())
        return x.view(*batch.rows.shape, *x.shape[1:]), batch.select(self.problem.targets)


def weighted_sum(shares: Tensor, vectors: Tensor, total: Tensor | None) -> Tensor:
    """Return `shares @ vectors`. If `total` is given, add the sum to `total` in place."""
    if len(shares) == 1:
        return shares * vectors[0] if total is None else total.addcmul_(vectors[0], shares)
    return shares @ vectors if total is None else total.addmv_(vectors.T, shares)
