"""Train a linear model in the span of each client's rows, which is faster if the rows are few.

Every gradient of a linear model is a combination of the client's rows X, so its weights keep the
form W = W₀ + QᵀZ, where the rows of Q are an orthonormal basis of the rows of X. With XXᵀ = LLᵀ,
one such basis is Q = L⁻¹X, and the outputs are XW₀ + LZ. So the client trains a small linear model
Z on the inputs L, starting from zero. Norms and inner products are unchanged. Q is never formed.
"""

import math

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fedrun.data.examples import Matrix, offsets_of
from fedrun.engine.gradients.linear import is_one_matrix
from fedrun.engine.gradients.objective import BatchRows, Objective, Problem, StepResult
from fedrun.engine.gradients.sparse_gram import sparse_gram
from fedrun.engine.network.inputs import SparseRows

# This relative increase of XXᵀ's diagonal lets linearly dependent rows be factored with no pivots.
# It acts like one more feature per row, a millionth of its length, so outputs move by ~1e-12.
_JITTER = 1e-12
# If this fraction of each row lies outside the span of the earlier rows, XXᵀ may be in float32.
_MIN_INDEPENDENCE = 0.1


class SubspaceObjective(Objective):
    """Trains each client's small model Z. Every client is padded to the size of the largest.

    If it `replays` its steps as CUDA graphs, that size is rounded up, so that few graphs serve.
    """

    def __init__(self, problem: Problem, replays: bool) -> None:
        super().__init__(problem)
        inputs, sizes, x = problem.network.inputs, problem.sizes, problem.x
        rank = max(2, int(sizes[0]))  # With rank 1, a vector could be mistaken for a scalar.
        if replays:
            unit = 2 ** max(rank.bit_length() - 2, 0)
            rank = math.ceil(rank / unit) * unit
        self.start = problem.weights.new_zeros(rank * inputs.outputs)
        is_real = np.arange(rank) < sizes[:, None]
        self._real_rows = inputs.upload(np.flatnonzero(is_real))  # indices into [clients × rank]
        self._ones = inputs.upload(is_real, torch.float64)  # the constant feature for the bias

        [self._layer], views = problem.chain.weighted, problem.network.layout.views(problem.weights)
        matrix, self._has_bias = views[self._layer.weight].T, self._layer.bias is not None
        self._rows: Tensor | SparseRows  # X if it is dense, else Xᵀ
        if sparse.issparse(x):
            start_outputs = inputs.upload_sparse(x) @ matrix.contiguous()
            self._rows = self._transpose(x)
            factor, is_empty = self._cholesky(sparse_gram(x, is_real, inputs))
        else:
            self._rows = rows = inputs.features(inputs.upload_rows(x)).flatten(1)
            # BLAS is twice as fast on such a thin product if the small matrix is column-major.
            start_outputs = rows @ matrix.T.contiguous().T
            factor, is_empty = self._factor_dense_rows(rows, *is_real.shape)
        if self._layer.bias:
            start_outputs += views[self._layer.bias]
        self._factor = factor.to(inputs.dtype)  # L
        small_rows = (self._factor * ~is_empty[:, :, None]).reshape(-1, rank)[self._real_rows]
        self._tables = {"x": small_rows, "outputs": start_outputs, "targets": problem.targets}
        self._replays = replays
        for name, table in self._tables.items() if replays else ():
            memory = problem.workspace.vectors(f"subspace {name}", is_real.size, table[0].flatten())
            self._tables[name] = memory.view(-1, *table.shape[1:])
            self._tables[name][: len(table)] = table

    def gradient(self, weights: Tensor, batch: BatchRows, out: Tensor, fill: bool) -> StepResult:
        def step(rows: Tensor, scale: Tensor) -> Tensor:
            x, outputs, targets = map(batch._replace(rows=rows).select, self._tables.values())
            shape = len(x), x.shape[2], -1
            outputs.baddbmm_(x, weights.view(shape))
            torch.bmm(x.mT, self._errors(outputs, targets, scale), out=out.view(shape))
            return self._losses(outputs, targets)

        if not self._replays:
            return step(batch.rows, batch.scale), None
        places = weights.data_ptr(), out.data_ptr(), self._tables["x"].shape
        graphs = self.problem.workspace.graphs
        return graphs((batch.rows.shape, places), step, batch.rows, batch.scale), None

    def weighted_sum(self, shares: Tensor, vectors: Tensor, total: Tensor | None) -> Tensor:
        coefficients = _row_coefficients(self._factor, vectors * shares[:, None]).flatten(0, 1)
        summed = self._combine_rows(self._rows, coefficients.index_select(0, self._real_rows))
        return summed if total is None else total.add_(summed)

    def to_model_space(self, vector: Tensor, client: int) -> Tensor:
        start, end = offsets_of(self.problem.sizes)[client : client + 2]
        padded = _row_coefficients(self._factor[client, None], vector)
        coefficients = padded[0, : end - start].contiguous()
        if isinstance(self._rows, SparseRows):
            return self._combine_rows(self._transpose(self.problem.x[start:end]), coefficients)
        return self._combine_rows(self._rows[start:end], coefficients)

    def _combine_rows(self, rows: Tensor | SparseRows, coefficients: Tensor) -> Tensor:
        if isinstance(rows, SparseRows):
            matrix = rows @ coefficients
        else:
            bias = [coefficients.sum(0, keepdim=True)] if self._has_bias else []
            matrix = torch.cat([(coefficients.T @ rows).T, *bias])
        if is_one_matrix(self.problem):
            return matrix.flatten()
        weight = matrix[: len(matrix) - self._has_bias].T
        return self.network.layout.flatten(
            {self._layer.weight: weight, str(self._layer.bias): matrix[-1]}
        )

    def _transpose(self, x: Matrix) -> SparseRows:
        """Return the sparse Xᵀ on the device, with a last row of ones if the model has a bias."""
        ones = sparse.csr_array(np.ones((1 if self._has_bias else 0, x.shape[0])))
        return self.network.inputs.upload_sparse(sparse.vstack([x.T.tocsr(), ones], format="csr"))

    def _factor_dense_rows(self, rows: Tensor, clients: int, rank: int) -> tuple[Tensor, Tensor]:
        if len(rows) < clients * rank:
            padded = rows.new_zeros(clients * rank, rows.shape[1])
            rows = padded.index_copy_(0, self._real_rows, rows)
        by_client = rows.view(clients, rank, -1)
        if rows.is_cpu:  # Try the rows' precision first. On a GPU, the check would have to wait.
            gram = (by_client @ by_client.mT).double()
            factor, is_empty = self._cholesky(gram)
            independence = factor.diagonal(dim1=1, dim2=2) / gram.diagonal(dim1=1, dim2=2).sqrt()
            if rows.dtype == torch.float64 or (independence > _MIN_INDEPENDENCE).all():
                return factor, is_empty
        # Use float64, because a Gram matrix squares the condition number of the rows.
        block_clients = 4 if rows.is_cpu else clients  # The copy should fit in the CPU's cache.
        blocks = map(Tensor.double, by_client.split(block_clients))
        return self._cholesky(torch.cat([block @ block.mT for block in blocks]))

    def _cholesky(self, gram: Tensor) -> tuple[Tensor, Tensor]:
        """Return L and a [clients, rows] mask of all-zero rows. `gram` is changed to equal LLᵀ."""
        if self._has_bias:
            gram.addcmul_(self._ones[:, :, None], self._ones[:, None, :])
        diagonal = gram.diagonal(dim1=1, dim2=2)
        is_empty = diagonal == 0
        diagonal.mul_(1 + _JITTER).add_(is_empty)
        factor, failure = torch.linalg.cholesky_ex(gram)
        # Checking for a failure would wait for the device, so write NaN, which also ends the run.
        return factor.masked_fill_(failure[:, None, None] != 0, torch.nan), is_empty


def _row_coefficients(factors: Tensor, vectors: Tensor) -> Tensor:
    """Return L⁻ᵀZ, [clients, rows, outputs]: the coefficients of X's rows in QᵀZ = XᵀL⁻ᵀZ."""
    z = vectors.view(*factors.shape[:2], -1)
    return torch.linalg.solve_triangular(factors.mT, z, upper=True)
