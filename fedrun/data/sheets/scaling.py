"""Filling and scaling a table's numbers, as `data.scale` says."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.examples import Examples, learns_nothing, rows_by_client
from fedrun.data.prepare.scaling import signed_log
from fedrun.data.sheets.columns import Feature
from fedrun.errors import UsageError

# For data.scale=periodic. The lowest separates orders of magnitude, and the highest nearby values.
_FREQUENCIES = [0.3, 1.0, 3.0]


def learn(
    train: Examples, features: list[Feature], clients: list[str] | None, config: Data
) -> dict[str, Any]:
    """Plain values for `apply`."""
    numeric = np.array([feature["value"] is None for feature in features])
    zeros, ones = [0.0] * len(features), [1.0] * len(features)

    def medians(rows: np.ndarray) -> list[float]:
        known = (column[~np.isnan(column)] for column in rows.T)
        return [
            float(np.median(values)) if is_number and len(values) else 0.0
            for values, is_number in zip(known, numeric, strict=True)
        ]

    def moments(rows: np.ndarray, fill: list[float], std_if_constant: Any) -> dict[str, Any]:
        rows = _filled(rows, fill)
        std = np.where(numeric & (np.ptp(rows, axis=0) > 0), rows.std(0), std_if_constant)
        return {"mean": np.where(numeric, rows.mean(0), 0).tolist(), "std": std.tolist()}

    is_pooled = not learns_nothing(config)
    learnt: dict[str, Any] = {"fill": medians(train.x) if is_pooled else zeros}
    if is_pooled and config.scale not in ("none", "log", "periodic"):
        learnt |= moments(train.x, learnt["fill"], 1)
    else:
        learnt |= {"mean": zeros, "std": ones, "pooled": False}
    if config.scale in ("log", "periodic"):
        learnt["log"] = numeric.tolist()
    if config.scale == "periodic":
        learnt["frequencies"] = _FREQUENCIES
    if config.scale == "client" and clients and train.client is not None:
        learnt["by_client"] = {}
        for client, rows in rows_by_client(train.client).items():
            fill = {} if is_pooled else {"fill": medians(train.x[rows])}
            scale = moments(train.x[rows], (learnt | fill)["fill"], learnt["std"])
            learnt["by_client"][clients[client]] = fill | scale
    return learnt


def apply(
    learnt: dict[str, Any], x: np.ndarray, client: np.ndarray | None, names: Sequence[str] | None
) -> np.ndarray:
    """A client that had no training rows is scaled by all the others' rows."""

    def scaled(rows: np.ndarray, by: dict[str, Any]) -> np.ndarray:
        rows = _filled(rows, by.get("fill", by["mean"]))  # The first release stored no medians.
        rows = np.where(by["log"], signed_log(rows), rows) if "log" in by else rows
        return (rows - by["mean"]) / by["std"]

    if "by_client" in learnt and not learnt.get("pooled", True):
        clients = {""} if client is None or not names else {names[n] for n in np.unique(client)}
        _check_clients_are_known(learnt, clients)
    result = scaled(x, learnt)
    if "by_client" in learnt and client is not None and names:
        for number, rows in rows_by_client(client).items():
            result[rows] = scaled(x[rows], learnt | learnt["by_client"].get(names[number], {}))
    if "frequencies" in learnt:
        is_number = np.array(learnt["log"])
        angles = np.hstack([result[:, is_number] * factor for factor in learnt["frequencies"]])
        return np.hstack([np.sin(angles), np.cos(angles), result[:, ~is_number]])
    return result


def narrow_columns(x: np.ndarray, features: list[Feature]) -> list[str]:
    """The columns whose values lie so close together that `periodic` encodes them almost alike."""
    return [
        feature["column"]
        for feature, values in zip(features, x.T, strict=True)
        if feature["value"] is None
        and len(known := values[~np.isnan(values)])
        and np.ptp(known) > 0
        and signed_log(known).std() * _FREQUENCIES[-1] < 0.05
    ]


def _check_clients_are_known(learnt: dict[str, Any], clients: set[str]) -> None:
    if unknown := clients - learnt["by_client"].keys():
        who = (
            f"The client '{min(unknown)}' has none" if min(unknown) else "Some rows name no client"
        )
        raise UsageError(
            "Under privacy, data.scale=client can only scale a client by its own training rows. "
            f"{who}. Train with data.split_by=row, or with another data.scale."
        )


def _filled(x: np.ndarray, fill: Any) -> np.ndarray:
    missing = np.isnan(x)
    return np.where(missing, fill, x) if missing.any() else x
