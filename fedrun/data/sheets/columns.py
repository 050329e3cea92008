"""What a sheet's columns mean: numbers, text, client ids and labels."""

import ast
import re
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from fedrun.config.schema import Data
from fedrun.data import cache, files, labels
from fedrun.data.examples import Encoder, Examples, Fit, Source, client_numbers
from fedrun.data.sheets.sheet import MOST_BYTES, Sheet, folded, read_sheet
from fedrun.errors import UsageError

_MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n"]
_NO_NUMBER = [
    *_MISSING,
    "none",
    "?",
    "-",
    "--",
    ".",
    "inf",
    "-inf",
    "infinity",
    "#div/0!",
    "#value!",
]
_SPACERS = " '’\u00a0\u202f"


def _number_pattern(mark: str, grouping: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{grouping}{_SPACERS}]\d{{3}})+)"
    return rf"^[-+]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


_PATTERNS = {"point": _number_pattern(".", ","), "comma": _number_pattern(",", ".")}


def names_in(setting: str | list[str] | None) -> list[str]:
    return [setting] if isinstance(setting, str) else setting or []


def text_of(sheet: Sheet, name: str) -> Any:
    """The column as stripped text, empty where it has no value."""
    with files.reading(sheet.path, f"text in column '{name}'", pa.ArrowException):
        text = pc.utf8_trim_whitespace(sheet.table[name].cast(pa.string())).fill_null("")
    if pc.all(pc.string_is_ascii(text)).as_py():
        return text
    return pa.array([unicodedata.normalize("NFC", value) for value in text.to_pylist()])


def lookalikes(sheet: Sheet, name: str, values: Iterable[Any]) -> list[str]:
    """A warning if two of a column's distinct values may be one value spelled two ways."""
    spellings: dict[str, Any] = {}
    for value in values:
        plain = folded(unicodedata.normalize("NFKC", str(value))).rstrip(".")
        if (other := spellings.setdefault(plain, value)) != value:
            return [f"{sheet.where(name)}: '{other}' and '{value}' count as different values."]
    return []


def refuse_missing(sheet: Sheet, name: str, missing: np.ndarray) -> None:
    if missing.any():
        row = int(missing.argmax())
        value = sheet.table[name][row].as_py()
        what = "is empty" if value in (None, "") else f"holds '{value}' in place of a value"
        more = f" (and {missing.sum() - 1:,} more rows)" if missing.sum() > 1 else ""
        raise UsageError(f"{sheet.where(name, row)} {what}{more}. Fill it in or remove the row.")


def numbers_of(sheet: Sheet, name: str, decimal: str) -> np.ndarray | None:
    """The column's numbers, or none if it is text. A column of nearly all numbers is refused."""
    kind = sheet.table[name].type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        values = sheet.table[name].cast(pa.float64(), safe=False).to_numpy()
        refuse_missing(sheet, name, ~np.isfinite(values))
        return values

    text = text_of(sheet, name)
    blank = _among(text, _NO_NUMBER)
    bare = _bare(text)
    fits = {mark: _matches(bare, mark) for mark in _PATTERNS if decimal in ("auto", mark)}
    best = max(fits, key=lambda mark: fits[mark].sum())
    if 2 * fits[best].sum() <= (~blank).sum():
        return None
    refuse_missing(sheet, name, blank)
    if not fits[best].all():
        row = int(fits[best].argmin())
        raise UsageError(
            f"{sheet.where(name, row)} holds '{text[row]}' among numbers with a decimal {best}. "
            "Correct it or, if the column is a category, name it in data.categorical."
        )
    readings = {mark: _parsed(bare, mark) for mark in fits if fits[mark].all()}
    if len(readings) == 2 and (differ := readings["point"] != readings["comma"]).any():
        best = _decimal_mark(sheet, name, int(differ.argmax()))
    refuse_missing(sheet, name, ~np.isfinite(readings[best]))
    return readings[best]


def _among(text: Any, words: list[str]) -> np.ndarray:
    return np.asarray(pc.is_in(pc.utf8_lower(text), pa.array(words)))


def _bare(text: Any) -> Any:
    """Without a spreadsheet's currency and percent signs, and with a plain minus."""
    text = pc.replace_substring_regex(text, r"^'|[\s\x{a0}]*[$€£¥%][\s\x{a0}]*", "")
    return pc.replace_substring_regex(text, r"^\((.+)\)$|^[−–](.+)$|^(.*\d)-$", r"-\1\2\3")


def _matches(text: Any, mark: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, _PATTERNS[mark]))


def _parsed(text: Any, mark: str) -> np.ndarray:
    plain = pc.replace_substring_regex(text, f"[{',' if mark == 'point' else '.'}{_SPACERS}]", "")
    return np.asarray(pc.replace_substring(plain, ",", ".").cast(pa.float64()))


@lru_cache(1)
def _certain_marks(sheet: Sheet) -> frozenset[str]:
    marks = set()
    for other in sheet.table.column_names:
        if pa.types.is_string(sheet.table[other].type):
            text = _bare(text_of(sheet, other))
            fitting = [mark for mark in _PATTERNS if _matches(text, mark).all()]
            marks |= set(fitting) if len(fitting) == 1 else set()
    return frozenset(marks)


def _decimal_mark(sheet: Sheet, name: str, row: int) -> str:
    """Settle a value like 1,234 by the file's other columns, or ask."""
    marks = set(_certain_marks(sheet))
    value = str(text_of(sheet, name)[row])
    if not marks and "." in value and sheet.separator != ";":
        return "point"
    if len(marks) != 1:
        raise UsageError(
            f"{sheet.where(name, row)} holds '{value}', whose mark may be decimal or may group "
            "thousands. Set data.decimal=point or data.decimal=comma."
        )
    return marks.pop()


def _tags_of(sheet: Sheet, name: str, task: str) -> list[list[str]] | None:
    """Each row's tags, or none if the column holds single labels."""
    column = sheet.table[name]
    if pa.types.is_nested(column.type):
        refuse_missing(sheet, name, np.asarray(column.is_null()))
        return [[str(tag).strip() for tag in row if tag is not None] for row in column.to_pylist()]
    text = text_of(sheet, name)
    refuse_missing(sheet, name, _among(text, _MISSING))
    listed = pc.any(pc.match_substring_regex(text, r"\||^<.*>$|^\[.*\]$")).as_py()
    if task == "multilabel" or (listed and task == "auto"):
        return [_split_tags(value, "[|]" if listed else "[,;]") for value in text.to_pylist()]
    return None


def _split_tags(value: str, separator: str) -> list[str]:
    if value[0] + value[-1] == "<>":
        parts = value[1:-1].split("><")
    elif value[0] + value[-1] == "[]":
        parts = re.findall(r"'([^']*)'", value) or re.split(
            r"," if "," in value else r"(?<=[\d.]) +", value[1:-1]
        )
        if "," in value or '"' in value:  # JSON or Python, as opposed to NumPy's ['a' 'b']
            with suppress(ValueError, SyntaxError, TypeError):
                parts = [str(tag) for tag in ast.literal_eval(value)]
    else:
        parts = re.split(separator, value)
    return [unicodedata.normalize("NFC", part.strip()) for part in parts if part.strip()]


def _indicators(tags: list[list[str]]) -> np.ndarray | None:
    """Lists like [0, 1, 0] mark tags by their place, and are not the two tags 0 and 1."""
    bits = {"0": 0, "0.": 0, "0.0": 0, "False": 0, "1": 1, "1.": 1, "1.0": 1, "True": 1}
    if all(len(row) == len(tags[0]) > 1 and bits.keys() >= set(row) for row in tags):
        return np.array([[bits[value] for value in row] for row in tags])
    return None


def _clients(sheet: Sheet, name: str, warnings: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Which rows have a client id, and those rows' clients."""
    ids = pc.replace_substring_regex(text_of(sheet, name), r"^(\d+)\.0$", r"\1")
    owned = ~_among(ids, [*_MISSING, "none"])
    if not _matches(ids, "point")[owned].all():  # Among names, NA may be a region.
        owned |= _among(ids, ["na"])
    if not owned.any():
        raise UsageError(f"{sheet.where(name)} holds no client ids.")
    warnings += lookalikes(sheet, name, pc.unique(ids).to_pylist())
    return owned, client_numbers(np.array(ids.to_pylist(), object)[owned])


def _targets(sheet: Sheet, name: str, config: Data, warnings: list[str]) -> dict[str, Any]:
    tags = _tags_of(sheet, name, config.task)
    if tags is not None and (matrix := _indicators(tags)) is not None:
        task, names, y = labels.encode(matrix, config.task, sheet.where(name))
        return {
            "task": task,
            "labels": names,
            "y": sparse.csr_array(y) if task == "multilabel" else y,
        }
    if tags is not None:
        if config.task not in ("auto", "multilabel"):
            raise UsageError(f"{sheet.where(name)} holds lists of tags. Set data.task=multilabel.")
        tag_names, counts = labels.count_all(tags)
        warnings += lookalikes(sheet, name, tag_names)
        return {"task": "multilabel", "labels": tag_names, "y": counts.sign()}
    try:
        values = numbers_of(sheet, name, config.decimal)
    except UsageError as error:
        if config.task != "multiclass":
            advice = str(error).replace("name it in data.categorical", "set data.task=multiclass")
            raise UsageError(advice) from None
        values = None
    if values is None:
        values = np.array(text_of(sheet, name).to_pylist(), object)
    task, names, y = labels.encode(values, config.task, sheet.where(name))
    warnings += lookalikes(sheet, name, names or [])
    if task == "multiclass" and config.task == "auto" and values.dtype != object and y.max() > 20:
        warnings.append(
            f"{sheet.where(name)}: its whole numbers are taken as {y.max() + 1} classes. "
            "For a quantity set data.task=regression, else data.task=multiclass."
        )
    return {"task": task, "labels": names, "y": y}


Features = Callable[[Sheet, list[str], list[str]], dict[str, Any]]


def read_labelled(config: Data, features: Features) -> tuple[Source, dict[str, Any]]:
    """Parse the file, or take it from the cache.

    `features(sheet, the label and client columns, warnings)` gives "x" and whatever else its
    reader needs, which comes back beside the source.
    """
    path = files.given_path(config)
    files.refuse_above(path, MOST_BYTES, "Keep fewer rows or columns, or use data=arrays.")

    def parse() -> dict[str, Any]:
        sheet = read_sheet(path, config.label or "label")
        special = [sheet.find(config.label or "label", "data.label")]
        warnings: list[str] = []
        client = None
        if config.client is not None:
            special.append(sheet.find(config.client, "data.client"))
            owned, client = _clients(sheet, special[1], warnings)
            if not owned.all():
                warnings.append(f"{path}: dropped {(~owned).sum():,} rows with no client id.")
                sheet = sheet.filter(owned)
        found = _targets(sheet, special[0], config, warnings) | features(sheet, special, warnings)
        return {**found, "client": client, "warnings": warnings}

    shaping = ("label", "client", "text", "features", "categorical", "decimal", "task")
    key = [cache.content([path]) if path.is_file() else "", str(path)]
    found = cache.cached(config.name, key + [getattr(config, name) for name in shaping], parse)
    fits = [_top_tags(found["labels"], config.max_tags)] if found["task"] == "multilabel" else []
    examples = Examples(found["x"], found["y"], found["client"])
    return Source(
        found["task"], found["labels"], examples, fits=fits, warnings=found["warnings"]
    ), found


def _top_tags(names: list[str], limit: int) -> Fit:
    def fit(train: Examples) -> tuple[Encoder, dict[str, Any]]:
        kept = labels.most_frequent(train.y, limit)
        if not len(kept):
            raise UsageError("No training row has a tag. Check data.label.")
        return lambda rows: replace(rows, y=rows.y[:, kept]), {"labels": [names[i] for i in kept]}

    return fit
