"""Read a new file's labels, and encode them as the run's training labels were."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fedrun.contracts.task import VOID
from fedrun.data.prepare.labels import count_matrix, positions
from fedrun.data.prepare.preparation import Preparation
from fedrun.data.prepare.scaling import TargetScaling
from fedrun.data.readers import masks, saved_inputs
from fedrun.data.sheets import new_table, targets, typed_files
from fedrun.data.sheets.as_trained import NumbersAsTrained, TrainedNumbers, respell
from fedrun.data.sheets.sheet import Sheet, matches
from fedrun.errors import UsageError
from fedrun.evaluation.columns import Columns
from fedrun.support import console

_MAX_LISTED = 20


class Labels(NamedTuple):
    rows: np.ndarray  # the numbers of the rows whose inputs have a label
    y: Any  # for those rows: class numbers, tags, quantities or masks


def read_labels(columns: Columns, takes_any_targets: bool) -> Labels:
    """With `takes_any_targets`, the run has the user's own loss, which gets arrays as they are."""
    rows, preparation, where = columns.rows, columns.preparation, f"{columns.path}: y"
    if rows.sheet is not None:
        return _from_sheet(rows.sheet, columns)
    if rows.image_paths:
        return _from_masks(columns) if columns.config.mask else _from_folders(columns)
    y, everything = saved_labels(columns), np.arange(len(rows))
    if y is None:
        raise UsageError(f"{columns.path} holds no labels. Save them as y, beside x in an .npz.")
    if isinstance(y, list):  # LIBSVM gives each row a tuple of numbers.
        y = [[f"{value:.15g}" for value in row] for row in y]
        if preparation.task == "multilabel":
            return Labels(everything, _encode_tags(y, preparation, where))
        if any(len(row) != 1 for row in y):
            raise UsageError(f"{columns.path} has rows without exactly one label.")
        y = np.array(y, float)[:, 0]
    if y.shape[:1] != (len(rows),):
        raise UsageError(f"{where} has the shape {list(y.shape)}, for {len(rows):,} rows.")
    if y.dtype.kind == "f" and not np.isfinite(y).all():
        raise UsageError(f"{where} holds NaN or infinity. Leave those rows out.")
    is_untouched = takes_any_targets and y.dtype.kind in "biuf" and not preparation.positive
    return Labels(everything, y if is_untouched else _encode_array(y, preparation, where))


def saved_labels(columns: Columns) -> Any:
    """Return the labels that were saved beside the inputs, or None if there are none."""
    if not columns.arrays:
        return columns.rows.saved_labels
    if columns.typed_label and columns.typed_label not in columns.arrays:
        raise UsageError(f"{columns.path} has no array {columns.typed_label}, as data.label says.")
    names = columns.config.label, saved_inputs.LABELS_BY_INPUTS[columns.inputs_name]
    return next((columns.arrays[name] for name in names if name in columns.arrays), None)


def _encode_array(y: np.ndarray, preparation: Preparation, where: str) -> np.ndarray:
    task, outputs = preparation.task, len(preparation.labels or [])
    if task == "segmentation":
        values = np.unique(y)
        return _number_mask_values(values.tolist(), preparation, where)[values.searchsorted(y)]
    if task == "multiclass" or preparation.positive:
        is_one_hot = (
            y.shape[1:] == (outputs,) and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all()
        )
        if not is_one_hot and y.size != len(y):
            raise UsageError(f"{where} has the shape {list(y.shape)}; give one label per row.")
        classes = y.argmax(1) if is_one_hot else y.ravel()
        classes = classes.astype(int) if classes.dtype.kind == "b" else classes
        return _encode_classes(classes.astype(str).tolist(), preparation, where)
    width = {"multilabel": outputs, "survival": 2}.get(task, preparation.outputs)
    is_valid = y.dtype.kind in "biuf" and (task != "multilabel" or np.isin(y, (0, 1)).all())
    if not is_valid or (y.size != len(y) * width and not preparation.file_format.item_inputs):
        raise UsageError(f"{where} is {y.dtype}{list(y.shape)}, and needs {width} numbers a row.")
    return (y if preparation.file_format.item_inputs else y.reshape(len(y), -1)).astype(float)


def _from_sheet(sheet: Sheet, columns: Columns) -> Labels:
    config, preparation = columns.config, columns.preparation
    name = sheet.find(config.label or preparation.file_format.label_column or "label", "data.label")
    has_classes = preparation.task == "multiclass" or preparation.positive
    config = config.with_options(task="multiclass" if has_classes else preparation.task)
    event = sheet.find(config.event, "data.event") if config.event else None
    is_missing = [
        targets.find_missing_labels(sheet, x, config) for x in filter(None, [name, event])
    ]
    rows = np.flatnonzero(~np.any(is_missing, axis=0))
    if not len(rows):
        raise UsageError(f"{sheet.where(name)} holds no label.")
    labelled, where = sheet.filter(np.isin(np.arange(len(sheet)), rows)), sheet.where(name)
    if event:
        y = targets.read_survival(labelled, name, event, config)["y"]
    elif has_classes:
        y = _encode_classes(_class_texts(labelled, name, preparation), preparation, where)
    elif preparation.task == "multilabel":
        read = targets.read_targets(labelled, name, config)
        tags = np.array(list(map(str, read["labels"])), object)
        matrix = sparse.csr_array(read["y"])
        y = _encode_tags(np.split(tags[matrix.indices], matrix.indptr[1:-1]), preparation, where)
    elif preparation.task == "survival":
        raise UsageError("A survival run needs data.event, the column that marks the events.")
    else:
        y = _read_quantities(labelled, name, columns)
        y = y[:, 0] if preparation.task == "any" else _encode_array(y, preparation, where)
    if not (window := preparation.file_format.window):
        return Labels(rows, y)

    # The window that ends in a row predicts the label of a later row of its series.
    place = new_table.places_in_series(sheet, config, preparation.file_format)
    _, ends, labelled_rows = np.intersect1d(
        place + window["horizon"], place[rows], assume_unique=True, return_indices=True
    )
    return Labels(ends, y[labelled_rows])


def _read_quantities(sheet: Sheet, name: str, columns: Columns) -> np.ndarray:
    """Read a column of numbers in the unit of the training labels, as `predict` reads features."""
    config, preparation = columns.config, columns.preparation
    if matches(sheet.text(name), r"^\[.*\]$").all():
        return targets.read_targets(sheet, name, config.with_options(task="regression"))["y"]
    file_format, scaling = preparation.file_format, preparation.find(TargetScaling)
    how = (file_format.columns or {}).get(file_format.label_column or "", {})
    size = how.get("size") or (math.hypot(scaling.mean[0], scaling.std[0]) if scaling else None)
    trained = {
        name: TrainedNumbers(how.get("form", ""), how.get("mark", ""), how.get("sign"), size)
    }
    known = set(sheet.findings.warnings)
    values = NumbersAsTrained(sheet, config, trained, columns.run_decimal).column(name).values
    sheet.findings.raise_if_problems()
    for warning in sheet.findings.warnings:
        if warning not in known:
            console.warn(warning)
    return values[:, None]


def _class_texts(sheet: Sheet, name: str, preparation: Preparation) -> list[str]:
    """Return a column's classes. Parquet may store numbers, and the names that the run knows."""
    texts, path = sheet.text(name).to_pylist(), sheet.origins[0].path
    names = typed_files.read_class_names(path, name) if path.suffix.lower() == ".parquet" else None
    if names and set(names) & set(preparation.positive or preparation.labels or []):
        by_number = {str(number): text for number, text in enumerate(names)}
        return [by_number.get(text, text) for text in texts]
    return texts


def _from_folders(columns: Columns) -> Labels:
    classes = np.array(columns.folders.get("class", []), object)
    if not len(rows := np.flatnonzero(classes != "")):
        raise UsageError(
            f"{columns.path} gives no labels. Give a folder that holds a folder for each class, or "
            "a table of the images' names and labels."
        )
    y = _encode_classes(classes[rows].tolist(), columns.preparation, str(columns.path))
    return Labels(rows, y)


def _from_masks(columns: Columns) -> Labels:
    pattern, paths = columns.config.mask, columns.rows.image_paths or []
    pairs = {row: (path, masks.mask_of(path, pattern)) for row, path in enumerate(paths)}
    pairs = {row: pair for row, pair in pairs.items() if pair[1].is_file()}
    if not pairs:
        raise UsageError(f"No image in {columns.path} has a mask by data.mask={pattern}.")
    y, values = masks.read_masks(list(pairs.values()), columns.rows.x.shape[1:3])
    numbers = np.full(VOID + 1, VOID, np.uint8)
    numbers[: len(values)] = _number_mask_values(values, columns.preparation, str(columns.path))
    return Labels(np.array(list(pairs)), numbers[y])


def _number_mask_values(values: list[Any], preparation: Preparation, where: str) -> np.ndarray:
    numbers = positions(preparation.labels or [])
    if unknown := [x for x in values if x not in numbers and x >= 0 and x != VOID]:
        raise _unknown_class(unknown[0], list(numbers), where)
    if VOID in values and VOID not in numbers and 1 not in values:  # It is white, and not void.
        raise _unknown_class(VOID, list(numbers), where)
    return np.array([numbers.get(value, VOID) for value in values], np.uint8)


def _encode_classes(texts: list[str], preparation: Preparation, where: str) -> np.ndarray:
    known = list(map(str, preparation.positive or preparation.labels or []))
    texts, numbers = respell(texts, known), positions(known)
    if not preparation.positive:
        if unknown := [text for text in texts if text not in numbers]:
            raise _unknown_class(unknown[0], known, where)
        return np.array([numbers[text] for text in texts])

    # A run does not store its negative labels, so only the user can see if one is misspelt.
    is_positive = np.array([text in numbers for text in texts])
    if not is_positive.any():
        raise UsageError(f"{where} holds none of the run's positive labels, {_listed(known)}.")
    if negative := sorted(set(texts) - numbers.keys()):
        console.warn(f"{where}: the negative class is {_listed(negative)}.", "note")
    if preparation.task == "regression":  # This is data.binary.
        return np.where(is_positive, 1.0, -1.0)[:, None]
    return is_positive.astype(np.int64)


def _encode_tags(rows: Sequence[Any], preparation: Preparation, where: str) -> Any:
    """As in training, tags that the model has no output for are left out."""
    known = list(map(str, preparation.labels or []))
    written = sorted({tag for row in rows for tag in row})
    numbers = positions(known)
    pairs = zip(written, respell(written, known), strict=True)
    columns = {tag: numbers[spelling] for tag, spelling in pairs if spelling in numbers}
    if not columns:
        raise UsageError(f"{where} holds none of the run's tags, {_listed(known)}.")
    return count_matrix(rows, columns, len(known)).sign()


def _unknown_class(value: Any, known: list[Any], where: str) -> UsageError:
    return UsageError(
        f"{where} holds the class '{value}', and the model knows only {_listed(known)}. Write the "
        "labels as the training data did, or leave those rows out."
    )


def _listed(values: list[Any]) -> str:
    return ", ".join(map(str, values[:_MAX_LISTED])) + (", …" if values[_MAX_LISTED:] else "")
