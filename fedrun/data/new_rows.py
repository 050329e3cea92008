"""Read a file that a run has not seen, in the way that the run's data was read.

The rows come out as a reader gives them. `Preparation.transform` then prepares them for the model.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.augment import to_uint8_images
from fedrun.data.examples import Examples, Matrix, number_clients
from fedrun.data.io import files, pixels
from fedrun.data.prepare.preparation import Preparation
from fedrun.data.prepare.table import TableScaling
from fedrun.data.prepare.unit_norm import UnitNorm
from fedrun.data.readers import arrays, image_tables, libsvm, saved_inputs, text
from fedrun.data.readers.image_folders import images_below
from fedrun.data.readers.leaf import read_leaf_split
from fedrun.data.sheets import new_table
from fedrun.data.sheets.formats import SUFFIXES, read_sheet
from fedrun.data.sheets.sheet import Sheet, setting_as_list
from fedrun.errors import UsageError
from fedrun.support import console, trees


@dataclass(frozen=True)
class NewRows:
    x: Matrix  # For a run on a Dataset, it is a tree of tensors.
    other_columns: dict[str, list[str]] = field(default_factory=dict)  # not read by the model
    clients: list[str] | None = None  # of each row, if the file or the user names them
    has_window: np.ndarray | None = None  # for a forecast, the rows that end a whole window
    # The rows' labels are found in one of these.
    sheet: Sheet | None = None
    config: Data | None = None  # the settings with which the sheet was read
    image_paths: list[Path] | None = None
    saved_labels: Any = None  # as a LEAF or LIBSVM file has them

    def __len__(self) -> int:
        return int((trees.tensors_in(self.x) or [self.x])[0].shape[0])

    @property
    def examples(self) -> Examples:
        if not self.clients:
            return Examples(self.x, None)
        return Examples(self.x, None, *number_clients(np.array(self.clients, object)))


def read_new_rows(
    path: Path, run: Data, overrides: dict[str, Any], preparation: Preparation, client: str | None
) -> NewRows:
    if not path.exists():
        raise UsageError(f"{path} does not exist.")
    if preparation.file_format.item_inputs:
        inputs = NewRows(saved_inputs.read(path, preparation.file_format.item_inputs))
        return inputs if client is None else replace(inputs, clients=[client] * len(inputs))
    if preparation.find(TableScaling):
        return _read_sheet(path, run, overrides, preparation, client)
    if preparation.file_format.first_index is not None:
        rows = _read_libsvm(path, preparation)
    elif path.suffix.lower() in (".npz", ".npy"):
        rows = _convert_array(path, NewRows(saved_inputs.load_array(path)), run, preparation)
    elif leaf_files := _find_leaf_files(path):
        leaf = read_leaf_split(leaf_files, run)
        users = leaf["client"].tolist()
        saved = NewRows(leaf["x"], {"user": users}, users, saved_labels=leaf.get("y"))
        rows = _convert_array(path, saved, run, preparation)
    elif preparation.reads_texts:
        return _read_sheet(path, run, overrides, preparation, client)
    elif preparation.images:
        rows = _read_images(path, run, overrides, preparation)
    else:
        raise UsageError(
            f"{path} must be an .npy file, an .npz file with the rows as x, or LEAF's JSON."
        )
    if not preparation.reads_texts:
        _check_type_and_shape(path, rows.x, preparation)
    return rows if client is None else replace(rows, clients=[client] * rows.x.shape[0])


def _read_libsvm(path: Path, preparation: Preparation) -> NewRows:
    (x, labels), first = libsvm.read_rows(path), preparation.file_format.first_index
    if x[:, :first].nnz:
        raise UsageError(
            f"{path} counts its features from 0, and the run's file counted from 1. Save it as "
            "that one was, in scikit-learn with zero_based=False."
        )
    x = x[:, first:]
    x.resize(x.shape[0], *preparation.input_shape)  # The model has no weights for new features.
    return NewRows(x, saved_labels=labels)


def _convert_array(path: Path, saved: NewRows, config: Data, preparation: Preparation) -> NewRows:
    if not saved.x.size:
        raise UsageError(f"{path} holds no rows.")
    if preparation.reads_texts:
        if saved.x.dtype.kind not in "US" or saved.x.ndim != 1:
            raise UsageError(f"{path} must hold one text for each row, as the run's data did.")
        texts = [row.decode() if isinstance(row, bytes) else row for row in saved.x.tolist()]
        return replace(saved, x=np.array(texts, object))
    x = arrays.to_features(saved.x, str(path), config.shape)
    if preparation.pretrained and x.dtype != np.uint8:
        images = to_uint8_images(x)
        x = x if images is None else images
    return replace(saved, x=_resize_images(x, preparation))


def _find_leaf_files(path: Path) -> list[Path]:
    paths = sorted(path.iterdir()) if path.is_dir() else [path]
    paths = [file for file in paths if file.suffix.lower() == ".json" and not files.is_hidden(file)]
    return paths if paths and b'"user_data"' in paths[0].read_bytes() else []


def _read_images(
    path: Path, config: Data, overrides: dict[str, Any], preparation: Preparation
) -> NewRows:
    paths: Any = images_below(path)
    columns = {"file": [str(x.relative_to(path)) if path.is_dir() else x.name for x in paths]}
    sheet = None
    if path.is_file() and path.suffix.lower() in SUFFIXES:
        config = new_table.reading_settings(path, config).with_options(**overrides)
        sheet = read_sheet([path], config)
        paths, columns = image_tables.images_of_new_sheet(sheet, config)
    if not paths:
        raise UsageError(f"{path} is no image, and no folder with images.")
    shape, side = preparation.stored_shape, config.image_size
    size = (side, side) if side else None
    if len(shape) == 3:  # With data.unit_norm, the rows are flat and do not tell the images' size.
        size = shape[0], shape[1]
    x = pixels.decode(paths, path, size, preparation.file_format.bits or 16)
    listed = paths if isinstance(paths[0], Path) else None
    return NewRows(_resize_images(x, preparation), columns, None, None, sheet, config, listed)


def _resize_images(x: Matrix, preparation: Preparation) -> Matrix:
    """Give grey or RGB images the run's size and channels. Other rows stay as they are."""
    shape = preparation.stored_shape
    are_images = preparation.images and x.dtype == np.uint8 and x.ndim - 1 == len(shape) == 3
    if are_images and x.shape[1:] != shape and {x.shape[-1], shape[-1]} <= {1, 3}:
        return pixels.resize(x, shape)
    return x


def _check_type_and_shape(path: Path, x: Matrix, preparation: Preparation) -> None:
    are_bytes, shape = preparation.images is not None, list(preparation.stored_shape)
    if preparation.task == "next_token" and x.ndim == 2:  # Sequences may have any length.
        return
    is_flattened = preparation.find(UnitNorm) and np.prod(x.shape[1:]) == np.prod(shape)
    if (x.dtype == np.uint8) != are_bytes or not (list(x.shape[1:]) == shape or is_flattened):
        raise UsageError(
            f"{path} has rows of {x.dtype}{list(x.shape[1:])}, and the run's were "
            f"{'uint8' if are_bytes else 'float'}{shape}."
        )


def _read_sheet(
    path: Path, run: Data, overrides: dict[str, Any], preparation: Preparation, client: str | None
) -> NewRows:
    config = new_table.reading_settings(path, run).with_options(**overrides)
    scaling, file_format = preparation.find(TableScaling), preparation.file_format
    if file_format.window and not config.time:
        raise UsageError("A forecast needs data.time, the column that orders the rows.")
    if scaling:
        needed = list(dict.fromkeys(feature["column"] for feature in scaling.features))
    else:
        usual = ["Body", "Title"] if path.suffix.lower() == ".xml" else ["text"]
        needed = file_format.text_columns or setting_as_list(config.text) or usual
    sheet = new_table.read_new_sheet(path, config, file_format, needed).with_empty_rows()
    names = {}  # the sheet's spelling of each needed column
    for name in needed:
        try:
            names[name] = sheet.find(name, "")
        except UsageError:
            sheet.findings.problem(f"{path} needs one column '{name}', which the model reads.")
    sheet.findings.raise_if_problems()

    if client is None:
        clients = new_table.find_clients(sheet, config, preparation)
    else:
        clients = [client] * len(sheet)
    has_window = None
    if scaling:
        x = new_table.read_features(sheet, names, config, run.decimal, file_format, scaling)
        if file_format.window:
            x, has_window = new_table.cut_windows(sheet, x, config, file_format)
        new_table.warn_of_unknown_clients(sheet, scaling, clients)
    elif preparation.response_length:
        x = np.array(text.read_conversations(sheet, list(names.values()), config, False), object)
    else:
        x = np.array(text.join_texts(sheet, list(names.values())), object)
    for warning in sheet.findings.warnings:
        console.warn(warning)
    unused = [name for name in sheet.columns if name not in set(names.values())]
    others = {name: sheet.text(name).to_pylist() for name in unused}
    return NewRows(x, others, clients, has_window, sheet, config)
