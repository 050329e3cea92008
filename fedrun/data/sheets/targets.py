"""What a label column means: classes, tags, or quantities."""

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
from fedrun.data.sheets.numbers import Numbers
from fedrun.data.sheets.sheet import MISSING, Sheet, Text, among, lookalikes, matches
from fedrun.errors import UsageError

Targets = tuple[str, list[Any] | None, Any]  # the task, the value of each output, and y
_BITS = dict.fromkeys(["0", "0.", "0.0", "False"], 0) | dict.fromkeys(["1", "1.", "1.0", "True"], 1)
_EXACT = 2**53  # A float cannot tell larger whole numbers apart.


def missing_labels(sheet: Sheet, name: str, config: Data) -> np.ndarray:
    missing = among(sheet.text(name), MISSING)
    if config.task != "multiclass":  # where a class may be called "none" or "-"
        reading = Numbers(sheet, config).read(name)
        missing = missing | (reading.missing & reading.is_numeric)
    return missing


def targets(sheet: Sheet, name: str, config: Data) -> dict[str, Any]:
    """`labels` as they are encoded, and as they are `written` in the file."""
    text, task = sheet.text(name), config.task
    if task == "auto" and matches(text, r"^\{.*\}$").any():
        raise UsageError(
            f"{sheet.cite(name, matches(text, r'^[{]'))}: objects, and not labels. Save the label "
            "in a column of its own or, to make each object a class, set data.task=multiclass."
        )
    is_bracketed = matches(text, r"^\[.*\]$").all()
    is_listed = is_bracketed or matches(text, r"\||^<.*><.*>$|^\[['\"].*\]$").any()
    is_listed = is_listed or matches(text, r"^<.*>$").all()
    is_split = task == "multilabel" or (is_listed and task == "auto")
    found = None
    if is_split or is_bracketed:
        rows = [_split(value, "[|]" if is_listed else "[,;]") for value in text.to_pylist()]
        found = _vectors(sheet, name, rows, config) or (
            _tags(sheet, name, rows) if is_split else None
        )
    task, names, y = found or _single(sheet, name, config)
    if task == "multiclass" and not config.verbatim:
        _refuse_lookalikes(sheet, name, names or [])
    sheet.warn_of_lookalikes(name, names or [])
    written = _as_written(text, names, y) if names and not found else names
    return {"task": task, "labels": names, "written": written, "y": y}


def _refuse_lookalikes(sheet: Sheet, name: str, classes: list[Any]) -> None:
    """Codes such as 003 and 3 are left alone, since they are told apart on purpose."""
    if pair := lookalikes(text for text in map(str, classes) if re.search(r"[^\W\d]", text)):
        raise UsageError(
            f"{sheet.where(name)} holds '{pair[0]}' and '{pair[1]}', which may be one class. Spell "
            "it in one way or, if they are different classes, set data.verbatim=true."
        )


def _single(sheet: Sheet, name: str, config: Data) -> Targets:
    text, task = sheet.text(name), config.task
    reading = Numbers(sheet, config).read(name)
    if reading.is_numeric and reading.stray.any() and task != "multiclass":
        raise UsageError(
            f"{sheet.cite(name, reading.stray)} among numbers. Correct it, list it in "
            "data.missing_values or, if the labels are classes, set data.task=multiclass.",
            {"data.task": "multiclass"} if len(pc.unique(text)) <= 20 else None,
        )
    values = reading.values
    is_whole = (values % 1 == 0).all()
    if np.isnan(values).any():
        values = np.array(text.to_pylist(), object)
    elif task == "regression" or (task == "auto" and not is_whole):
        values = values if config.verbatim else signs.in_one_unit(sheet, name, values)[0]
    elif _are_codes(text, values):
        values = np.array(_plain(text).to_pylist(), object)
        sheet.findings.warn(f"{sheet.where(name)} holds codes, which are told apart as written.")
    return labels.encode(values, task, sheet.where(name))


def _plain(text: Text) -> Text:
    return pc.replace_substring_regex(text, r"^(-?\d+)\.0*$", r"\1")


def _are_codes(text: Text, values: np.ndarray) -> bool:
    """Whether spellings differ where numbers do not, as 003 and 3 or 1.1 and 1.10 do."""
    digits = matches(text, r"^\d+(\.\d+)?$")
    spellings = len(pc.unique(_plain(text).filter(digits)))
    return bool(spellings > len(np.unique(values[digits])) or np.abs(values).max() >= _EXACT)


def _as_written(text: Text, names: list[Any], y: np.ndarray) -> list[Any]:
    """A number keeps zeros that the file gives it, as in 007 or 1.10."""
    firsts = _plain(text.take(np.unique(y, return_index=True)[1])).to_pylist()
    padded = re.compile(r"0\d+(\.\d+)?|\d+\.\d+0")
    return [own if padded.fullmatch(own) else name for own, name in zip(firsts, names, strict=True)]


def _vectors(sheet: Sheet, name: str, rows: list[list[str]], config: Data) -> Targets | None:
    """Lists of one length whose values count by their place, as in [0, 1, 0]."""
    task = config.task
    if len({len(row) for row in rows}) > 1 or not rows[0]:
        return None
    if len(rows[0]) > 1 and all(_BITS.keys() >= set(row) for row in rows):
        bits = np.array([[_BITS[value] for value in row] for row in rows])
        task, names, y = labels.encode(bits, task, sheet.where(name))
        return task, names, sparse.csr_array(y) if task == "multilabel" else y
    if not matches(sheet.text(name), r"^\[[-+\d\s.,eE]+\]$").all():
        return None
    values = np.array(rows, float)
    if task == "regression":
        return labels.encode(values, task, sheet.where(name))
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


def _tags(sheet: Sheet, name: str, rows: list[list[str]]) -> Targets:
    names, counts = labels.count_all(rows)
    if nested := [own for own in names if own.startswith(("{", "["))]:
        raise UsageError(f"{sheet.where(name)} lists {nested[0][:40]}, which is no tag.")
    return "multilabel", names, counts.sign()


def _split(value: str, separator: str) -> list[str]:
    if value[0] + value[-1] == "<>":
        parts = value[1:-1].split("><")
    elif value[0] + value[-1] == "[]":
        parts = listed(value)
    else:
        parts = re.split(separator, value)
    return [unicodedata.normalize("NFC", part.strip()) for part in parts if part.strip()]


def listed(value: str) -> list[str]:
    """The items of a list as JSON, Python or NumPy writes it."""
    if "," in value or '"' in value:
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return [str(item) for item in parse(value) if item is not None]
    between = r"," if "," in value else r"(?:(?<=[\d.])|(?<=True)|(?<=False)) +"
    return re.findall(r"'([^']*)'", value) or re.split(between, value[1:-1])
