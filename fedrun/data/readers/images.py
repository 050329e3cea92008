"""Read images: in a folder for each class, with their labels in a table, or with masks."""

import glob
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.augment import ImageInput
from fedrun.data.examples import FileFormat, Source
from fedrun.data.io import files, pixels
from fedrun.data.io.data_files import DataFiles, find_data_files
from fedrun.data.io.split_names import SPLIT_BY_WORD, take_split_word
from fedrun.data.prepare import labels
from fedrun.data.readers import image_layout, image_tables, masks
from fedrun.data.readers.image_folders import (
    Picture,
    files_below,
    folders_in,
    list_pictures,
    unwrap,
    visible,
)
from fedrun.data.rows_by_split import divide_by_split, number_splits
from fedrun.data.sheets.formats import SUFFIXES
from fedrun.errors import UsageError

_TABLES = SUFFIXES - {".txt"}
_NO_CLASS = {"images", "imgs", "unknown", "unlabeled", "unlabelled", *SPLIT_BY_WORD}


def images(config: Data) -> Source:
    if not (config.mask or config.task == "segmentation") and (tables := _find_tables(config)):
        return replace(image_tables.read_tables(tables, config), images=ImageInput())
    for setting in ("split", "group", "time"):
        if getattr(config, setting):
            raise UsageError(
                f"data.{setting} names a column, and these images have no table. Folders called "
                "train, val and test are splits. Groups come from data.layout or "
                "data.group_pattern."
            )
    path = files.existing_data_path(config)
    read = masks.read_with_masks if config.mask or config.task == "segmentation" else read_folders
    return replace(read(path, config), images=ImageInput())


def read_folders(root: Path, config: Data) -> Source:
    if not root.is_dir():
        raise UsageError(f"{root} must be a folder that holds one folder per class.")
    pictures = list_pictures(root, config)
    levels = image_layout.choose_layout(pictures, root, config)
    training = [x for x in pictures if x.split == "train" and len(x.folders) >= len(levels)]
    classes = {picture.folders[levels.index("class")] for picture in training}
    if len(classes) < 2:
        raise UsageError(
            f"{root} must hold {'/'.join(levels).upper()}/image files for two classes or more. For "
            "images whose labels are in a table, give that table as data.path."
        )
    meanings = [dict(zip(levels, picture.folders, strict=False)) for picture in training]
    used = list(training)
    warnings: list[str] = []
    for split in ("test", "val"):
        of_split = [picture for picture in pictures if picture.split == split]
        labelled = _label_held_out(of_split, levels, classes, warnings)
        used += labelled
        meanings += labelled.values()
    if name := min({meaning["class"] for meaning in meanings} - classes, default=None):
        raise UsageError(f"{root}: the class {name} has no training images. Rename or remove it.")

    paths, names = [picture.path for picture in used], sorted(classes)
    number = labels.positions(names)
    y = np.array([number[meaning["class"]] for meaning in meanings])
    by_level = {level: [meaning.get(level, "") for meaning in meanings] for level in levels}
    keys = image_layout.find_keys(by_level, paths, root, config)
    parsed = pixels.decode_cached(paths, root, config.image_size)
    if skipped := sorted(set(files_below(root)) - {*paths}):
        warnings.append(
            f"Skipped {len(skipped):,} files that are not images in a class's folder, such as "
            f"{skipped[0]}."
        )
    return Source(
        "multiclass",
        names,
        **divide_by_split(parsed["x"], y, number_splits(x.split for x in used), **keys),
        file_format=FileFormat(bits=parsed["bits"]),
        warnings=warnings + parsed["warnings"],
    )


def _label_held_out(
    pictures: list[Picture], levels: list[str], classes: set[str], warnings: list[str]
) -> dict[Picture, dict[str, str]]:
    """Return what each picture's folders mean. A held-out split may have classes alone."""
    folders = {picture.folders for picture in pictures}
    if len(folders) == 1 and {name.lower() for name in min(folders)} <= _NO_CLASS - classes:
        folder = pictures[0].path.parents[len(min(folders))]
        tables = [path for path in visible(folder) if path.suffix.lower() in SUFFIXES]
        lists = (image_tables.label_from_list(pictures, classes, table) for table in tables)
        pictures, levels = next(filter(None, lists), []), ["class"]
        if not pictures:
            warnings.append(f"The images in {folder} have no labels, so that split is left out.")
    elif max(map(len, folders), default=0) == 1:
        levels = ["class"]
    deep_enough = [picture for picture in pictures if len(picture.folders) >= len(levels)]
    return {picture: dict(zip(levels, picture.folders, strict=False)) for picture in deep_enough}


def _find_tables(config: Data) -> DataFiles | None:
    """Return the tables of labels that data.path names or holds, unless folders give classes."""
    if config.path and not Path(config.path).exists() and glob.has_magic(config.path):
        return find_data_files(config, _TABLES)
    path = files.existing_data_path(config)
    if path.is_file():
        return find_data_files(config, _TABLES)
    tables = [file for file in visible(path) if file.suffix.lower() in _TABLES]
    tables = tables or sorted(path.glob("*/*.parquet"))  # Hugging Face puts them in data/.
    if not tables or (_has_class_folders(path) and not config.label):
        return None
    if len(tables) == 1:
        return find_data_files(replace(config, path=str(tables[0])), _TABLES)
    has_splits = any(take_split_word(table.stem)[0] == "train" for table in tables)
    if has_splits or all(table.suffix.lower() == ".parquet" for table in tables):
        found = find_data_files(config, _TABLES)
        return replace(found, warnings=[])  # It would name the images as skipped files.
    return None


def _has_class_folders(root: Path) -> bool:
    folders = folders_in(unwrap(root))
    training = [folder for folder in folders if SPLIT_BY_WORD.get(folder.name.lower()) == "train"]
    return bool(folders_in(training[0])) if training else len(folders) > 1
