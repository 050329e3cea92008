"""Notice rows that are sliding windows over a series, which a random split would leak through.

Rows count as windows only if most of them repeat the end of the row before, exactly, while rows
that lie far apart do not.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from torch import Tensor

from fedrun.data.examples import Examples
from fedrun.data.streaming.items import Items

_PAIRS = 24  # the number of pairs of neighbouring rows that are compared
_MIN_ROWS = 20
_MIN_SHARED = 4  # Fewer equal values or letters than this may be a coincidence.
_QUICK_STEPS = 12  # A stride is first tried on this many steps, since most strides fail at once.


def series_order(rows: int, client: np.ndarray | None, time: np.ndarray | None) -> np.ndarray:
    """Return the row numbers by client, and within a client by time or else as they were read."""
    keys = [key for key in (time, client) if key is not None]
    return np.lexsort(keys) if keys else np.arange(rows)


def find_overlap(examples: Examples, texts: Sequence[str] | None) -> int:
    """Return how many of the next rows a row overlaps, or 0 if the rows are no windows."""
    x = examples.x
    if len(examples) < _MIN_ROWS or sparse.issparse(x):
        return 0
    order = series_order(len(examples), examples.client, examples.time)
    rng = np.random.default_rng(0)
    starts = rng.permutation(len(order) - 1)[:_PAIRS]
    far = (starts + rng.integers(len(order) // 4, 3 * len(order) // 4, len(starts))) % len(order)
    samples = order[starts], order[starts + 1], order[far]
    if texts is not None:
        return _text_overlap(*([texts[int(x[row, 0])] for row in rows] for rows in samples))
    arrays = [_read(x, rows) for rows in samples]
    if any(array is None or array.shape != arrays[0].shape for array in arrays):
        return 0
    axes = range(1, arrays[0].ndim)
    return max(
        (_array_overlap(*(np.moveaxis(a, axis, 1) for a in arrays)) for axis in axes), default=0
    )


def _read(x: Any, rows: np.ndarray) -> Any:
    """Return these rows as one array, or None if a Dataset's inputs do not form one."""
    if not isinstance(x, Items):
        return x[rows]
    items = [x[row].read().inputs for row in rows[:, None]]
    if not all(isinstance(item, Tensor) and item.shape == items[0].shape for item in items):
        return None
    return np.concatenate([item.detach().cpu().to_dense().double().numpy() for item in items])


def _array_overlap(first: np.ndarray, after: np.ndarray, far: np.ndarray) -> int:
    """Look for a stride along the second axis of arrays of [pairs, steps, ...]."""
    pairs, length = first.shape[:2]
    first, after, far = (rows.reshape(pairs, length, -1) for rows in (first, after, far))
    differs = (first != after).any((1, 2))  # Equal rows are copies, and not windows.

    def continues(other: np.ndarray, stride: int, steps: int) -> np.ndarray:
        shared = first[:, stride : stride + steps]
        return differs & (shared == other[:, : shared.shape[1]]).all((1, 2))

    may_be_stride = (first[:, 1:-1] == after[:, :1]).all(2).mean(0) > 0.5
    for stride in (np.flatnonzero(may_be_stride) + 1).tolist():
        if (length - stride) * first.shape[2] < min(_MIN_SHARED, length - 1):
            break
        is_stride = all(
            continues(after, stride, steps).mean() > 0.5
            and continues(far, stride, steps).mean() <= 0.1
            for steps in (_QUICK_STEPS, length)
        )
        if is_stride:
            return length // stride
    return 0


def _text_overlap(first: list[str], after: list[str], far: list[str]) -> int:
    overlaps = np.array(list(map(_overlap_of_two_texts, first, after)))
    by_chance = np.array(list(map(_overlap_of_two_texts, first, far)))
    are_windows = (overlaps > 0).mean() > 0.5 and (by_chance > 0).mean() <= 0.1
    return int(overlaps.max()) if are_windows else 0


def _overlap_of_two_texts(first: str, second: str) -> int:
    """Return the first text's length in strides, if the second begins with its end."""
    stride = first.find(second[:_MIN_SHARED], 1) if len(second) >= _MIN_SHARED else -1
    while stride > 0 and not second.startswith(first[stride:]):
        stride = first.find(second[:_MIN_SHARED], stride + 1)
    return len(first) // stride if stride > 0 and first != second else 0
