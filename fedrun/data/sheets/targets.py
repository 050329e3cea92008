"""Reads a label column as classes, tags (multilabel), quantities (regression) or survival."""

import ast
import json
import re
import unicodedata
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow.compute as pc
from scipy import sparse

from fedrun.config.schema import Data
from fedrun.data.prepare import labels
from fedrun.data.sheets import signs
from fedrun.data.sheets.numbers import NumberReader
from fedrun.data.sheets.sheet import MISSING, Sheet, Text, find_lookalikes, is_one_of, matches
from fedrun.errors import UsageError

Targets = tuple[str, list[Any] | None, Any]  # the task, the label of each model output, and y
_BITS = {"0": 0, "0.": 0, "0.0": 0, "False": 0, "1": 1, "1.": 1, "1.0": 1, "True": 1}


def guess_label_by_values(sheet: Sheet) -> str:
    """Guess the last column. Without a header, prefer classes to a time stamp or a measurement."""
    *others, last = sheet.columns
    if "c1" not in others or len(sheet.distinct_texts(last)) <= labels.FEW_CLASSES:
        return last
    few = [name for name in others if 1 < len(sheet.distinct_texts(name)) <= labels.FEW_CLASSES]
    if matches(sheet.text(last), r"^\d+$").all():
        is_stamp = len(sheet.distinct_texts(last)) > len(sheet) / 2
        return few[-1] if few and is_stamp else last
    return next((name for name in reversed(few) if matches(sheet.text(name), r"\pL").all()), last)


def find_missing_labels(sheet: Sheet, name: str, config: Data) -> np.ndarray:
    missing = is_one_of(sheet.text(name), MISSING)
    if config.task != "multiclass":  # A class may be called "none" or "-".
        parsed = NumberReader(sheet, config).read(name)
        missing = missing | (np.isnan(parsed.values) & ~parsed.is_invalid & parsed.is_numeric)
    return missing


def read_targets(sheet: Sheet, name: str, config: Data) -> dict[str, Any]:
    """Return the "task", the targets "y", the "labels", and the labels' spelling ("written")."""
    text, task = sheet.text(name), config.task
    if task == "auto" and matches(text, r"^\{.*\}$").any():
        raise UsageError(
            f"{sheet.describe_cells(name, matches(text, r'^[{]'))}: objects, and not labels. Save "
            "the label in a column of its own or, to make each object a class, set "
            "data.task=multiclass."
        )
    is_bracketed = matches(text, r"^\[.*\]$").all()
    has_lists = is_bracketed or matches(text, r"\||^<.*><.*>$|^\[['\"].*\]$").any()
    has_lists = has_lists or matches(text, r"^<.*>$").all()
    may_be_tags = task == "multilabel" or (has_lists and task == "auto")
    from_lists = None
    if may_be_tags or is_bracketed:
        rows = [_split_cell(value, "[|]" if has_lists else "[,;]") for value in text.to_pylist()]
        from_lists = _read_vectors(sheet, name, rows, config)
        if from_lists is None and may_be_tags:
            from_lists = _read_tags(sheet, name, rows)
    task, names, y = from_lists or _read_single_values(sheet, name, config)
    if task == "multiclass" and not config.verbatim:
        # Codes such as 003 and 3 may differ on purpose, so only names with letters are compared.
        words = [word for word in map(str, names or []) if re.search(r"[^\W\d]", word)]
        if pair := find_lookalikes(words):
            raise UsageError(
                f"{sheet.where(name)} holds '{pair[0]}' and '{pair[1]}', which may be one class. "
                "Spell it in one way or, if they are different classes, set data.verbatim=true."
            )
    sheet.warn_of_lookalikes(name, names or [])
    written = _names_as_written(text, names, y) if names and not from_lists else names
    return {"task": task, "labels": names, "written": written, "y": y}


def read_survival(sheet: Sheet, time: str, event: str, config: Data) -> dict[str, Any]:
    """Return what `read_targets` does, for a column of times and a column of events."""
    times = _read_single_values(sheet, time, config.with_options(task="regression"))[2]
    if (times < 0).any():
        raise UsageError(f"{sheet.describe_cells(time, times[:, 0] < 0)}, which is no duration.")
    numbers, text = NumberReader(sheet, config).read(event).values, sheet.text(event)
    happened = (numbers == 1) | is_one_of(text, ["true", "yes"])
    is_known = happened | (numbers == 0) | is_one_of(text, ["false", "no"])
    if not is_known.all():
        raise UsageError(
            f"{sheet.describe_cells(event, ~is_known)}. data.event needs 1, true or yes for an "
            "event, and 0, false or no for a censored row."
        )
    task, _, y = labels.encode_labels(np.c_[times, happened], "survival", sheet.where(event))
    return {"task": task, "labels": None, "written": None, "y": y}


def _read_single_values(sheet: Sheet, name: str, config: Data) -> Targets:
    text, task = sheet.text(name), config.task
    parsed = NumberReader(sheet, config).read(name)
    if parsed.is_numeric and parsed.is_invalid.any() and task != "multiclass":
        raise UsageError(
            f"{sheet.describe_cells(name, parsed.is_invalid)} among numbers. Correct it, list it "
            "in data.missing_values or, if the labels are classes, set data.task=multiclass.",
            {"data.task": "multiclass"} if len(pc.unique(text)) <= 20 else None,
        )
    values = parsed.values
    if np.isnan(values).any():
        values = np.array(text.to_pylist(), object)
    elif task == "regression" or (task == "auto" and (values % 1).any()):
        values = values if config.verbatim else signs.convert_to_one_unit(sheet, name, values)[0]
    elif _are_codes(text, values):
        values = np.array(_drop_zero_fractions(text).to_pylist(), object)
        sheet.findings.warn(f"{sheet.where(name)} holds codes, which are told apart as written.")
    return labels.encode_labels(values, task, sheet.where(name))


def _drop_zero_fractions(text: Text) -> Text:
    return pc.replace_substring_regex(text, r"^(-?\d+)\.0*$", r"\1")


def _are_codes(text: Text, values: np.ndarray) -> bool:
    """Return whether floats would merge different labels: 003 and 3, 1.1 and 1.10, or huge ones."""
    is_number = matches(text, r"^\d+(\.\d+)?$")
    spellings = len(pc.unique(_drop_zero_fractions(text).filter(is_number)))
    return bool(spellings > len(np.unique(values[is_number])) or np.abs(values).max() >= 2**53)


def _names_as_written(text: Text, names: list[Any], y: np.ndarray) -> list[Any]:
    """Return the class names with any zeros that the file pads them with, as in 007 or 1.10."""
    cells = _drop_zero_fractions(text.take(np.unique(y, return_index=True)[1])).to_pylist()
    is_padded = re.compile(r"0\d+(\.\d+)?|\d+\.\d+0").fullmatch
    return [cell if is_padded(cell) else name for cell, name in zip(cells, names, strict=True)]


def _read_vectors(sheet: Sheet, name: str, rows: list[list[str]], config: Data) -> Targets | None:
    """Read lists of equal length, such as [0, 1, 0], as vectors. Return None for other lists."""
    task = config.task
    if len({len(row) for row in rows}) > 1 or not rows[0]:
        return None
    if len(rows[0]) > 1 and all(set(row) <= _BITS.keys() for row in rows):
        bits = np.array([[_BITS[value] for value in row] for row in rows])
        task, names, y = labels.encode_labels(bits, task, sheet.where(name))
        return task, names, sparse.csr_array(y) if task == "multilabel" else y
    if not matches(sheet.text(name), r"^\[[-+\d\s.,eE]+\]$").all():
        return None
    values = np.array(rows, float)
    if task == "regression":
        return labels.encode_labels(values, task, sheet.where(name))
    if task == "auto" and (values % 1).any():
        raise UsageError(
            f"{sheet.where(name)} holds lists of numbers, such as [{', '.join(rows[0])[:60]}]. "
            "For several quantities set data.task=regression, and for tags data.task=multilabel. "
            "Soft labels are not supported: save the most likely class.",
            {"data.task": "regression"},
        )
    if task == "auto" and not config.verbatim:
        raise UsageError(
            f"{sheet.where(name)} holds lists of whole numbers, such as "
            f"[{', '.join(rows[0])[:60]}]. For tags set data.task=multilabel, for several "
            "quantities data.task=regression, and for intervals data.task=multiclass.",
            {"data.task": "multilabel"},
        )
    return None


def _read_tags(sheet: Sheet, name: str, rows: list[list[str]]) -> Targets:
    tags, counts = labels.count_all(rows)
    if nested := [tag for tag in tags if tag.startswith(("{", "["))]:
        raise UsageError(f"{sheet.where(name)} lists {nested[0][:40]}, which is not a tag.")
    return "multilabel", tags, counts.sign()


def _split_cell(value: str, separator: str) -> list[str]:
    if value.startswith("<") and value.endswith(">"):
        parts = value[1:-1].split("><")
    elif value.startswith("[") and value.endswith("]"):
        parts = parse_list(value)
    else:
        parts = re.split(separator, value)
    return [unicodedata.normalize("NFC", part.strip()) for part in parts if part.strip()]


def parse_list(value: str) -> list[str]:
    """Return the items of a list that was written as text by JSON, Python or NumPy."""
    if "," in value or '"' in value:
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return [str(item) for item in parse(value) if item is not None]
    separator = r"," if "," in value else r"(?:(?<=[\d.])|(?<=True)|(?<=False)) +"
    return re.findall(r"'([^']*)'", value) or re.split(separator, value[1:-1])
