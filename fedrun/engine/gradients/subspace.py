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

from fedrun.data.examples import Matrix, offsets_of
from fedrun.engine.gradients.objective import BatchRows, Gradient, Objective, Problem
from fedrun.engine.gradients.own_loss import OwnLoss
from fedrun.engine.network.inputs import SparseRows

# Lets rows that repeat or depend on others be factored without pivoting. It acts like one more
# feature per row, a millionth of the row's length, and so moves outputs by about 1e-12.
_JITTER = 1e-12
# If this much of each row lies outside the span of those before it, float32 will do for XXᵀ.
_INDEPENDENT = 0.1


class SubspaceObjective(Objective):
    def __init__(self, problem: Problem) -> None:
        inputs, sizes, x = problem.network.inputs, problem.sizes, problem.x
        rank = max(2, int(sizes[0]))  # at least 2, or a vector would look like a scalar
        super().__init__(problem, problem.weights.new_zeros(rank * inputs.outputs))
        is_real = np.arange(rank) < sizes[:, None]
        self._places = inputs.upload(np.flatnonzero(is_real))  # of the rows in [clients × rank]
        self._ones = inputs.upload(is_real, torch.float64)  # the bias's feature

        matrix = problem.weights.view(-1, inputs.outputs)
        self._has_bias = problem.network.module.bias is not None
        self._rows: Tensor | SparseRows  # X if it is dense, else Xᵀ
        if sparse.issparse(x):
            self._offsets = inputs.sparse(x) @ matrix
            self._rows = self._transposed(x)
            factor, is_empty = self._factored(inputs.upload(_sparse_gram(x, sizes, is_real)))
        else:
            self._rows = rows = inputs.features(inputs.stored(x)).flatten(1)
            # BLAS is twice as fast on such thin products with the small matrix transposed.
            self._offsets = rows @ matrix[: rows.shape[1]].T.contiguous().T
            factor, is_empty = self._dense_factor(rows, *is_real.shape)
        if self._has_bias:
            self._offsets += matrix[-1]
        self._factor = factor.to(inputs.dtype)
        self._inputs = (self._factor * ~is_empty[:, :, None]).reshape(-1, rank)[self._places]

    def gradient(
        self, weights: Tensor, batch: BatchRows, out: Tensor, own_loss: OwnLoss | None = None
    ) -> Gradient:
        x, targets = batch.of(self._inputs), batch.of(self.problem.targets)
        shape = len(x), x.shape[2], -1
        outputs = batch.of(self._offsets).baddbmm_(x, weights.view(shape))
        torch.bmm(x.mT, self._errors(outputs, targets, batch.scale), out=out.view(shape))
        return Gradient(self._losses(outputs, targets))

    def weighted_sum(self, shares: Tensor, vectors: Tensor, total: Tensor | None) -> Tensor:
        """For all the clients in one product."""
        per_row = _per_row(self._factor, vectors * shares[:, None]).flatten(0, 1)
        lifted = self._combined(self._rows, per_row.index_select(0, self._places))
        return lifted if total is None else total.add_(lifted)

    def lifted(self, vector: Tensor, client: int) -> Tensor:
        first, end = offsets_of(self.problem.sizes)[client : client + 2]
        per_row = _per_row(self._factor[client, None], vector)[0, : end - first].contiguous()
        if isinstance(self._rows, SparseRows):
            return self._combined(self._transposed(self.problem.x[first:end]), per_row)
        return self._combined(self._rows[first:end], per_row)

    def _combined(self, rows: Tensor | SparseRows, per_row: Tensor) -> Tensor:
        """Xᵀ times the rows' coefficients, as flat weights."""
        if isinstance(rows, SparseRows):
            return (rows @ per_row).flatten()
        weights = (per_row.T @ rows).T
        bias = [per_row.sum(0, keepdim=True)] if self._has_bias else []
        return torch.cat([weights, *bias]).flatten()

    def _transposed(self, x: Matrix) -> SparseRows:
        """With a row of ones for the bias."""
        ones = sparse.csr_array(np.ones((int(self._has_bias), x.shape[0])))
        return self.network.inputs.sparse(sparse.vstack([x.T.tocsr(), ones], format="csr"))

    def _dense_factor(self, rows: Tensor, clients: int, rank: int) -> tuple[Tensor, Tensor]:
        if len(rows) < clients * rank:
            rows = rows.new_zeros(clients * rank, rows.shape[1]).index_copy_(0, self._places, rows)
        by_client = rows.view(clients, rank, -1)
        if rows.is_cpu:  # A GPU would have to be waited for.
            gram = (by_client @ by_client.mT).double()
            factor, is_empty = self._factored(gram)
            new_parts = factor.diagonal(dim1=1, dim2=2) / gram.diagonal(dim1=1, dim2=2).sqrt()
            if rows.dtype == torch.float64 or (new_parts > _INDEPENDENT).all():
                return factor, is_empty
        # In float64, because a Gram matrix squares the rows' condition number.
        at_once = 4 if rows.is_cpu else clients  # few enough for the copy to stay in the cache
        blocks = map(Tensor.double, by_client.split(at_once))
        return self._factored(torch.cat([block @ block.mT for block in blocks]))

    def _factored(self, gram: Tensor) -> tuple[Tensor, Tensor]:
        """L, and which of the [clients, rank] rows are empty. Makes `gram` equal LLᵀ."""
        if self._has_bias:
            gram.addcmul_(self._ones[:, :, None], self._ones[:, None, :])
        diagonal = gram.diagonal(dim1=1, dim2=2)
        is_empty = diagonal == 0
        diagonal.mul_(1 + _JITTER).add_(is_empty)
        factor, failure = torch.linalg.cholesky_ex(gram)
        # Asking whether it failed would wait for the device; a NaN ends the run just as surely.
        return factor.masked_fill_(failure[:, None, None] != 0, torch.nan), is_empty


def _per_row(factors: Tensor, vectors: Tensor) -> Tensor:
    """L⁻ᵀZ, [clients, rows, outputs]: the coefficients of the rows in QᵀZ = XᵀL⁻ᵀZ."""
    z = vectors.view(*factors.shape[:2], -1)
    return torch.linalg.solve_triangular(factors.mT, z, upper=True)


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
