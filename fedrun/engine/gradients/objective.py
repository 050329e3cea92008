"""The gradient of some clients' losses: what all models share, and the linear one's closed form."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from fedrun.data.examples import Examples
from fedrun.engine.local.batches import Batch
from fedrun.engine.network.network import Network
from fedrun.engine.state import Named, State
from fedrun.tasks import Task


class Objective(ABC):
    """Holds the examples of a chunk of clients on the device for one round."""

    def __init__(self, network: Network, task: Task, examples: Examples, start: Tensor) -> None:
        self.network, self.task, self.start = network, task, start
        self.buffers: Named = {}  # [clients, ...]
        self._targets = network.inputs.targets(examples.y)

    @abstractmethod
    def gradient(self, weights: Tensor, batch: Batch, out: Tensor) -> Tensor:
        """Take the gradients at `weights`, for `operands` to give, and return each row's loss."""

    def descend_directly(self, lr: float, decay: float) -> None:
        """Take a plain SGD step for any tensors that can do without a stored gradient."""
        return

    def operands(self, buffers: Sequence[Tensor], flat: bool) -> list[list[Tensor]]:
        """Weights, gradients and momenta as matching lists. If `flat`, gradients are in `out`."""
        return [[buffer] for buffer in buffers]

    def weighted_sum(self, shares: Tensor, vectors: Tensor, total: Tensor | None) -> Tensor:
        """`total` plus the clients' vectors times their shares, in the model's own coordinates."""
        if total is None:
            return shares @ vectors if len(shares) > 1 else shares * vectors[0]
        return (
            total.addmv_(vectors.T, shares)
            if len(shares) > 1
            else total.addcmul_(vectors[0], shares)
        )

    def _loss_and_errors(
        self, outputs: Tensor, targets: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        errors = self.task.gradient(outputs, targets).mul_(scale.unsqueeze(2))
        return self.task.loss(outputs, targets), errors


def gather(table: Tensor, batch: Batch) -> Tensor:
    """The batch's rows of a [rows, columns] table, as [clients, rows, columns]."""
    return F.embedding(batch.rows, table)


class DenseObjective(Objective):
    """In the model's own coordinates. Sparse features are made dense one batch at a time."""

    def __init__(self, network: Network, task: Task, examples: Examples, state: State) -> None:
        super().__init__(network, task, examples, state.weights)
        self._x = examples.x if sparse.issparse(examples.x) else network.inputs.stored(examples.x)

    def _features(self, batch: Batch) -> Tensor:
        inputs = self.network.inputs
        if isinstance(self._x, Tensor):
            stored = self._x.index_select(0, batch.rows.flatten())
        else:
            stored = inputs.stored(self._x[batch.host_rows.ravel()])
        x = inputs.features(stored, None if batch.keys is None else batch.keys.flatten())
        return x.view(*batch.rows.shape, *x.shape[1:])


class LinearObjective(DenseObjective):
    """The flat weights are a [features, outputs] matrix, with the bias as one more feature."""

    def gradient(self, weights: Tensor, batch: Batch, out: Tensor) -> Tensor:
        x = self._features(batch).flatten(2)
        shape = len(x), -1, self.network.inputs.outputs
        matrices = weights.view(shape)
        if matrices.shape[1] > x.shape[2]:
            x = F.pad(x, (0, 1), value=1)
        losses, errors = self._loss_and_errors(
            x.bmm(matrices), gather(self._targets, batch), batch.scale
        )
        torch.bmm(x.mT, errors, out=out.view(shape))
        return losses
