"""Filling and standardising a table's numbers, by what the training rows say."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedrun.data.examples import Examples
from fedrun.data.sheets.columns import Feature


def learn(train: Examples, features: list[Feature], clients: list[str] | None) -> dict[str, Any]:
    """Plain values for `apply`. With `clients`, each is scaled by its own rows."""
    numeric = np.array([feature["value"] is None for feature in features])
    fill = np.zeros(len(features))
    for place in np.flatnonzero(numeric):
        column = train.x[:, place]
        known = column[~np.isnan(column)]
        fill[place] = np.median(known) if len(known) else 0
    x = _filled(train.x, fill)

    def moments(rows: np.ndarray, std_if_constant: Any) -> dict[str, Any]:
        std = np.where(numeric & (np.ptp(rows, axis=0) > 0), rows.std(0), std_if_constant)
        return {"mean": np.where(numeric, rows.mean(0), 0).tolist(), "std": std.tolist()}

    learnt = {"fill": fill.tolist(), **moments(x, 1)}
    if clients and train.client is not None:
        learnt["by_client"] = {
            clients[client]: moments(x[rows], learnt["std"])
            for client, rows in _rows_by_client(train.client).items()
        }
    return learnt


def apply(
    learnt: dict[str, Any], x: np.ndarray, client: np.ndarray | None, names: Sequence[str] | None
) -> np.ndarray:
    """A client that had no training rows is scaled by all the others' rows."""
    x = _filled(x, learnt.get("fill", learnt["mean"]))  # The first release stored no medians.
    scaled = (x - learnt["mean"]) / learnt["std"]
    if "by_client" in learnt and client is not None and names:
        for number, rows in _rows_by_client(client).items():
            own = learnt["by_client"].get(names[number], learnt)
            scaled[rows] = (x[rows] - own["mean"]) / own["std"]
    return scaled


def _filled(x: np.ndarray, fill: Any) -> np.ndarray:
    missing = np.isnan(x)
    return np.where(missing, fill, x) if missing.any() else x


def _rows_by_client(client: np.ndarray) -> dict[int, np.ndarray]:
    numbers, counts = np.unique(client, return_counts=True)
    rows = np.split(np.argsort(client, kind="stable"), counts.cumsum()[:-1])
    return dict(zip(numbers.tolist(), rows, strict=True))
