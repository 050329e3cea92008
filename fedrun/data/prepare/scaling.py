"""The steps that scale features and regression targets to order 1, which the default rates suit."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fedrun.data.examples import Examples, Matrix
from fedrun.data.prepare.step import Step

_ROW_NORM = 8  # Short sparse rows are stretched to this norm, which 64 standardised features have.
_MAX_ROWS = 20_000  # the size of the sample that `features_need_scaling` looks at


@dataclass
class FeatureScaling(Step):
    """Standardise each feature of an array or, with `log`, take its signed logarithm."""

    log: bool = False
    centred: bool = True  # whether the mean may be subtracted
    mean: list[float] | None = None  # None for sparse rows, which centring would make dense
    std: list[float] | None = None

    def fit(self, rows: Examples) -> None:
        if self.log:
            return
        x = _by_feature(rows.x)
        if sparse.issparse(x):
            sizes = _root_mean_squares(x)
            std = np.maximum(sizes, 1)  # A rare feature must not grow more than the others.
            self.std = (std * min(1, np.linalg.norm(sizes / std) / _ROW_NORM)).tolist()
        else:
            self.mean, self.std = _moments(x, self.centred)

    def transform(self, rows: Examples) -> Examples:
        x = rows.x
        if sparse.issparse(x) and self.mean is None:
            values = x.data / np.take(self.std, x.indices) if self.std else signed_log(x.data)
            return replace(rows, x=sparse.csr_array((values, x.indices, x.indptr), x.shape))
        x = x.toarray() if sparse.issparse(x) else x
        return replace(rows, x=self._scale(x).astype(x.dtype, copy=False))

    def stored(self) -> dict[str, Any]:
        state = {"log": self.log, "mean": self.mean, "std": self.std}
        return {"feature_scale": {key: value for key, value in state.items() if value}}

    def scale_inputs(self, _module: Any, inputs: tuple[Tensor]) -> Tensor:
        """Scale a model's raw inputs as in training. This is a forward pre-hook."""
        return self._scale(*inputs)

    def _scale(self, x: Any) -> Any:
        if self.log:
            return signed_log(x)
        constant: Any = x.new_tensor if isinstance(x, Tensor) else np.array
        shape = (-1, 1, 1) if x.ndim == 4 else (-1,)
        return (x - constant(self.mean or 0).reshape(shape)) / constant(self.std).reshape(shape)


@dataclass
class TargetScaling(Step):
    changes_targets = True

    centred: bool = True  # whether the mean may be subtracted
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)

    def fit(self, rows: Examples) -> None:
        self.mean, self.std = _moments(rows.y, self.centred)

    def transform(self, rows: Examples) -> Examples:
        return replace(rows, y=(rows.y - self.mean) / self.std)

    def stored(self) -> dict[str, Any]:
        return {"target_scale": {"mean": self.mean, "std": self.std}}

    def unscale_outputs(self, _module: Any, _inputs: Any, outputs: Tensor) -> Tensor:
        """Convert a model's outputs back to the unit of the targets. This is a forward hook."""
        return outputs * outputs.new_tensor(self.std) + outputs.new_tensor(self.mean)


def signed_log(x: Any) -> Any:
    """Return sign(x) log(1 + |x|) of an array or a tensor. This scaling needs no statistics."""
    library: Any = torch if isinstance(x, Tensor) else np
    return library.sign(x) * library.log1p(library.abs(x))


def features_need_scaling(x: Matrix) -> bool:
    """Return whether some feature is too large, too small or too far from 0 to train on."""
    x = _by_feature(x[:: max(1, x.shape[0] // _MAX_ROWS)])
    if sparse.issparse(x):
        sizes = _root_mean_squares(x)
        return bool(sizes.max() > 10 or 0 < np.linalg.norm(sizes) < 1.1)
    mean, std = np.abs(x.mean(0, np.float64)), x.std(0, np.float64)
    is_offset = (mean > 2) & (mean > 10 * std) & (np.ptp(x, axis=0) > 0)
    is_large = (std > 10) | (mean > 10) | is_offset
    # A feature that is nearly always the same, such as a pixel at the border, may well be small.
    is_spread = np.subtract(*np.quantile(x, [0.75, 0.25], axis=0)) > 0
    is_small = is_spread & ((std < 0.01) | (std.max() < 0.1))
    return bool((is_large | is_small).any())


def targets_need_scaling(y: np.ndarray, is_tolerant: bool) -> bool:
    """Return whether some target is too large or too small to train on.

    `is_tolerant` allows a wider range, for linear models whose SGD steps scale with the targets.
    """
    mean, std = y.mean(0), y.std(0)
    if is_tolerant:
        return bool((np.hypot(mean, std) > 30).any())
    return bool(((np.hypot(mean, std) > 3) | ((np.ptp(y, axis=0) > 0) & (std < 0.1))).any())


def _by_feature(x: Matrix) -> Matrix:
    """Return x as [values, features]. The features are an image's channels, or the last axis."""
    if sparse.issparse(x):
        return x.toarray() if 2 * x.nnz > np.prod(x.shape, dtype=float) else x
    x = np.moveaxis(x, 1, -1) if x.ndim == 4 else x
    return x.reshape(-1, x.shape[-1])


def _moments(x: np.ndarray, centred: bool) -> tuple[list[float], list[float]]:
    """Return each column's mean and std or, if not `centred`, 0 and its root mean square."""
    if not centred:
        sizes = np.sqrt(np.square(x, dtype=np.float64).mean(0))
        return [0.0] * len(sizes), np.where(sizes > 0, sizes, 1).tolist()
    std = np.where(np.ptp(x, axis=0) > 0, x.std(0, np.float64), 1)
    return x.mean(0, np.float64).tolist(), std.tolist()


def _root_mean_squares(x: Matrix) -> np.ndarray:
    return np.sqrt(x.power(2).mean(axis=0))
