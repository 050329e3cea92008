"""Defines `Sheet`, a table as it was read from files, and helpers for the text in its cells."""

import json
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedrun.data.sheets.findings import Findings
from fedrun.errors import UsageError, did_you_mean

Text = Any  # an Arrow array of strings

_SPREADSHEET_ERRORS = ["#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"]
ALWAYS_MISSING = ["", "?", "nan", "null", "<na>", "\\n", *_SPREADSHEET_ERRORS]
MISSING = [*ALWAYS_MISSING, "na", "n/a"]  # "NA" can also be a real value, such as North America.
MISSING_NUMBER = [*MISSING, "none", "-", "--", ".", "inf", "-inf", "infinity", "-infinity"]


@dataclass(frozen=True)
class Origin:
    path: Path  # the file from which rows were read
    separator: str = ""  # "" unless the file is delimited text
    empty_rows: tuple[int, ...] = ()  # the numbers of the empty rows, which the sheet omits
    number_columns: frozenset[str] = frozenset()  # the columns of a JSON file that hold no string
    category_columns: frozenset[str] = frozenset()  # the columns that the file calls nominal


@dataclass(frozen=True, eq=False)
class Sheet:
    """A table of unparsed columns. It knows each row's file and line, for use in messages."""

    columns: dict[str, Any]  # Arrow arrays
    lines: np.ndarray  # each row's number in its file
    origins: list[Origin]
    origin_of_row: np.ndarray  # each row's index into `origins`
    findings: Findings = field(default_factory=Findings)

    @classmethod
    def from_columns(cls, origin: Origin, pairs: Iterable[tuple[str, Any]], lines: Any) -> "Sheet":
        columns: dict[str, Any] = {}
        for name, column in pairs:
            if name in columns:
                raise ValueError(f"several columns are called '{name}'. Rename them")
            columns[name] = column
        return cls(columns, np.array(lines), [origin], np.zeros(len(lines), int))

    def __len__(self) -> int:
        return len(self.lines)

    @cached_property
    def title(self) -> str:
        first, *others = (origin.path for origin in self.origins)
        return f"{first} and {len(others):,} more" if others else str(first)

    def where(self, column: str, row: int | None = None) -> str:
        if row is None:
            return f"{self.title}, column '{column}'"
        path = self.origins[self.origin_of_row[row]].path
        return f"{path}, row {self.lines[row]}, column '{column}'"

    def describe_cells(self, column: str, rows: np.ndarray) -> str:
        row, more = int(rows.argmax()), rows.sum() - 1
        value = as_text(self.columns[column].slice(row, 1))[0].as_py()
        content = f"holds '{value[:40]}'" if value else "is empty"
        return f"{self.where(column, row)} {content}" + (f" (and {more:,} more)" if more else "")

    def find(self, name: str, key: str) -> str:
        """Find the column that the setting `key` calls `name`, ignoring case and extra spaces."""
        if name in self.columns:
            return name
        similar = self._names_by_normal_form.get(normalise_name(name), [])
        if len(similar) != 1:
            names = list(self.columns)
            choices = ", ".join(names if len(names) <= 60 else [*names[:50], "…", *names[-5:]])
            raise UsageError(
                f"{self.title} has {'several columns like' if similar else 'no column'} '{name}'."
                f"{did_you_mean(name, names)} Set {key} to one of: {choices}."
            )
        return similar[0]

    def find_all(self, setting: str | list[str] | None, key: str) -> list[str]:
        """Find every column that a setting names. Record a problem for each unknown name."""
        names = []
        for name in setting_as_list(setting):
            with self.findings.collect_errors():
                names.append(self.find(name, key))
        return names

    def text(self, name: str) -> Text:
        return as_text(self.columns[name])

    def texts_without(self, name: str, missing_words: list[str]) -> np.ndarray:
        text = self.text(name)
        return np.where(is_one_of(text, missing_words), "", np.array(text.to_pylist(), object))

    def distinct_texts(self, name: str) -> list[str]:
        text = self.text(name)
        return sorted(set(text.filter(~is_one_of(text, MISSING)).to_pylist()))

    def without_codes(self, codes: str | list[str]) -> "Sheet":
        """Empty every cell that holds one of these codes for a missing value, such as -999."""
        words = [code.lower() + ending for code in setting_as_list(codes) for ending in ("", ".0")]
        columns = dict(self.columns)
        for name, column in columns.items():
            if (is_code := is_one_of(self.text(name), words)).any():
                columns[name] = pc.if_else(is_code, pa.scalar(None, column.type), column)
        return replace(self, columns=columns)

    def filter(self, keep: np.ndarray) -> "Sheet":
        mask = pa.array(keep)
        columns = {name: column.filter(mask) for name, column in self.columns.items()}
        origin_of_row = self.origin_of_row[keep]
        return replace(self, columns=columns, lines=self.lines[keep], origin_of_row=origin_of_row)

    def with_empty_rows(self) -> "Sheet":
        """Return the sheet with its file's empty rows put back. It must come from a single file."""
        [origin] = self.origins
        lines = np.concatenate([self.lines, np.array(origin.empty_rows, int)])
        order = np.argsort(lines, kind="stable")
        indices = pa.array(order, mask=order >= len(self))
        columns = {name: column.take(indices) for name, column in self.columns.items()}
        return Sheet(columns, lines[order], self.origins, np.zeros(len(lines), int), self.findings)

    def warn_of_lookalikes(self, name: str, values: Iterable[Any]) -> None:
        if pair := find_lookalikes(values):
            message = f"{self.where(name)}: '{pair[0]}' and '{pair[1]}' count as different values."
            self.findings.warn(message)

    @cached_property
    def _names_by_normal_form(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.columns:
            names.setdefault(normalise_name(name), []).append(name)
        return names


def holds_images(sheet: Sheet, name: str) -> bool:
    """Return whether a column holds images' files, as Hugging Face's `image.bytes` does."""
    column = sheet.columns[name]
    is_binary = pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)
    return is_binary and (name.endswith(".bytes") or name.lower() in ("image", "img"))


def find_lookalikes(values: Iterable[Any]) -> tuple[Any, Any] | None:
    """Return two distinct values that may be one value spelled in two ways, if there are any."""
    spellings: dict[str, Any] = {}
    for value in values:
        first = spellings.setdefault(normalise_spelling(value), value)
        if first != value:
            return first, value
    return None


def normalise_spelling(value: Any) -> str:
    """Return a value in lower case, without extra spaces, a final full stop or leading zeros."""
    plain = normalise_name(unicodedata.normalize("NFKC", str(value))).rstrip(".")
    return plain.lstrip("0") or plain[:1]


def as_text(column: Any) -> Text:
    """Convert an Arrow array to stripped strings. A null becomes "", and a list becomes JSON."""
    try:
        text = column.cast(pa.string())
    except pa.ArrowException:  # Arrow cannot cast lists, UUIDs or raw bytes.
        text = pa.array(map(value_to_text, column.to_pylist()), pa.string())
    text = pc.utf8_trim_whitespace(text).fill_null("")
    if pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        return text
    return pa.array([unicodedata.normalize("NFC", value) for value in text.to_pylist()])


def value_to_text(value: Any) -> str:
    if isinstance(value, list | dict | bool | float):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value).strip()


def number_texts(text: Text) -> tuple[np.ndarray, Text]:
    """Return each row's index among the different texts, and those texts."""
    distinct = pc.unique(text)
    return np.asarray(pc.index_in(text, distinct)), distinct


def is_one_of(text: Text, words: list[str]) -> np.ndarray:
    return np.asarray(pc.is_in(pc.utf8_lower(text), pa.array(words, pa.string())))


def matches(text: Text, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, pattern))


def normalise_name(name: str) -> str:
    return " ".join(name.casefold().split())


def setting_as_list(setting: str | list[str] | None) -> list[str]:
    return [setting] if isinstance(setting, str) else setting or []
