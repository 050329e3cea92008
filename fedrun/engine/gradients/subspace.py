"""A linear model trained in the span of each client's own rows.

Every gradient of a linear model is a combination of the client's rows X, so its weights stay at
W = W₀ + QᵀZ, where the rows of Q are an orthonormal basis of X's. With XXᵀ = LLᵀ, one such basis
is Q = L⁻¹X, and the outputs are XW₀ + LZ. So the client trains a small linear model Z on the
inputs L, from zero, with every norm and inner product unchanged. Q itself is never formed.
"""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fedrun.data.examples import Examples, Matrix
from fedrun.engine.gradients.objective import Objective, gather
from fedrun.engine.local.batches import Batch
from fedrun.engine.network.inputs import SparseRows
from fedrun.engine.network.network import Network
from fedrun.engine.state import State
from fedrun.tasks import Task

# Lets rows that repeat or depend on others be factored without pivoting. It acts like one more
# feature per row, a millionth of the row's length, and so moves outputs by about 1e-12.
_JITTER = 1e-12


class SubspaceObjective(Objective):
    def __init__(
        self, network: Network, task: Task, examples: Examples, state: State, sizes: np.ndarray
    ) -> None:
        inputs = network.inputs
        rank = max(2, int(sizes[0]))  # at least 2, or a vector would look like a scalar
        super().__init__(network, task, examples, state.weights.new_zeros(rank * inputs.outputs))
        is_real = np.arange(rank) < sizes[:, None]
        self._places = inputs.upload(np.flatnonzero(is_real))  # of the rows in [clients × rank]

        x, matrix = examples.x, state.weights.view(-1, inputs.outputs)
        self._rows: Tensor | SparseRows  # X if it is dense; else Xᵀ, with the bias's row of ones
        if sparse.issparse(x):
            self._has_bias = len(matrix) > x.shape[1]
            self._offsets = inputs.sparse(x) @ matrix
            with_bias = [x.T.tocsr(), sparse.csr_array(np.ones((int(self._has_bias), x.shape[0])))]
            self._rows = inputs.sparse(sparse.vstack(with_bias, format="csr"))
            gram = inputs.upload(_sparse_gram(x, sizes, is_real))
        else:
            self._rows = rows = inputs.features(inputs.stored(x)).flatten(1)
            self._has_bias = len(matrix) > rows.shape[1]
            # BLAS is twice as fast on such thin products with the small matrix transposed.
            self._offsets = rows @ matrix[: rows.shape[1]].T.contiguous().T
            gram = self._dense_gram(rows, *is_real.shape)
        if self._has_bias:
            self._offsets += matrix[-1]
            ones = inputs.upload(is_real, torch.float64)
            gram.addcmul_(ones[:, :, None], ones[:, None, :])

        diagonal = gram.diagonal(dim1=1, dim2=2)
        is_empty = diagonal == 0
        diagonal.mul_(1 + _JITTER).add_(is_empty)
        factor, failure = torch.linalg.cholesky_ex(gram)
        # Asking whether it failed would wait for the device; a NaN ends the run just as surely.
        self._factor = factor.to(inputs.dtype).masked_fill_(failure[:, None, None] != 0, torch.nan)
        self._inputs = (self._factor * ~is_empty[:, :, None]).reshape(-1, rank)[self._places]

    def gradient(self, weights: Tensor, batch: Batch, out: Tensor) -> Tensor:
        x = gather(self._inputs, batch)
        shape = len(x), x.shape[2], -1
        outputs = gather(self._offsets, batch).baddbmm_(x, weights.view(shape))
        losses, errors = self._loss_and_errors(outputs, gather(self._targets, batch), batch.scale)
        torch.bmm(x.mT, errors, out=out.view(shape))
        return losses

    def weighted_sum(self, shares: Tensor, vectors: Tensor, total: Tensor | None) -> Tensor:
        """QᵀZ = XᵀL⁻ᵀZ, for all the clients in one product."""
        z = (vectors * shares[:, None]).view(*self._factor.shape[:2], -1)
        per_row = torch.linalg.solve_triangular(self._factor, z.mT, upper=False, left=False).mT
        per_row = per_row.flatten(0, 1).index_select(0, self._places)
        if isinstance(self._rows, SparseRows):
            lifted = (self._rows @ per_row).flatten()
        else:
            bias = [per_row.sum(0, keepdim=True)] * self._has_bias
            lifted = torch.cat([(per_row.T @ self._rows).T, *bias]).flatten()
        return lifted if total is None else total.add_(lifted)

    def _dense_gram(self, rows: Tensor, clients: int, rank: int) -> Tensor:
        if len(rows) < clients * rank:
            rows = rows.new_zeros(clients * rank, rows.shape[1]).index_copy_(0, self._places, rows)
        # In float64, because a Gram matrix squares the rows' condition number.
        at_once = 4 if rows.is_cpu else clients  # few enough for the copy to stay in the cache
        blocks = map(Tensor.double, rows.view(clients, rank, -1).split(at_once))
        return torch.cat([block @ block.mT for block in blocks])


def _sparse_gram(x: Matrix, sizes: np.ndarray, is_real: np.ndarray) -> np.ndarray:
    """Each client's XXᵀ in one product, by giving every client columns of its own."""
    owner = np.repeat(np.arange(len(sizes)), sizes)
    shifted = x.indices + np.repeat(owner * x.shape[1], np.diff(x.indptr))
    apart = sparse.csr_array((x.data, shifted, x.indptr), (len(owner), len(sizes) * x.shape[1]))
    right = apart.T.tocsr()
    within_client = np.nonzero(is_real)[1][right.indices]
    right = sparse.csr_array(
        (right.data, within_client, right.indptr), (right.shape[0], is_real.shape[1])
    )
    gram = np.zeros((*is_real.shape, is_real.shape[1]))
    gram[is_real] = (apart @ right).toarray()
    return gram
