"""Turn examples from NumPy, SciPy or a Dataset into tensors on the device."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from fedrun.contracts.tokens import TokenSpec
from fedrun.data.augment import ImageInput
from fedrun.data.examples import Examples, Matrix
from fedrun.data.streaming.items import Items
from fedrun.support import trees
from fedrun.support.trees import Tree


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

    def to_dense(self, features: int) -> Tensor:
        starts = F.pad(self.starts, (0, 1), value=len(self.values))
        shape = len(self.starts), features
        return torch.sparse_csr_tensor(starts, self.columns, self.values, shape).to_dense()


@dataclass(frozen=True)
class Inputs:
    """Convert examples and labels to tensors on the device."""

    device: torch.device
    dtype: torch.dtype
    images: ImageInput | None
    outputs: int  # the number of classes, or of values to predict
    tokens: TokenSpec | None = None  # only if the model takes token ids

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

    def unstandardized(self, x: Tree, keys: Tensor | None = None) -> Tree:
        """Do the first half of `features`, and return a copy that a part may change."""
        return self.images.to_unit_range(x, self.dtype, keys) if self.images else trees.copy(x)

    def standardize(self, x: Tree) -> Tree:
        return self.images.standardize(x) if self.images else x

    def upload_labels(self, y: Matrix) -> Tensor:
        if sparse.issparse(y):
            return self.upload(y.astype(np.uint8).toarray(), self.dtype)
        return self.upload(y, {"f": self.dtype, "i": torch.int64}.get(y.dtype.kind))

    def upload_tree(self, tree: Tree) -> Tree:
        return trees.move(tree, self.device, self.dtype)

    def load(self, rows: Examples) -> tuple[Tree, Tree]:
        """Return the model's inputs and the labels of a few rows, without augmentation."""
        if not isinstance(rows.x, Items):
            return self.features(self.upload_rows(rows.x)), self.upload_labels(rows.y)
        x, labels = self.upload_tree(rows.x.read()[:2])
        return self.features(x), self.upload_labels(rows.y) if labels is None else labels
