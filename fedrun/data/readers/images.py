"""Read image files, which are in one folder per class or are listed in a table of labels."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.augment import ImageInput
from fedrun.data.examples import Examples, FileFormat, Source
from fedrun.data.io import cache, files, pixels
from fedrun.data.prepare import labels
from fedrun.data.readers import masks
from fedrun.data.sheets import formats
from fedrun.data.sheets.labelled import LabelledSheet, to_source
from fedrun.errors import UsageError

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= {"val": "val", "valid": "val", "validation": "val", "dev": "val"}


def images(config: Data) -> Source:
    path = files.existing_data_path(config)
    if config.mask or config.task == "segmentation":
        return replace(_read_segmentation(path, config), images=ImageInput())
    listing = _find_labels_file(path, config)
    source = _read_listed(listing, config) if listing else read_folders(path, config.image_size)
    return replace(source, images=ImageInput())


def read_folders(root: Path, side: int | None = None) -> Source:
    if not root.is_dir():
        raise UsageError(f"{root} must be a folder that holds one folder per class.")
    listed: dict[str, list[tuple[str, Path]]] = {}
    for split, folder in _find_split_folders(root).items():
        is_doubled = _folders_in(folder) == [folder / folder.name]  # as in train/train/CLASS
        for child in _folders_in(folder / folder.name if is_doubled else folder):
            for path in images_below(child):
                listed.setdefault(split, []).append((child.name, path))
    names = sorted({name for items in listed.values() for name, _ in items})
    if "train" not in listed or len(names) < 2:
        raise UsageError(
            f"{root} must hold CLASS/image files for two classes or more. For images whose labels "
            "are in a table, give that table as data.path."
        )
    if name := min(set(names) - {name for name, _ in listed["train"]}, default=None):
        raise UsageError(f"{root}: the class {name} has no training images. Rename or remove it.")

    paths = [path for split in sorted(listed) for _, path in listed[split]]
    parsed = _decode(paths, root, side)
    splits: dict[str, Any] = {}
    number, start = labels.positions(names), 0
    for split in sorted(listed):
        y = np.array([number[name] for name, _ in listed[split]])
        splits[split] = Examples(parsed["x"][start : start + len(y)], y)
        start += len(y)
    skipped = sorted(set(_files_below(root)) - set(paths))
    warning = f"Skipped {len(skipped):,} files that are not images in a class's folder, such as "
    warnings = [warning + f"{path}." for path in skipped[:1]] + parsed["warnings"]
    file_format = FileFormat(bits=parsed["bits"])
    return Source("multiclass", names, **splits, file_format=file_format, warnings=warnings)


def _read_segmentation(root: Path, config: Data) -> Source:
    if not (config.mask and config.task == "segmentation" and root.is_dir()):
        raise UsageError(
            "task=segmentation and data.mask go together, on a folder of images. The pattern "
            "names each image's mask, as in data.mask='{stem}_mask.png'."
        )
    folders = _named_as_splits(_folders_in(root))
    if "train" not in folders:
        folders = {"train": root}
    listed = {split: images_below(folder) for split, folder in folders.items()}
    return masks.read_with_masks(listed, root, config)


def images_below(path: Path) -> list[Path]:
    return [file for file in _files_below(path) if file.suffix.lower() in pixels.SUFFIXES]


def _find_split_folders(root: Path) -> dict[str, Path]:
    """Return each split's folder, such as train/ or seg_train/, or else `root` for training."""
    root = _unwrap(root)
    folders = _folders_in(root)
    exact = _named_as_splits(folders)
    if "train" in exact:
        return exact
    matches: dict[str, Path] = {}
    for folder in folders:
        words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", folder.name)
        for split in {_SPLITS[word.lower()] for word in words if word.lower() in _SPLITS}:
            if matches.setdefault(split, folder) != folder and _folders_in(folder):
                raise UsageError(f"{matches[split]} and {folder} both look like the {split} split.")
    if "train" in matches and _folders_in(matches["train"]):
        return matches
    if "train" in matches and len(matches) > 1:
        raise UsageError(
            f"{root} holds splits, such as {matches['train'].name}, with no folder per class in "
            "them. If the labels are in a table, give that table as data.path."
        )
    return {"train": root}


def _named_as_splits(folders: list[Path]) -> dict[str, Path]:
    return {_SPLITS[path.name.lower()]: path for path in folders if path.name.lower() in _SPLITS}


def _unwrap(folder: Path) -> Path:
    """Step into a folder that only wraps the data, as unpacking an archive often leaves one."""
    inner = _folders_in(folder)
    is_wrapper = len(inner) == 1 and len(_folders_in(inner[0])) > 1
    return inner[0] if is_wrapper else folder


def _find_labels_file(path: Path, config: Data) -> Path | None:
    if path.is_file():
        return path
    tables = [file for file in _visible(path) if file.suffix.lower() in formats.SUFFIXES - {".txt"}]
    has_classes = len(_folders_in(_unwrap(path))) > 1
    return tables[0] if len(tables) == 1 and (config.label or not has_classes) else None


def _read_listed(listing: Path, config: Data) -> Source:
    """Read the images that a table lists. By default, the column that names most images is used."""
    rows = LabelledSheet([listing], config)
    sheet, present = rows.sheet, images_below(listing.parent)
    known = _index_by_name(present, listing.parent)

    def paths_in(column: str) -> list[Path | None]:
        names = sheet.text(column).to_pylist()
        return [known.get(name.replace("\\", "/").removeprefix("./")) for name in names]

    columns = [sheet.find(config.file, "data.file")] if config.file else sheet.columns
    listed = {name: paths_in(name) for name in columns if name not in rows.special_columns}
    column = max(listed, key=lambda name: len(set(listed[name]) - {None}), default=rows.label)
    paths = listed.get(column) or paths_in(column)
    if None in paths:
        rows.findings.problem(
            f"{sheet.describe_cells(column, np.array([path is None for path in paths]))}, which "
            f"names no single image below {listing.parent}. data.file is the column of the files' "
            "names."
        )
    elif not config.verbatim:
        paths = _drop_repeats(rows, column, paths)
    parsed = rows.encode_labels()
    if unlisted := len(set(present) - set(paths)):
        rows.findings.warn(f"{unlisted:,} images below {listing.parent} have no label.")
    parsed |= _decode([path for path in paths if path], listing, config.image_size)
    source = to_source(parsed | {"warnings": rows.findings.warnings + parsed["warnings"]}, config)
    return replace(source, file_format=replace(source.file_format, bits=parsed["bits"]))


def _drop_repeats(rows: LabelledSheet, column: str, paths: list[Path | None]) -> list[Path | None]:
    """Drop the rows that list an image again, since it could land in both training and test."""
    sheet = rows.sheet
    columns = [sheet.text(name).to_pylist() for name in rows.special_columns]
    examples = list(zip(paths, *columns, strict=True))
    firsts: dict[Path | None, int] = {}
    first_rows = np.array([firsts.setdefault(path, row) for row, path in enumerate(paths)])
    differing = np.array([examples[first] != examples[row] for row, first in enumerate(first_rows)])
    if differing.any():
        rows.findings.problem(
            f"{sheet.describe_cells(column, differing)}, which an earlier row gives another label "
            "or client. Give each image one row, with its tags as a|b. data.verbatim=true keeps "
            "all the rows, and may then test on images that it trained on."
        )
    rows.drop(~differing & (first_rows != np.arange(len(paths))), "an image that is listed already")
    return [path for row, path in enumerate(paths) if first_rows[row] == row or differing[row]]


def _index_by_name(paths: list[Path], root: Path) -> dict[str, Path | None]:
    """Map names such as cats/1.png, 1.png and 1 to the image's path, or to None if ambiguous."""
    known: dict[str, Path | None] = {}
    for path in paths:
        parts = path.relative_to(root).parts
        for end in [str(path), *("/".join(parts[start:]) for start in range(len(parts)))]:
            for name in (end, end.removesuffix(path.suffix)):
                known[name] = None if name in known else path
    return known | {path.relative_to(root).as_posix(): path for path in paths}


def _decode(paths: list[Path], origin: Path, side: int | None) -> dict[str, Any]:
    def decode() -> dict[str, Any]:
        bits = pixels.bit_depth(paths)
        x = pixels.decode(paths, origin, (side, side) if side else None, bits)
        return {"x": x, "bits": bits}

    parsed = cache.cached("images", [cache.hash_files(paths), side], decode, paths)
    note = f"{origin}: its 16-bit images use {parsed['bits']} bits, and are scaled by that range."
    return parsed | {"warnings": [note] if parsed["bits"] < 16 else []}


def _visible(folder: Path) -> list[Path]:
    return sorted((p for p in folder.iterdir() if not files.is_hidden(p)), key=lambda p: p.name)


def _folders_in(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if path.is_dir()]


def _files_below(path: Path) -> list[Path]:
    return [f for child in _visible(path) for f in _files_below(child)] if path.is_dir() else [path]
