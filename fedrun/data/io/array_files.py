"""Load named arrays, such as x_train, from an .npz file or from a folder with a file for each."""

import warnings
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedrun.data.io import files
from fedrun.data.io.other_programs import refuse_if_foreign
from fedrun.data.io.split_names import SPLIT_BY_WORD, SPLITS, take_split_word
from fedrun.errors import UsageError

NAMES = [f"{part}_{split}" for split in SPLITS for part in ("x", "y", "client")]
# MedMNIST and scikit-learn use other names.
_FORMS = {"{}_images": "x", "{}_labels": "y", "X_{}": "x", "Y_{}": "y"}
_ALIASES = {form.format(split): f"{_FORMS[form]}_{split}" for split in SPLITS for form in _FORMS}
_PARTS = {"x": "x", "images": "x", "features": "x", "data": "x", "y": "y", "labels": "y"}
_SUFFIXES = {".npy", ".txt", ".csv", ".tsv"}


def with_usual_names(named: Mapping[str, Any]) -> dict[str, Any]:
    return {k if _ALIASES.get(k, k) in named else _ALIASES[k]: v for k, v in named.items()}


def names_arrays(named: Mapping[Any, Any]) -> bool:
    return any(_ALIASES.get(name, name) in NAMES for name in named)


def load(path: Path) -> dict[str, np.ndarray]:
    if not path.is_dir():
        return with_usual_names(load_npz(path))
    named = {name: _load_array(file, name) for name, file in list_arrays(path).items()}
    for file in sorted(path.glob("*.npz")):
        if split := SPLIT_BY_WORD.get(file.stem.lower()):
            named |= load_split(file, split)
    if not names_arrays(named):
        for file in sorted(path.iterdir()):
            refuse_if_foreign(file)
        raise UsageError(
            f"{path} holds no files such as x_train.npy and y_train.npy, or train.npz. Join the "
            "clients' arrays in one .npz file, with client_train naming each row's client, or load "
            "them with data=custom. Files that hold pickled objects, as PFLlib's do, are never "
            "opened: they can run code."
        )
    return named


def load_split(path: Path, split: str) -> dict[str, np.ndarray]:
    """Load a file or folder that holds one split, whose arrays may be called x and y, or x_test."""
    by_split: dict[str | None, dict[str, np.ndarray]] = {}
    for name, array in load(path).items():
        mentioned, part, _ = take_split_word(name)
        by_split.setdefault(mentioned, {})[f"{_PARTS.get(part.lower(), part)}_{split}"] = array
    complete = [name for name, arrays in by_split.items() if f"x_{split}" in arrays]
    if split not in complete and len(complete) != 1:
        raise UsageError(
            f"{path} must hold the {split} rows, as x and y or x_{split} and y_{split}."
        )
    return by_split[split if split in complete else complete[0]]


def list_arrays(folder: Path) -> dict[str, Path]:
    """Find files such as X_train.npy, train_labels.txt and train/y.npy, by their arrays' names."""
    inner = [path for path in sorted(folder.iterdir()) if path.name.lower() in SPLIT_BY_WORD]
    listed: dict[str, Path] = {}
    for parent in [folder, *filter(Path.is_dir, inner)]:
        for path in sorted(parent.iterdir()):
            split, part, _ = take_split_word(path.stem)
            split = split or SPLIT_BY_WORD.get(parent.name.lower())
            if split and part and path.suffix.lower() in _SUFFIXES and not files.is_hidden(path):
                name = f"{_PARTS.get(part.lower(), part)}_{split}"
                if listed.setdefault(name, path) != path:
                    raise UsageError(
                        f"{listed[name]} and {path} may both be {name}. Move one away."
                    )
    return listed


def load_npz(path: Path) -> dict[str, np.ndarray]:
    refuse_if_foreign(path)
    if path.suffix.lower() == ".npy":
        raise UsageError(f"{path} is one array. Give the folder that holds x_train and y_train.")
    with files.reading(path, "an .npz file of plain arrays", zipfile.BadZipFile, zlib.error):
        if not zipfile.is_zipfile(path):
            raise ValueError("save it with numpy.savez(file, x_train=..., y_train=...)")
        arrays = {}
        with np.load(path) as saved:
            for name in saved:
                try:
                    arrays[name] = saved[name]
                except ValueError:
                    if _ALIASES.get(name, name) in NAMES or len(saved) == 1:
                        raise ValueError(
                            f"{name} holds pickled objects, which could run code. Save it as "
                            "numbers or with astype(str), or load it with data=custom"
                        ) from None
        return arrays


def _load_array(path: Path, name: str) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        with files.reading(path, "an array without pickled objects"):
            return np.load(path)
    form = "rows of numbers without a header (join files with headers into one, for data=table)"
    with files.reading(path, form), warnings.catch_warnings(action="ignore"):
        lines = files.read_decompressed(path)[1].decode("utf-8-sig").splitlines()
        separator = "," if "," in "".join(lines[:1]) else None
        first = "".join(lines[:1]).replace(",", " ").split()
        if name.startswith("x_") and len(first) > 1 and first == [*map(str, range(len(first)))]:
            raise ValueError("its first row numbers the columns. Save it with header=False")
        try:
            return np.loadtxt(lines, delimiter=separator, comments=None, ndmin=2)
        except ValueError:
            if name.startswith("x_"):
                raise
            return np.array([line.strip() for line in lines if line.strip()])  # labels or ids
