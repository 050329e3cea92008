"""Read data that consists of arrays: NumPy's files, a loader's dict, and the digits."""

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
from fedrun.data.array_keys import read_keys
from fedrun.data.augment import ImageInput
from fedrun.data.examples import Examples, Matrix, Source, number_clients, reshape_rows
from fedrun.data.io import array_files, files
from fedrun.data.io.array_files import NAMES
from fedrun.data.io.data_files import given_paths
from fedrun.data.io.split_names import SPLITS
from fedrun.data.prepare import labels
from fedrun.data.streaming.items import ItemReader, Items
from fedrun.errors import UsageError, did_you_mean
from fedrun.parts.objects import is_on_disk

_MAX_BYTES_READ_WHOLE = 64e6  # A smaller array on disk is read at once, which trains faster.
_LISTS = list, tuple, range


def digits() -> Source:
    """Read scikit-learn's file directly, because importing scikit-learn takes longer than a run."""
    package = cast(Path, distribution("scikit-learn").locate_file("sklearn"))
    rows = np.loadtxt(package / "datasets/data/digits.csv.gz", np.uint8, delimiter=",")
    examples = Examples(rows[:, :-1].reshape(-1, 1, 8, 8) / 16, rows[:, -1].astype(np.int64))
    return Source("multiclass", list(range(10)), examples)


def arrays(config: Data) -> Source:
    path = files.existing_data_path(config)
    named = array_files.load(path)
    for split, given in given_paths(config).items():
        if Path(given) == path:
            raise UsageError(f"data.{split}_path is data.path, so its rows would be trained on.")
        named = {name: array for name, array in named.items() if not name.endswith(f"_{split}")}
        named |= array_files.load_split(files.existing_path(given, f"data.{split}_path"), split)
    if config.client:
        if f"{config.client}_train" not in named:
            raise UsageError(
                f"data.client={config.client} needs {config.client}_train, and {path} holds: "
                f"{', '.join(named)}."
            )
        ids = {split: named.pop(f"{config.client}_{split}", None) for split in SPLITS}
        named = {name: array for name, array in named.items() if not name.startswith("client_")}
        named |= {f"client_{split}": array for split, array in ids.items() if array is not None}
        if config.group == config.client:
            config = config.with_options(group="client")
    return from_arrays(named, config, str(path))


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
    named = array_files.with_usual_names(named)
    present = [name for name in SPLITS if name == "train" or {f"x_{name}", f"y_{name}"} & {*named}]
    is_unlabelled = config.task == "next_token"
    for name in (f"{part}_{split}" for split in present for part in "xy"):
        if name not in named and not (is_unlabelled and name[0] == "y"):
            raise UsageError(f"{where} has no {name}. It holds: {', '.join(named) or 'nothing'}.")
    keys, unused = read_keys(named, present, config, where)
    warnings = [f"{where}: {name} is not used.{did_you_mean(name, NAMES)}" for name in unused]

    texts = _extract_texts(named, present, where)
    if texts is not None and is_unlabelled and "y_train" in named:
        warnings.append(f"{where}: y is not used, since each token's target is the next one.")
        named = {name: array for name, array in named.items() if not name.startswith("y_")}
    if not (is_unlabelled or config.read_whole is True) and _is_lazy(named["x_train"]):
        named |= _as_items(named, present)
    splits = {
        name: _read_split(named, name, keys[name], config, where, warnings) for name in present
    }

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
    if "client_train" in named:
        source = replace(source, has_dropped_rows=len(source.train) < len(named["client_train"]))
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
    named: Mapping[str, Any],
    split: str,
    keys: dict[str, np.ndarray],
    config: Data,
    where: str,
    warnings: list[str],
) -> Examples:
    shape = config.shape if "shape" in config.declaration.settings else None
    x = named[f"x_{split}"]
    if not isinstance(x, Items):
        x = to_features(x, f"{where}: x_{split}", shape)
    y = _to_array(named.get(f"y_{split}", np.empty((x.shape[0], 0))))
    ids = _to_array(named[f"client_{split}"]).ravel() if f"client_{split}" in named else None
    for name, values in ({"y": y, "client": ids} | keys).items():
        if values is not None and (values.ndim == 0 or len(values) != x.shape[0]):
            mismatch = f"{name}_{split} has the shape {list(values.shape)}"
            raise UsageError(f"{where}: x_{split} has {x.shape[0]:,} rows, and {mismatch}.")
    _refuse_missing(y, f"{where}: y_{split}")
    if ids is not None and (lacks_id := _is_missing(ids)).any():
        warnings.append(f"{where}: dropped {lacks_id.sum():,} {split} rows with no client id.")
        x, y, ids = x[~lacks_id], y[~lacks_id], ids[~lacks_id]
        keys = {name: values[~lacks_id] for name, values in keys.items()}
    if not len(y):
        raise UsageError(f"{where}: x_{split} has no rows.")
    if y.shape[1:] == (1,) and config.task not in ("multilabel", "any"):
        y = y[:, 0]
    client, names = (None, None) if ids is None else number_clients(ids)
    return Examples(x, y, client, names, keys.get("group"), keys.get("time"))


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
