"""Read data that consists of arrays: .npz files, a loader's dict, LEAF's JSON, and the digits."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import distribution
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from scipy import sparse

from fedrun.config.schema import Data
from fedrun.data.augment import ImageInput
from fedrun.data.examples import Examples, Matrix, Source, number_clients, reshape_rows
from fedrun.data.io import cache, files
from fedrun.data.prepare import labels
from fedrun.data.streaming.items import ItemReader, Items
from fedrun.errors import UsageError, did_you_mean
from fedrun.parts.objects import is_on_disk

_MAX_BYTES_READ_WHOLE = 64e6  # A smaller array on disk is read at once, which trains faster.
_LISTS = list, tuple, range
_SPLITS = ("train", "test", "val")
_NAMES = [f"{part}_{split}" for split in _SPLITS for part in ("x", "y", "client")]
# MedMNIST and scikit-learn use other names.
_FORMS = {"{}_images": "x", "{}_labels": "y", "X_{}": "x", "Y_{}": "y"}
_ALIASES = {form.format(split): f"{_FORMS[form]}_{split}" for split in _SPLITS for form in _FORMS}


def digits() -> Source:
    """Read scikit-learn's file directly, because importing scikit-learn takes longer than a run."""
    package = cast(Path, distribution("scikit-learn").locate_file("sklearn"))
    rows = np.loadtxt(package / "datasets/data/digits.csv.gz", delimiter=",")
    examples = Examples(rows[:, :-1].reshape(-1, 1, 8, 8) / 16, rows[:, -1].astype(np.int64))
    return Source("multiclass", list(range(10)), examples)


def arrays(config: Data) -> Source:
    path = files.existing_data_path(config)
    if path.is_dir():
        raise UsageError(
            f"{path} is a folder, and data=arrays reads one .npz file. Join the clients' arrays in "
            "one, with client_train naming each row's client, or load them with data=custom. Files "
            "that hold pickled objects, as PFLlib's do, are never opened: they can run code."
        )
    return from_arrays(load_npz(path), config, str(path))


def load_npz(path: Path) -> dict[str, np.ndarray]:
    with files.reading(path, "an .npz file of plain arrays", zipfile.BadZipFile, zlib.error):
        if not zipfile.is_zipfile(path):
            raise ValueError("save it with numpy.savez(file, x_train=..., y_train=...)")
        arrays = {}
        with np.load(path) as saved:
            for name in saved:
                try:
                    arrays[name] = saved[name]
                except ValueError:
                    if _ALIASES.get(name, name) in _NAMES or len(saved) == 1:
                        raise ValueError(
                            f"{name} holds pickled objects, which could run code. Save it as "
                            "numbers or with astype(str), or load it with data=custom"
                        ) from None
        return arrays


def names_arrays(named: Mapping[Any, Any]) -> bool:
    return any(_ALIASES.get(name, name) in _NAMES for name in named)


def leaf(config: Data) -> Source:
    root = files.existing_data_path(config)
    folders = {split: root / split for split in _SPLITS if (root / split).is_dir()}
    listed = {}
    for split, folder in (folders or {"train": root}).items():
        visible = [path for path in sorted(folder.glob("*.json")) if not files.is_hidden(path)]
        listed[split] = [root] if root.is_file() else visible
    if not listed.get("train"):
        raise UsageError(f"{root} holds no .json files, directly or in train/.")

    def parse() -> dict[str, Any]:
        splits = {split: read_leaf_split(paths) for split, paths in listed.items()}
        return {f"{part}_{name}": splits[name][part] for name in splits for part in splits[name]}

    key = {split: cache.hash_files(paths) for split, paths in listed.items()}
    sources = [path for paths in listed.values() for path in paths]
    return from_arrays(cache.cached("leaf", key, parse, sources), config, str(root))


def read_leaf_split(paths: list[Path]) -> dict[str, np.ndarray]:
    parts: dict[str, list[np.ndarray]] = {"x": [], "y": [], "client": []}
    for path in paths:
        files.check_file_size(path, 2e9, "Split it into several files in one folder.")
        form = "LEAF's JSON, with x and y for each user in user_data"
        with files.reading(path, form, KeyError, TypeError, AttributeError):
            # num_samples is often wrong, so it is not consulted.
            for user, rows in json.loads(path.read_bytes())["user_data"].items():
                if len(rows["x"]) != len(rows["y"]):
                    raise ValueError(f"user {user} has {len(rows['x'])} x and {len(rows['y'])} y")
                if None in rows["y"]:
                    raise ValueError(f"y of user {user} is missing in row {rows['y'].index(None)}")
                if rows["y"]:
                    parts["x"].append(_leaf_rows(rows["x"]))
                    parts["y"].append(np.array(rows["y"]))
                    parts["client"].append(np.full(len(rows["y"]), user))
    with files.reading(paths[0].parent, "LEAF data with rows of one shape"):
        return {name: np.concatenate(values) for name, values in parts.items()}


def _leaf_rows(rows: list[Any]) -> np.ndarray:
    """Return one client's numbers or texts. In Sent140, the text is the last of five fields."""
    try:
        return np.array(rows, np.float32)
    except ValueError:
        if not all(isinstance(part, str) for row in rows for part in row):
            raise
        if all(isinstance(row, list) and len(row) == 5 for row in rows):
            return np.array([row[-1] for row in rows])
        return np.array([row if isinstance(row, str) else " ".join(row) for row in rows])


def _extract_texts(named: dict[str, Any], splits: list[str], where: str) -> list[str] | None:
    """If x holds strings, return them all, and replace them in `named` by their indices."""
    first = named["x_train"]
    is_listed = not sparse.issparse(first) and np.iterable(first)
    if not is_listed or not any(isinstance(row, str | bytes) for row in islice(first, 1)):
        return None
    texts: list[str] = []
    for name in (f"x_{split}" for split in splits):
        rows = [row.decode() if isinstance(row, bytes) else row for row in named[name]]
        if others := [row for row, text in enumerate(rows) if not isinstance(text, str)]:
            raise UsageError(f"{where}: {name}, row {others[0]} is no text, and others are.")
        named[name] = np.arange(len(texts), len(texts) + len(rows))
        texts += map(str, rows)
    return texts


def from_arrays(named: Mapping[str, Any], config: Data, where: str) -> Source:
    """Check arrays that are named x_train, y_train and so on, and make a data set of them."""
    named = {k if _ALIASES.get(k, k) in named else _ALIASES[k]: v for k, v in named.items()}
    present = [name for name in _SPLITS if name == "train" or {f"x_{name}", f"y_{name}"} & {*named}]
    is_unlabelled = config.task == "next_token"
    for name in (f"{part}_{split}" for split in present for part in "xy"):
        if name not in named and not (is_unlabelled and name[0] == "y"):
            raise UsageError(f"{where} has no {name}. It holds: {', '.join(named) or 'nothing'}.")
    unused = [name for name in named if name not in _NAMES]
    warnings = [f"{where}: {name} is not used.{did_you_mean(name, _NAMES)}" for name in unused]

    texts = _extract_texts(named, present, where)
    if texts is not None and is_unlabelled and "y_train" in named:
        warnings.append(f"{where}: y is not used, since each token's target is the next one.")
        named = {name: array for name, array in named.items() if not name.startswith("y_")}
    if not (is_unlabelled or config.read_whole is True) and _is_lazy(named["x_train"]):
        named |= _as_items(named, present)
    splits = {split: _read_split(named, split, config, where, warnings) for split in present}

    xs, ys = [rows.x for rows in splits.values()], [rows.y for rows in splits.values()]
    forms = {(x.shape[1:], x.dtype == np.uint8, sparse.issparse(x)) for x in xs}
    if len(forms) > 1 or len({(y.shape[1:], y.dtype.kind == "U") for y in ys}) > 1:
        kinds = ", ".join(f"{array.dtype}{list(array.shape)}" for array in [*xs, *ys])
        raise UsageError(f"{where}: the splits' arrays differ in kind: {kinds}.")
    task, names, targets = config.task, None, np.concatenate(ys)
    if not is_unlabelled:
        task, names, targets = labels.encode_labels(targets, task, f"{where}: y")
    for split, y in zip(splits, np.split(targets, np.cumsum([*map(len, ys)])[:-1]), strict=True):
        splits[split] = replace(splits[split], y=y)
    images = ImageInput() if xs[0].dtype == np.uint8 else None
    source = Source(task, names, splits["train"], splits.get("test"), images=images, texts=texts)
    # The first release read no validation arrays, so the source's fingerprint leaves them out.
    return replace(source, val=splits.get("val"), identity=source.fingerprint, warnings=warnings)


def _is_lazy(x: Any) -> bool:
    """Return whether x is a large array on disk, or makes each row when it is asked for."""
    if is_on_disk(x):
        is_lazy = x.nbytes > _MAX_BYTES_READ_WHOLE
    else:
        is_in_memory = sparse.issparse(x) or hasattr(x, "__array__") or isinstance(x, _LISTS)
        is_lazy = not is_in_memory and hasattr(x, "__len__") and hasattr(x, "__getitem__")
    if not (is_lazy and len(x)):
        return False
    first = np.asarray(x[0])
    return first.ndim != 1 or first.dtype.kind == "f"  # Ids are read whole, to find their range.


def _as_items(named: dict[str, Any], splits: list[str]) -> dict[str, Items]:
    def make_batch(rows: list[Any]) -> tuple[torch.Tensor, None]:
        x = to_features(np.stack([np.asarray(row) for row in rows]), "in their batch", None)
        return torch.from_numpy(np.ascontiguousarray(x)), None

    reader = ItemReader(
        {f"x_{split}": named[f"x_{split}"] for split in splits}, [make_batch] * len(splits)
    )
    numbers = np.split(np.arange(reader.offsets[-1]), reader.offsets[1:-1])
    return {name: Items.of(reader, part) for name, part in zip(reader.titles, numbers, strict=True)}


def _read_split(
    named: Mapping[str, Any], split: str, config: Data, where: str, warnings: list[str]
) -> Examples:
    shape = config.shape if "shape" in config.declaration.settings else None
    x = named[f"x_{split}"]
    if not isinstance(x, Items):
        x = to_features(x, f"{where}: x_{split}", shape)
    y = _to_array(named.get(f"y_{split}", np.empty((x.shape[0], 0))))
    ids = _to_array(named[f"client_{split}"]).ravel() if f"client_{split}" in named else None
    for name, values in {"y": y, "client": ids}.items():
        if values is not None and (values.ndim == 0 or len(values) != x.shape[0]):
            mismatch = f"{name}_{split} has the shape {list(values.shape)}"
            raise UsageError(f"{where}: x_{split} has {x.shape[0]:,} rows, and {mismatch}.")
    _refuse_missing(y, f"{where}: y_{split}")
    if ids is not None and (lacks_id := _is_missing(ids)).any():
        warnings.append(f"{where}: dropped {lacks_id.sum():,} {split} rows with no client id.")
        x, y, ids = x[~lacks_id], y[~lacks_id], ids[~lacks_id]
    if not len(y):
        raise UsageError(f"{where}: x_{split} has no rows.")
    if y.shape[1:] == (1,) and config.task not in ("multilabel", "any"):
        y = y[:, 0]
    return Examples(x, y) if ids is None else Examples(x, y, *number_clients(ids))


def _to_array(values: Any) -> np.ndarray:
    array = values.toarray() if sparse.issparse(values) else np.asarray(values)
    if array.dtype.kind == "O":  # pandas gives texts as objects, and missing ones as None or NaN.
        array = np.array(["" if v is None or v != v else v for v in array.tolist()])
    return array.astype(str) if array.dtype.kind == "S" else array


def to_features(values: Any, where: str, shape: list[int] | None) -> Matrix:
    """Check the values, and return them as floats or as uint8 images with the channels last."""
    try:
        values = reshape_rows(values if sparse.issparse(values) else np.asarray(values), shape)
    except ValueError:
        raise UsageError(f"{where} has rows of different lengths. Pad them, with 0.") from None
    if sparse.issparse(values):
        x = sparse.csr_array(values).astype(np.float64)
        if len(bad := np.flatnonzero(~np.isfinite(x.data))):
            row = x.indptr.searchsorted(bad[0], side="right") - 1
            raise UsageError(f"{where}, row {row}, column {x.indices[bad[0]]} is {x.data[bad[0]]}.")
        return x
    x = np.require(np.asarray(values), requirements=["C", "W"])
    if x.dtype.kind not in "biuf" or x.ndim == 0:
        raise UsageError(f"{where} must hold rows of numbers, not {x.dtype}.")
    if x.dtype == np.uint8 and x.ndim in (3, 4):
        channels_first = x.ndim == 4 and x.shape[1] <= 4 < x.shape[3]
        return x.transpose(0, 2, 3, 1) if channels_first else x.reshape(*x.shape[:3], -1)
    _refuse_missing(x, where)
    x = x.astype(np.result_type(x.dtype, np.float32), copy=False)
    return x[:, None] if x.ndim == 1 else x


def _is_missing(values: np.ndarray) -> np.ndarray:
    return values == "" if values.dtype.kind == "U" else ~np.isfinite(values)


def _refuse_missing(values: np.ndarray, where: str) -> None:
    missing = _is_missing(values)
    if missing.any():
        row, *column = (int(i) for i in np.unravel_index(missing.argmax(), missing.shape))
        at = f", column {', '.join(map(str, column))}" if column else ""
        cell = f"{where}, row {row}{at} (counting from 0)"
        value = values[missing][0] or "empty"
        raise UsageError(f"{cell} is {value}. Fill it in or remove the row.")
