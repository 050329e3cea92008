"""Turn a reader's rows, which it parses all together, into the splits that they belong to."""

from typing import Any

import numpy as np

from fedrun.data.examples import Examples, Matrix, number_clients, pick
from fedrun.data.io.split_names import SPLITS


def number_splits(names: Any) -> np.ndarray:
    return np.array([SPLITS.index(name) for name in names], np.int8)


def number_optional_clients(ids: np.ndarray) -> tuple[np.ndarray | None, list[str] | None]:
    """Return what `number_clients` does, with -1 for a row whose id is empty."""
    has_id = ids != ""
    if not has_id.any():
        return None, None
    client = np.full(len(ids), -1)
    client[has_id], names = number_clients(ids[has_id])
    return client, names


def divide_by_split(
    x: Matrix,
    y: Matrix,
    split: np.ndarray,
    client: np.ndarray | None = None,
    client_names: list[str] | None = None,
    group: np.ndarray | None = None,
    time: np.ndarray | None = None,
) -> dict[str, Any]:
    """`split` holds each row's index in `SPLITS`. A split has clients only if all its rows do."""
    if not split.any():
        return {"train": Examples(x, y, client, client_names, group, time)}
    splits = {}
    for number, name in enumerate(SPLITS):
        if len(rows := np.flatnonzero(split == number)):
            owners: tuple[Any, Any] = None, None
            if client is not None and client_names and client[rows].min() >= 0:
                present, numbers = np.unique(client[rows], return_inverse=True)
                owners = numbers, [client_names[number] for number in present]
            splits[name] = Examples(x[rows], y[rows], *owners, pick(group, rows), pick(time, rows))
    return splits
