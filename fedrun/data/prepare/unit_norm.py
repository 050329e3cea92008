"""The form of data that FL-NTK assumes: inputs of norm 1, and targets of ±1."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import sparse

from fedrun.data.augment import ImageInput
from fedrun.data.examples import Encoder, Examples, Fit, Source
from fedrun.errors import UsageError

_MOST_VALUES = 3e8


def with_unit_norm(source: Source, centred: bool) -> Source:
    return replace(source, images=None, fits=[*source.fits, _unit_norm(source.images, centred)])


def with_binary_targets(source: Source) -> Source:
    if source.task == "regression":
        return source
    if source.task == "multilabel":
        raise UsageError("data.binary=true needs one class per row, and this data has tags.")

    def encode(examples: Examples) -> Examples:
        return replace(examples, y=(examples.y % 2 * 2.0 - 1)[:, None])

    learnt = {"task": "regression", "labels": None, "positive": (source.labels or [])[1::2]}
    return replace(source, fits=[*source.fits, lambda _train: (encode, learnt)])


def _unit_norm(images: ImageInput | None, centred: bool) -> Fit:
    def flattened(x: Any) -> np.ndarray:
        if np.prod(x.shape, dtype=float) > _MOST_VALUES:
            raise UsageError("This data is too large for data.unit_norm. Set data.train_size.")
        if images:
            x = images(torch.from_numpy(x), torch.float64).numpy()
        return (x.toarray() if sparse.issparse(x) else x).reshape(x.shape[0], -1).astype(float)

    def fit(train: Examples) -> tuple[Encoder, dict[str, Any]]:
        centre = flattened(train.x).mean(0)
        centre = centre if centred else np.zeros_like(centre)

        def encode(examples: Examples) -> Examples:
            x = flattened(examples.x) - centre
            norms = np.linalg.norm(x, axis=1, keepdims=True)
            if norms.min() <= 1e-12 * norms.max():
                raise UsageError(
                    f"Row {norms.argmin()} of a split is zero once it is centred, so it has no "
                    "unit norm. Remove it, or set data.unit_norm=false."
                )
            return replace(examples, x=x / norms)

        return encode, {"unit_norm_centre": centre.tolist()}

    return fit
