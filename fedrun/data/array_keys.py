"""Find the arrays that data.group and data.time name, such as patient_train and patient_test."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.io.array_files import NAMES
from fedrun.data.sheets.repeating_ids import is_id_name
from fedrun.errors import UsageError
from fedrun.support import console


def read_keys(
    named: Mapping[str, Any], splits: list[str], config: Data, where: str
) -> tuple[dict[str, dict[str, np.ndarray]], list[str]]:
    """Return each split's "group" and "time" numbers, and the names of the unused arrays."""
    keys: dict[str, dict[str, np.ndarray]] = {split: {} for split in splits}
    unused = [name for name in named if name not in NAMES]
    for key, stem in {"group": config.group, "time": config.time}.items():
        if not stem:
            continue
        # A given split may come without ids. The training rows' groups still serve validation.
        present = [x for x in splits if key == "time" or x == "train" or f"{stem}_{x}" in named]
        for split in sorted(set(splits) - set(present)):
            console.warn(f"{where}: the {split} rows have no groups, so they may share training's.")
        names = [f"{stem}_{split}" for split in present]
        if missing := [name for name in names if name not in named]:
            raise UsageError(
                f"data.{key}={stem} needs an array {missing[0]} with a value for each row. "
                f"{where} holds: {', '.join(named)}."
            )
        arrays = [
            _check(np.asarray(named[name]).ravel(), key, f"{where}: {name}") for name in names
        ]
        if len({array.dtype.kind == "U" for array in arrays}) > 1:
            raise UsageError(f"{where}: {' and '.join(names)} mix texts and numbers.")
        ranks = np.unique(np.concatenate(arrays), return_inverse=True)[1]
        parts = np.split(ranks, np.cumsum([len(array) for array in arrays])[:-1])
        for split, part in zip(present, parts, strict=True):
            keys[split][key] = part
        unused = [name for name in unused if name not in names]
    if config.group is None:
        _ask_about_ids(named, unused, config, where)
    return keys, unused


def keys_as_array(values: Sequence[Any]) -> np.ndarray:
    return np.array(values, "datetime64[us]" if isinstance(values[0], date) else None)


def _check(values: np.ndarray, key: str, where: str) -> np.ndarray:
    if values.dtype.kind in "OS":
        values = np.array(["" if x is None or x != x else x for x in values.tolist()]).astype(str)
    if values.dtype.kind == "U" and key == "time":
        raise UsageError(f"{where} holds texts. data.time needs numbers, or NumPy's datetime64.")
    is_missing = values == "" if values.dtype.kind == "U" else values != values
    if is_missing.any():
        raise UsageError(f"{where}, row {is_missing.argmax()} is empty. Fill it in or remove it.")
    return values


def _ask_about_ids(named: Mapping[str, Any], unused: list[str], config: Data, where: str) -> None:
    for name in unused:
        stem = str(name).removesuffix("_train")
        if stem == name or not (is_id_name(stem) or stem in ("group", "groups")):
            continue
        ids = np.asarray(named[name]).ravel().tolist()
        if 1 < len(set(ids)) < 0.98 * len(ids):
            remedy, as_clients = {"data.group": stem}, ""
            if "client" in config.declaration.settings and "client_train" not in named:
                remedy["data.client"] = stem
                as_clients = f"To make each id a client, set data.client={stem}. "
            raise UsageError(
                f"{where}: {name} looks like an id that repeats. {as_clients}To keep an id's rows "
                f"on one side of every split, set data.group={stem}. If the rows are independent, "
                "set data.group=false.",
                remedy,
            )
