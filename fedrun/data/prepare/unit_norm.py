"""The step for data.unit_norm, which gives the inputs the form that FL-NTK assumes."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse

from fedrun.data.augment import ImageInput
from fedrun.data.examples import Examples
from fedrun.data.prepare.step import Step
from fedrun.errors import UsageError

_MAX_VALUES = 3e8


@dataclass
class UnitNorm(Step):
    """Flatten each row, subtract the mean row, and divide the result by its norm."""

    images: ImageInput | None  # Images are converted to floats first.
    centred: bool = True  # whether the mean row may be subtracted
    centre: list[float] = field(default_factory=list)

    def fit(self, rows: Examples) -> None:
        mean = self._flatten(rows).mean(0)
        self.centre = mean.tolist() if self.centred else [0.0] * len(mean)

    def transform(self, rows: Examples) -> Examples:
        x = self._flatten(rows) - self.centre
        norms = np.linalg.norm(x, axis=1, keepdims=True)
        if norms.min() <= 1e-12 * norms.max():
            raise UsageError(
                f"Row {norms.argmin()} of a split is zero once it is centred, so it has no "
                "unit norm. Remove it, or set data.unit_norm=false."
            )
        return replace(rows, x=x / norms)

    def stored(self) -> dict[str, Any]:
        return {"unit_norm_centre": self.centre}

    def _flatten(self, rows: Examples) -> np.ndarray:
        x = rows.x
        if np.prod(x.shape, dtype=float) > _MAX_VALUES:
            advice = "Predict it in parts." if rows.y is None else "Set data.train_size."
            raise UsageError(f"This data is too large for data.unit_norm. {advice}")
        if self.images:
            x = self.images(torch.from_numpy(x), torch.float64).numpy()
        return (x.toarray() if sparse.issparse(x) else x).reshape(x.shape[0], -1).astype(float)
