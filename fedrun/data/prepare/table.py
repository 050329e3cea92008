"""The step that fills in and scales a table's numbers, as data.scale says."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Self

import numpy as np
from scipy import sparse

from fedrun.data.examples import Examples, FileFormat, Matrix, reshape_rows, rows_by_client
from fedrun.data.prepare.scaling import signed_log
from fedrun.data.prepare.step import Step
from fedrun.errors import UsageError
from fedrun.support import console

# For data.scale=periodic. The lowest separates orders of magnitude, and the highest nearby values.
_FREQUENCIES = [0.3, 1.0, 3.0]
_OPTIONAL_STATE = ("log", "frequencies", "by_client")


@dataclass
class TableScaling(Step):
    """Fill missing numbers with their column's median, and scale the numbers.

    Features that mark a category or a missing cell stay as they are. With data.scale=client, a
    client without training rows is scaled by the statistics of all clients. The rows may be dense,
    sparse, or windows of [rows, steps, features].
    """

    features: list[dict[str, Any]]  # A feature is a number if its "value" is None.
    shape: list[int] | None  # of a transformed row
    scale: str = "pooled"  # the value of data.scale
    may_pool: bool = True  # whether statistics may be computed across clients
    file_format: FileFormat | None = None  # If given, categories that training lacks are dropped.

    fill: list[float] = field(default_factory=list)  # These three have one value per feature.
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)
    pooled: bool = True  # whether `mean` and `std` were measured, and are not just 0 and 1
    log: list[bool] | None = None  # for each feature, whether its signed logarithm is taken
    frequencies: list[float] | None = None  # of the sines and cosines that replace each number
    # For each client by name, the statistics that replace fill, mean and std.
    by_client: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    _kept: np.ndarray | None = None  # the features that were read and are not dropped

    @classmethod
    def restore(cls, stored: dict[str, Any]) -> Self:
        keys = ("fill", "mean", "std", "pooled", *_OPTIONAL_STATE)
        state = {key: stored[key] for key in keys if key in stored}
        return cls(stored["features"], list(stored["stored_shape"]), **state)

    def stored(self) -> dict[str, Any]:
        stored: dict[str, Any] = {"fill": self.fill, "mean": self.mean, "std": self.std}
        if not self.pooled:
            stored["pooled"] = False
        return stored | {key: vars(self)[key] for key in _OPTIONAL_STATE if vars(self)[key]}

    def changed_facts(self) -> dict[str, Any]:
        if self.file_format is None:
            return {}
        return {"file_format": replace(self.file_format, features=self.features)}

    def fit(self, rows: Examples) -> None:
        if self.file_format:
            self._drop_unseen_categories(rows.x)
        rows = self._with_kept_features(rows)
        if sparse.issparse(rows.x):
            numbers = self._of_numbers_alone()
            numbers.fit(replace(rows, x=rows.x[:, self._is_number].toarray()))
            self._copy_state(numbers, self._widen)
        else:  # Of overlapping windows, the last steps hold each row once.
            self._fit_dense(replace(rows, x=rows.x[:, -1]) if rows.x.ndim == 3 else rows)

    def transform(self, rows: Examples) -> Examples:
        rows = self._with_kept_features(rows)
        if not sparse.issparse(rows.x):
            return self._transform_dense(rows)
        numbers = replace(rows, x=rows.x[:, self._is_number].toarray())
        scaled = sparse.csr_array(self._of_numbers_alone().transform(numbers).x)
        x = sparse.hstack([scaled, rows.x[:, ~self._is_number]], format="csr")
        return replace(rows, x=x[:, np.argsort(np.argsort(~self._is_number, kind="stable"))])

    def _drop_unseen_categories(self, x: Matrix) -> None:
        occurs = (x != 0).sum(axis=0) if sparse.issparse(x) else x.any(tuple(range(x.ndim - 1)))
        is_kept = self._is_number | (np.ravel(occurs) > 0)
        if not is_kept.all():
            self._kept = np.flatnonzero(is_kept)
            self.features = [self.features[feature] for feature in self._kept]

    def _with_kept_features(self, rows: Examples) -> Examples:
        if self._kept is None:
            return rows
        x = rows.x[:, self._kept] if sparse.issparse(rows.x) else rows.x.take(self._kept, -1)
        return replace(rows, x=x)

    def _of_numbers_alone(self) -> "TableScaling":
        """Return this step for the numeric features, which are all that sparse rows need scaled."""
        is_number = self._is_number
        numbers = TableScaling([*compress(self.features, is_number)], None, self.scale)
        numbers._copy_state(self, lambda values, _: [*compress(values, is_number)])
        return numbers

    def _widen(self, values: list[Any], default: Any) -> list[Any]:
        of_numbers = iter(values)
        return [next(of_numbers) if is_number else default for is_number in self._is_number]

    def _copy_state(self, other: "TableScaling", convert: Callable[[Any, Any], Any]) -> None:
        """`convert` gets a list of one value per feature, and the value that changes nothing."""
        self.fill, self.mean = convert(other.fill, 0.0), convert(other.mean, 0.0)
        self.std, self.pooled = convert(other.std, 1.0), other.pooled
        self.log = convert(other.log, False) if other.log else None

    def _fit_dense(self, rows: Examples) -> None:
        zeros, ones = [0.0] * len(self.features), [1.0] * len(self.features)
        self.fill = self._medians(rows.x) if self.may_pool else zeros
        self.pooled = self.may_pool and self.scale not in ("none", "log", "periodic")
        self.mean, self.std = self._moments(rows.x, self.fill, 1) if self.pooled else (zeros, ones)
        if self.scale in ("log", "periodic"):
            self.log = self._is_number.tolist()
        if self.scale == "periodic":
            self.frequencies = _FREQUENCIES
            self._warn_of_narrow_columns(rows.x)
        if self.scale == "client":
            for name, indices in _rows_by_name(rows).items():
                self.by_client[name] = self._client_statistics(rows.x[indices])

    def _transform_dense(self, rows: Examples) -> Examples:
        x = self._scale(rows.x, {})
        if self.by_client:
            clients = _rows_by_name(rows)
            unknown = set(clients or [""]) - self.by_client.keys()
            if unknown and not self.pooled:
                name = min(unknown)
                who = f"The client '{name}' has none" if name else "Some rows name no client"
                raise UsageError(
                    "Under privacy, data.scale=client can only scale a client by its own training "
                    f"rows. {who}. Train with data.split_by=row, or with another data.scale."
                )
            for name, indices in clients.items():
                x[indices] = self._scale(rows.x[indices], self.by_client.get(name, {}))
        if self.frequencies:
            numbers = x[..., self._is_number]
            angles = np.concatenate([numbers * factor for factor in self.frequencies], -1)
            x = np.concatenate([np.sin(angles), np.cos(angles), x[..., ~self._is_number]], -1)
        return replace(rows, x=reshape_rows(x, self.shape))

    @property
    def _is_number(self) -> np.ndarray:
        return np.array([feature["value"] is None for feature in self.features], bool)

    def _scale(self, x: np.ndarray, of_client: dict[str, list[float]]) -> np.ndarray:
        x = _fill_missing(x, of_client.get("fill", self.fill))
        if self.log:
            x = np.where(self.log, signed_log(x), x)
        x = x - of_client.get("mean", self.mean)
        x /= of_client.get("std", self.std)
        return x

    def _medians(self, x: np.ndarray) -> list[float]:
        known = (column[~np.isnan(column)] for column in x.T)
        return [
            float(np.median(values)) if is_number and len(values) else 0.0
            for values, is_number in zip(known, self._is_number, strict=True)
        ]

    def _moments(self, x: np.ndarray, fill: list[float], std_if_constant: Any) -> tuple[Any, Any]:
        x, is_number = _fill_missing(x, fill), self._is_number
        std = np.where(is_number & (np.ptp(x, axis=0) > 0), x.std(0), std_if_constant)
        return np.where(is_number, x.mean(0), 0).tolist(), std.tolist()

    def _client_statistics(self, x: np.ndarray) -> dict[str, list[float]]:
        """If a column is constant within the client, the pooled standard deviation is used."""
        statistics = {} if self.may_pool else {"fill": self._medians(x)}
        mean, std = self._moments(x, statistics.get("fill", self.fill), self.std)
        return statistics | {"mean": mean, "std": std}

    def _warn_of_narrow_columns(self, x: np.ndarray) -> None:
        """Warn of columns whose values are too close for data.scale=periodic to tell them apart."""
        narrow = []
        for feature, values in zip(self.features, x.T, strict=True):
            known = values[~np.isnan(values)]
            varies = feature["value"] is None and len(known) > 0 and np.ptp(known) > 0
            if varies and signed_log(known).std() * _FREQUENCIES[-1] < 0.05:
                narrow.append(feature["column"])
        if narrow:
            console.warn(
                "Without statistics, the model can hardly tell the values of "
                f"{', '.join(narrow[:20])} apart. Shift or rescale them in the file, or set "
                "data.public_fraction."
            )


def _rows_by_name(rows: Examples) -> dict[str, np.ndarray]:
    if rows.client is None or not rows.client_names:
        return {}
    return {rows.client_names[n]: indices for n, indices in rows_by_client(rows.client).items()}


def _fill_missing(x: np.ndarray, fill: list[float]) -> np.ndarray:
    missing = np.isnan(x)
    return np.where(missing, fill, x) if missing.any() else x
