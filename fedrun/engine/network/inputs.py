"""Turn examples from NumPy and SciPy arrays into tensors on the device."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from fedrun.contracts.tokens import TokenSpec
from fedrun.data.augment import ImageInput
from fedrun.data.examples import Matrix


@dataclass(frozen=True)
class SparseRows:
    """A CSR matrix on the device."""

    columns: Tensor
    starts: Tensor
    values: Tensor

    def __matmul__(self, matrix: Tensor) -> Tensor:
        return F.embedding_bag(
            self.columns, matrix, self.starts, mode="sum", per_sample_weights=self.values
        )


@dataclass(frozen=True)
class Inputs:
    """Convert examples and labels to the tensors that the model and the loss take."""

    device: torch.device
    dtype: torch.dtype
    images: ImageInput | None
    outputs: int  # the number of classes, or of values to predict
    tokens: TokenSpec | None = None  # only if the model takes token ids

    @property
    def per_position(self) -> bool:
        return bool(self.tokens and self.tokens.per_position)

    def upload(self, array: np.ndarray, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.from_numpy(array)
        # Rounding in BLAS depends on memory alignment, which in NumPy differs from run to run.
        return tensor.to(self.device, dtype, non_blocking=True, copy=tensor.data_ptr() % 64 != 0)

    def upload_rows(self, x: Matrix) -> Tensor:
        """Put the rows on the device as a dense tensor. `features` converts images to floats."""
        if isinstance(x, Tensor):  # The rows are on the device already.
            return x
        dense = x.toarray() if sparse.issparse(x) else x
        if self.tokens:
            return self.upload(dense, torch.int64)
        return self.upload(dense, None if self.images else self.dtype)

    def upload_sparse(self, x: Matrix) -> SparseRows:
        columns, starts = (self.upload(part, torch.int64) for part in (x.indices, x.indptr[:-1]))
        return SparseRows(columns, starts, self.upload(x.data, self.dtype))

    def features(self, x: Tensor, keys: Tensor | None = None) -> Tensor:
        """Return the model's input for uploaded rows. `keys` seed the augmentation of images."""
        return self.images(x, self.dtype, keys) if self.images else x

    def targets(self, y: Matrix) -> Tensor:
        """Put the labels on the device. Classes become one-hot rows, and next tokens stay ids."""
        if self.per_position:
            return self.upload(y, torch.int64)
        if y.ndim == 1:
            classes = torch.arange(self.outputs, device=self.device)
            return (self.upload(y)[:, None] == classes).to(self.dtype)
        dense = y.astype(np.uint8).toarray() if sparse.issparse(y) else y
        return self.upload(dense, self.dtype)
