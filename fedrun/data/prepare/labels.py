"""Turn saved labels into a task and its targets, and count tags or words."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from fedrun.contracts.task import VOID
from fedrun.data.examples import Matrix
from fedrun.errors import UsageError

FEW_CLASSES = 20
MAX_CLASSES = 1000  # unless data.task=multiclass is given
MAX_CLASSES_ASKED = 5000  # The confusion matrix grows with the square of this number.


def encode_labels(
    values: np.ndarray, task: str, where: str
) -> tuple[str, list[Any] | None, np.ndarray]:
    """Return the task, each output's label, and the targets. `where` names the data in errors."""
    if task in _ENCODERS:
        return _ENCODERS[task](values, where)
    if values.ndim == 2 and values.shape[1] == 1 and task != "multilabel":
        values = values[:, 0]
    numeric = values.dtype.kind in "biuf"
    if values.ndim > 2 or (values.ndim == 2 and not numeric):
        raise UsageError(f"{where} has the shape {list(values.shape)}; give one label per row.")
    indicators = values.ndim == 2 and bool(np.isin(values, (0, 1)).all())
    one_hot = indicators and bool((values.sum(1) == 1).all())
    fractional = numeric and bool((values != values.astype(np.float64).round()).any())

    chosen = task
    if task == "auto" and indicators:
        chosen = "multiclass" if one_hot else "multilabel"
    elif task == "auto":
        chosen = "regression" if fractional or values.ndim == 2 else "multiclass"

    if chosen == "regression":
        if not numeric:
            raise UsageError(
                f"{where} holds text, such as '{values[0]}'; regression needs numbers."
            )
        return chosen, None, values.astype(np.float64).reshape(len(values), -1)
    if chosen == "multilabel":
        if not indicators:
            raise UsageError(f"{where} must be a [rows, tags] matrix of 0 and 1 for multilabel.")
        return chosen, list(range(values.shape[1])), values.astype(np.float32)
    if values.ndim == 2:
        if not one_hot:
            raise UsageError(f"{where} must have one label per row for data.task=multiclass.")
        return chosen, list(range(values.shape[1])), values.argmax(1)

    whole = numeric and not fractional
    names, classes = np.unique(values.astype(np.int64) if whole else values, return_inverse=True)
    _check_class_count(len(names), len(values), task, where, numeric)
    if task == "auto" and whole and not _look_like_classes(names, np.bincount(classes)):
        raise UsageError(
            f"{where} holds {len(names):,} different whole numbers from {names[0]:,} to "
            f"{names[-1]:,}, which look like a quantity. For a quantity, set data.task=regression, "
            "and for classes data.task=multiclass.",
            {"data.task": "regression"},
        )
    return chosen, names.tolist(), classes


def are_class_numbers(values: np.ndarray, is_float: bool) -> bool:
    """Return whether the values can be used as class numbers. Floats count only if 0 or 1."""
    is_valid = (values >= 0) & (values < (2 if is_float else MAX_CLASSES_ASKED)) & (values % 1 == 0)
    return bool(is_valid.all())


def _keep_targets(values: np.ndarray, where: str) -> tuple[str, list[Any] | None, np.ndarray]:
    """Leave the targets of a plain loss function as they are. Only texts become class numbers."""
    if values.dtype.kind not in "biuf":
        return encode_labels(values, "multiclass", where)
    is_float = values.dtype.kind == "f"
    if values.size == len(values) and are_class_numbers(values, is_float):
        names = list(range(max(int(values.max()) + 1, 2)))
        return "multiclass", names, values if is_float else values.astype(np.int64)
    return "any", None, values


def _encode_masks(values: np.ndarray, where: str) -> tuple[str, list[Any] | None, np.ndarray]:
    if values.ndim < 3 or values.dtype.kind not in "biuf" or (values % 1).any():
        raise UsageError(f"{where} must hold a mask of whole numbers for each row.")
    distinct = np.unique(values)
    names, numbers = number_mask_values(distinct.astype(np.int64).tolist(), where)
    return "segmentation", names, numbers[distinct.searchsorted(values)]


def number_mask_values(values: list[int], where: str) -> tuple[list[int], np.ndarray]:
    """Return the values that are classes, in order, and the class number of each given value.

    Negative values mark pixels to ignore. So does 255 beside a class 1, but else it is just white.
    """
    void = {value for value in values if value < 0 or (value == VOID and 1 in values)}
    names = sorted(set(values) - void)
    if not 2 <= len(names) <= VOID:
        raise UsageError(f"{where} must hold 2 to {VOID} different values, not {len(names):,}.")
    numbers = positions(names)
    return names, np.array([numbers.get(value, VOID) for value in values], np.uint8)


def _encode_survival(values: np.ndarray, where: str) -> tuple[str, list[Any] | None, np.ndarray]:
    if values.shape[1:] != (2,) or not np.isin(values[:, 1], (0, 1)).all():
        raise UsageError(f"{where} needs two columns: a time, and 1 for an event or 0 if censored.")
    if not values[:, 1].any():
        raise UsageError(f"{where} holds no event, so there is nothing to learn from.")
    return "survival", None, values.astype(np.float64)


_ENCODERS = {"any": _keep_targets, "segmentation": _encode_masks, "survival": _encode_survival}


def _look_like_classes(values: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether these whole numbers look like classes, and not like a quantity.

    A few distinct values always count as classes. Many must start at 0 or 1, with none very rare.
    """
    if len(values) <= FEW_CLASSES:
        return True
    is_numbering = values[0] in (0, 1) and values[-1] <= len(values)
    return bool(is_numbering and counts.min() * 10 > np.median(counts) and counts.min() > 1)


def _check_class_count(count: int, rows: int, task: str, where: str, numeric: bool) -> None:
    if count < 2:
        raise UsageError(f"{where} has one value only, so there is nothing to tell apart.")
    most = min(MAX_CLASSES, max(FEW_CLASSES, rows // 2)) if task == "auto" else MAX_CLASSES_ASKED
    if count > most:
        raise UsageError(
            f"{where} has {count:,} different values in {rows:,} rows, too many to be classes. "
            "Check that it is the label. For a quantity, set data.task=regression; "
            f"data.task=multiclass allows up to {MAX_CLASSES_ASKED:,} classes.",
            {"data.task": "regression"} if numeric else None,
        )


def positions(items: Iterable[Any]) -> dict[Any, int]:
    return {item: position for position, item in enumerate(items)}


def count_matrix(
    rows: Iterable[Sequence[Any]], columns: dict[Any, int], width: int | None = None
) -> Matrix:
    indices, ends = [], [0]
    for row in rows:
        indices += [columns[item] for item in row if item in columns]
        ends.append(len(indices))
    parts = np.ones(len(indices)), np.array(indices, np.int32), np.array(ends, np.int32)
    counts = sparse.csr_array(parts, shape=(len(ends) - 1, width or len(columns)))
    counts.sum_duplicates()
    return counts


def count_all(rows: Sequence[Sequence[str]]) -> tuple[list[str], Matrix]:
    names = sorted({item for row in rows for item in row})
    return names, count_matrix(rows, positions(names))


def most_frequent(counts: Matrix, limit: int) -> np.ndarray:
    """Return up to `limit` columns with the largest sums, largest first, without empty ones."""
    totals = counts.sum(axis=0)
    return np.argsort(-totals, kind="stable")[: min(limit, np.count_nonzero(totals))]


def shares(counts: Matrix, totals: Any) -> Matrix:
    data = counts.data / np.repeat(totals, np.diff(counts.indptr))
    return sparse.csr_array((data, counts.indices, counts.indptr), shape=counts.shape)


def strata(y: Matrix, task: str) -> np.ndarray:
    """Return a group for each row to stratify by: its class, rarest tag, or target's decile."""
    if task in ("next_token", "any") or 0 in y.shape[1:]:
        return np.zeros(y.shape[0], np.int64)
    if task == "multiclass":
        return np.asarray(y, np.int64).reshape(len(y))
    if task == "segmentation":  # A mask counts as its highest class.
        return np.where(y == VOID, 0, y).reshape(len(y), -1).max(1).astype(np.int64)
    if task == "survival":
        return y[:, 1].astype(np.int64)
    if task == "multilabel":
        tags = sparse.csr_array(y)
        by_rarity = np.argsort(-tags.sum(axis=0), kind="stable")
        ranks = np.argsort(by_rarity) + 1.0
        rarest = tags.multiply(ranks[None, :]).max(axis=1).toarray().ravel().astype(np.int64)
        return np.unique(rarest, return_inverse=True)[1]
    values, classes = np.unique(y[:, 0], return_inverse=True)
    if len(values) <= 10:
        return classes
    return np.quantile(y[:, 0], np.arange(1, 10) / 10).searchsorted(y[:, 0])
