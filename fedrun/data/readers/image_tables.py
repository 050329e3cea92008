"""Read images whose labels are in a table, which either names their files or holds them."""

import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.examples import Source
from fedrun.data.io import pixels
from fedrun.data.io.data_files import DataFiles
from fedrun.data.readers import image_layout
from fedrun.data.readers.image_folders import Picture, images_below, index_by_name
from fedrun.data.sheets import typed_files
from fedrun.data.sheets.formats import read_sheet
from fedrun.data.sheets.labelled import LabelledSheet
from fedrun.data.sheets.parsing import Parsed, parse_files, to_source
from fedrun.data.sheets.questions import ask_about_columns
from fedrun.data.sheets.sheet import Sheet, holds_images
from fedrun.errors import UsageError


def read_tables(found: DataFiles, config: Data) -> Source:
    if config.layout not in (None, "class"):
        raise UsageError(
            "data.layout is for classes in folders, and these labels are in a table. Name clients "
            "and groups with data.client and data.group, or with their patterns.",
            {"data.layout": None},
        )
    if not typed_files.has_binary_column(found.paths[0]):
        return _with_bits(_read_listed(found, config), config)
    if config.client_pattern or config.group_pattern:
        raise UsageError("These images have no paths. Use data.client and data.group instead.")
    source = _with_bits(parse_files(config, _parse_embedded, found), config)
    names = typed_files.read_class_names(found.paths[0], source.file_format.label_column or "")
    labels = source.labels or []
    if names and labels and all(type(x) is int and 0 <= x < len(names) for x in labels):
        return replace(source, written_labels=[names[number] for number in labels])
    return source


def _with_bits(parsed: Parsed, config: Data) -> Source:
    source = to_source(parsed, config)
    return replace(source, file_format=replace(source.file_format, bits=parsed["bits"]))


def _parse_embedded(rows: LabelledSheet) -> Parsed:
    column = _find_image_column(rows.sheet, rows.config)
    ask_about_columns(rows, [column], are_features=False)
    parsed, origin, side = rows.encode_labels(), rows.sheet.origins[0].path, rows.config.image_size
    images = _open_embedded(rows.sheet, column)
    bits = pixels.bit_depth(images, origin)
    x = pixels.decode(images, origin, (side, side) if side else None, bits)
    return parsed | {"x": x, "bits": bits}


def images_of_new_sheet(sheet: Sheet, config: Data) -> tuple[list[Any], dict[str, list[str]]]:
    """Return the images that a table holds or names, and its columns of text."""
    others = [name for name in sheet.columns if not holds_images(sheet, name)]
    texts = {name: sheet.text(name).to_pylist() for name in others}
    if len(others) < len(sheet.columns):
        return _open_embedded(sheet, _find_image_column(sheet, config)), texts
    folder = sheet.origins[0].path.parent
    known = index_by_name(images_below(folder), folder)
    columns = [sheet.find(config.file, "data.file")] if config.file else others
    listed = {name: [known.get(_as_path(cell)) for cell in texts[name]] for name in columns}
    column = max(listed, key=lambda name: len(set(listed[name]) - {None}))
    if None in listed[column]:
        cells = sheet.describe_cells(column, np.array([path is None for path in listed[column]]))
        raise UsageError(f"{cells}, which names no single image below {folder}.")
    return listed[column], texts


def _as_path(cell: str) -> str:
    return cell.replace("\\", "/").removeprefix("./")


def _find_image_column(sheet: Sheet, config: Data) -> str:
    names = {
        name.removesuffix(".bytes"): name for name in sheet.columns if holds_images(sheet, name)
    }
    if config.image in names or (config.image is None and len(names) == 1):
        return names[config.image or min(names)]
    raise UsageError(
        f"data.image must name a column of images in {sheet.title}. "
        f"It has: {', '.join(names) or 'none'}."
    )


def _open_embedded(sheet: Sheet, column: str) -> list[io.BytesIO]:
    contents = sheet.columns[column].to_pylist()
    if None in contents:
        raise UsageError(f"{sheet.where(column, contents.index(None))} holds no image.")
    return [io.BytesIO(content) for content in contents]


def _read_listed(found: DataFiles, config: Data) -> Parsed:
    """Read the images whose files a table names, from data.file or else the column that fits."""
    rows = LabelledSheet(found, config)
    sheet, root = rows.sheet, found.paths[found.splits.index("train")].parent
    present = {folder: images_below(folder) for folder in {path.parent for path in found.paths}}
    known = {folder: index_by_name(paths, folder) for folder, paths in present.items()}

    def find(name: str, origin: int) -> Path | None:
        name = _as_path(name)
        of_folder = known[found.paths[origin].parent]
        return of_folder.get(name) or of_folder.get(f"{found.splits[origin]}/{name}")

    def paths_in(column: str) -> list[Path | None]:
        return list(map(find, sheet.text(column).to_pylist(), sheet.origin_of_row))

    columns = [sheet.find(config.file, "data.file")] if config.file else sheet.columns
    listed = {name: paths_in(name) for name in columns if name not in rows.special_columns}
    column = max(listed, key=lambda name: len(set(listed[name]) - {None}), default=rows.label)
    paths = listed.get(column) or paths_in(column)
    if None in paths:
        rows.findings.problem(
            f"{sheet.describe_cells(column, np.array([path is None for path in paths]))}, which "
            f"names no single image below {root}. data.file is the column of the files' names."
        )
    elif not config.verbatim:
        paths = _drop_repeats(rows, column, paths)
    if not config.group_pattern:
        ask_about_columns(rows, [column], are_features=False)
    parsed, images = rows.encode_labels(), [path for path in paths if path]
    if unlisted := len(set().union(*present.values()) - set(images)):
        rows.findings.warn(f"{unlisted:,} images below {root} have no label.")
    parsed |= image_layout.find_keys({}, images, root, config)
    parsed |= pixels.decode_cached(images, found.paths[0], config.image_size)
    return parsed | {"warnings": found.warnings + rows.findings.warnings + parsed["warnings"]}


def label_from_list(
    pictures: list[Picture], classes: set[str], table: Path
) -> list[Picture] | None:
    """Put the pictures into the classes that a table gives, as Tiny-ImageNet's val_annotations.txt.

    Return None unless one column names the pictures and exactly one other names their classes.
    """
    try:
        sheet = read_sheet([table], Data(name="images", options={"header": False}))
    except UsageError:
        return None
    by_name = index_by_name([picture.path for picture in pictures], table.parent)
    columns = [sheet.text(name).to_pylist() for name in sheet.columns]
    names = max(columns, key=lambda cells: len({by_name.get(cell) for cell in cells}))
    rows = [row for row, name in enumerate(names) if by_name.get(name)]
    labels = [
        cells for cells in columns if cells is not names and {cells[row] for row in rows} <= classes
    ]
    if len(labels) != 1 or len(rows) < max(1, len(sheet) - 1):  # The first row may be a header.
        return None
    label_of: dict[Any, str] = {by_name[names[row]]: labels[0][row] for row in rows}
    return [x._replace(folders=(label_of[x.path],)) for x in pictures if x.path in label_of]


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
