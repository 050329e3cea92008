"""Compute XXᵀ for the sparse rows X of each client, for all clients in one product."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fedrun.data.examples import Matrix
from fedrun.engine.network.inputs import Inputs, SparseRows

_MOST_VALUES_ON_GPU = 2**26  # of the dense Xᵀ


def sparse_gram(x: Matrix, is_real: np.ndarray, inputs: Inputs) -> Tensor:
    """Return [clients, rank, rank] in float64. `is_real`, [clients, rank], marks x's rows."""
    clients, rank = is_real.shape
    row_clients, places = np.nonzero(is_real)
    # In columns of their own, the rows of two clients never meet.
    columns = x.indices + np.repeat(row_clients * x.shape[1], np.diff(x.indptr))
    left = sparse.csr_array((x.data, columns, x.indptr), (len(places), clients * x.shape[1]))
    if inputs.device.type == "cuda":
        used, compact = np.unique(columns, return_inverse=True)
        if 0 < len(used) * rank <= _MOST_VALUES_ON_GPU and left.has_canonical_format:
            return _on_gpu(left, compact, is_real, inputs)
    right = left.T.tocsr()
    shape = right.shape[0], rank
    right = sparse.csr_array((right.data, places[right.indices], right.indptr), shape)
    gram = np.zeros((clients, rank, rank))
    gram[is_real] = (left @ right).toarray()
    return inputs.upload(gram)


def _on_gpu(x: Matrix, columns: np.ndarray, is_real: np.ndarray, inputs: Inputs) -> Tensor:
    """Multiply by a dense Xᵀ, which has only the `columns` that are used, numbered from 0."""
    upload, (clients, rank) = inputs.upload, is_real.shape
    values = upload(x.data, torch.float64)
    cells = columns * rank + np.repeat(np.nonzero(is_real)[1], np.diff(x.indptr))
    transposed = values.new_zeros((columns.max() + 1) * rank).index_copy_(0, upload(cells), values)
    rows = SparseRows(upload(columns), upload(x.indptr[:-1], torch.int64), values)
    gram = values.new_zeros(clients * rank, rank)
    gram.index_copy_(0, upload(np.flatnonzero(is_real)), rows @ transposed.view(-1, rank))
    return gram.view(clients, rank, rank)
