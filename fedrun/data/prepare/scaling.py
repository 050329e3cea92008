"""Bringing arrays of features, and a regression's targets, to order 1, which default rates suit."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np
from scipy import sparse
from torch import Tensor

from fedrun.data.examples import Examples, FederatedData, Matrix

_ROW_NORM = 8  # that shorter sparse rows get on average, as 64 standardised features have
_MOST_ROWS = 20_000  # that are looked at to tell whether features are far from order 1


def signed_log(x: np.ndarray) -> np.ndarray:
    """Tames numbers of any size, and needs no statistics."""
    return np.sign(x) * np.log1p(np.abs(x))


def features_are_far(x: Matrix) -> bool:
    """Whether some feature is too large, too small or too far from 0 to train on as it is."""
    x = _by_feature(x[:: max(1, x.shape[0] // _MOST_ROWS)])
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


def targets_are_far(y: np.ndarray, is_tolerant: bool) -> bool:
    """Training `is_tolerant` if its steps grow in proportion to the targets."""
    mean, std = y.mean(0), y.std(0)
    if is_tolerant:
        return bool((np.hypot(mean, std) > 30).any())
    return bool(((np.hypot(mean, std) > 3) | ((np.ptp(y, axis=0) > 0) & (std < 0.1))).any())


def with_scaled_features(data: FederatedData, scale: str, centred: bool) -> FederatedData:
    learnt: dict[str, Any] = {"log": True}
    if scale == "pooled":
        x = _by_feature(cast(Examples, data.public).x)
        if sparse.issparse(x):  # Centring would fill it, and a rare feature must not grow.
            sizes = _root_mean_squares(x)
            std = np.maximum(sizes, 1)
            learnt = {"std": (std * min(1, np.linalg.norm(sizes / std) / _ROW_NORM)).tolist()}
        else:
            learnt = _moments(x, centred)
    return _encoded(
        data, lambda rows: replace(rows, x=scaled_features(rows.x, learnt)), feature_scale=learnt
    )


def scaled_features(x: Matrix, learnt: dict[str, Any]) -> Matrix:
    if sparse.issparse(x) and "mean" not in learnt:
        std = learnt.get("std")
        values = x.data / np.take(std, x.indices) if std else signed_log(x.data)
        return sparse.csr_array((values, x.indices, x.indptr), x.shape)
    x = x.toarray() if sparse.issparse(x) else x
    if "log" in learnt:
        return signed_log(x)
    shape = (-1, 1, 1) if x.ndim == 4 else (-1,)
    mean, std = (np.reshape(learnt.get(name, 0), shape) for name in ("mean", "std"))
    return ((x - mean) / std).astype(x.dtype)


def with_scaled_targets(data: FederatedData, centred: bool) -> FederatedData:
    learnt = _moments(cast(Examples, data.public).y, centred)

    def encode(rows: Examples) -> Examples:
        return replace(rows, y=(rows.y - learnt["mean"]) / learnt["std"])

    return _encoded(data, encode, target_scale=learnt)


def scale_inputs(learnt: dict[str, Any], _module: Any, inputs: tuple[Tensor]) -> Tensor:
    """Scale a model's raw inputs as in training. This is `scaled_features` as a PyTorch hook."""
    [x] = inputs
    if "log" in learnt:
        return x.sign() * x.abs().log1p()
    shape = (-1, 1, 1) if x.ndim == 4 else (-1,)
    mean, std = (x.new_tensor(learnt.get(name, 0)).reshape(shape) for name in ("mean", "std"))
    return (x - mean) / std


def in_targets_unit(learnt: dict[str, Any], _module: Any, _inputs: Any, outputs: Tensor) -> Tensor:
    """A forward hook for a model that was trained on standardised targets."""
    return outputs * outputs.new_tensor(learnt["std"]) + outputs.new_tensor(learnt["mean"])


def _by_feature(x: Matrix) -> Matrix:
    """[values, features]. An image's features are its channels, and a sequence's its last axis."""
    if sparse.issparse(x):
        return x.toarray() if 2 * x.nnz > np.prod(x.shape, dtype=float) else x
    x = np.moveaxis(x, 1, -1) if x.ndim == 4 else x
    return x.reshape(-1, x.shape[-1])


def _moments(x: np.ndarray, centred: bool) -> dict[str, Any]:
    if not centred:
        sizes = np.sqrt(np.square(x, dtype=np.float64).mean(0))
        return {"mean": [0.0] * len(sizes), "std": np.where(sizes > 0, sizes, 1).tolist()}
    std = np.where(np.ptp(x, axis=0) > 0, x.std(0, np.float64), 1)
    return {"mean": x.mean(0, np.float64).tolist(), "std": std.tolist()}


def _root_mean_squares(x: Matrix) -> np.ndarray:
    return np.sqrt(x.power(2).mean(axis=0))


def _encoded(
    data: FederatedData, encode: Callable[[Any], Examples], **learnt: Any
) -> FederatedData:
    train = encode(data.train)
    public = train if data.public is data.train else data.public and encode(data.public)
    return replace(
        data,
        train=train,
        public=public,
        held_out={name: encode(split) for name, split in data.held_out.items()},
        preparation=data.preparation | learnt,
    )
