"""Rows and named columns, each row knowing where it stood in its file."""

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
from fedrun.errors import UsageError, nearest

Text = Any  # an Arrow array of strings

_SPREADSHEET_ERRORS = ["#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"]
NEVER_A_VALUE = ["", "?", "nan", "null", "<na>", "\\n", *_SPREADSHEET_ERRORS]
MISSING = [*NEVER_A_VALUE, "na", "n/a"]  # Among names, NA may be a region.
NO_NUMBER = [*MISSING, "none", "-", "--", ".", "inf", "-inf", "infinity", "-infinity"]


@dataclass(frozen=True)
class Origin:
    path: Path
    separator: str = ""  # of a delimited file
    empty_rows: tuple[int, ...] = ()  # their numbers in the file; they are not in the sheet
    number_columns: frozenset[str] = frozenset()  # those that JSON stores as numbers throughout


@dataclass(frozen=True, eq=False)
class Sheet:
    columns: dict[str, Any]  # Arrow arrays
    lines: np.ndarray  # each row's number in its file
    origins: list[Origin]
    origin_of_row: np.ndarray
    findings: Findings = field(default_factory=Findings)

    @classmethod
    def of_file(cls, origin: Origin, columns: Iterable[tuple[str, Any]], lines: Any) -> "Sheet":
        named: dict[str, Any] = {}
        for name, column in columns:
            if name in named:
                raise ValueError(f"several columns are called '{name}'. Rename them")
            named[name] = column
        return cls(named, np.array(lines), [origin], np.zeros(len(lines), int))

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

    def cite(self, column: str, rows: np.ndarray) -> str:
        """What the first of the masked cells holds, and how many more there are."""
        row, more = int(rows.argmax()), rows.sum() - 1
        value = as_text(self.columns[column].slice(row, 1))[0].as_py()
        what = f"holds '{value[:40]}'" if value else "is empty"
        return f"{self.where(column, row)} {what}" + (f" (and {more:,} more)" if more else "")

    def find(self, name: str, key: str) -> str:
        """The column of that name, whatever its letter case and stray spaces."""
        matches = [name] if name in self.columns else self._by_folded.get(folded(name), [])
        if len(matches) != 1:
            names = list(self.columns)
            listed = ", ".join(names if len(names) <= 60 else [*names[:50], "…", *names[-5:]])
            raise UsageError(
                f"{self.title} has {'several columns like' if matches else 'no column'} '{name}'."
                f"{nearest(name, names)} Set {key} to one of: {listed}."
            )
        return matches[0]

    def find_all(self, setting: str | list[str] | None, key: str) -> list[str]:
        found = []
        for name in names_in(setting):
            with self.findings.gathering():
                found.append(self.find(name, key))
        return found

    def text(self, name: str) -> Text:
        return as_text(self.columns[name])

    def filter(self, keep: np.ndarray) -> "Sheet":
        mask = pa.array(keep)
        columns = {name: column.filter(mask) for name, column in self.columns.items()}
        return replace(
            self, columns=columns, lines=self.lines[keep], origin_of_row=self.origin_of_row[keep]
        )

    def with_empty_rows(self) -> "Sheet":
        """The sheet of one file, with its rows that hold no value back in their places."""
        [origin] = self.origins
        lines = np.concatenate([self.lines, np.array(origin.empty_rows, int)])
        order = np.argsort(lines, kind="stable")
        places = pa.array(order, mask=order >= len(self))
        columns = {name: column.take(places) for name, column in self.columns.items()}
        return replace(
            self, columns=columns, lines=lines[order], origin_of_row=np.zeros(len(lines), int)
        )

    def warn_of_lookalikes(self, name: str, values: Iterable[Any]) -> None:
        if pair := lookalikes(values):
            self.findings.warn(
                f"{self.where(name)}: '{pair[0]}' and '{pair[1]}' count as different values."
            )

    @cached_property
    def _by_folded(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.columns:
            names.setdefault(folded(name), []).append(name)
        return names


def lookalikes(values: Iterable[Any]) -> tuple[Any, Any] | None:
    """Two distinct values that may be one value spelled two ways."""
    spellings: dict[str, Any] = {}
    for value in values:
        if (other := spellings.setdefault(plain_spelling(value), value)) != value:
            return other, value
    return None


def plain_spelling(value: Any) -> str:
    """Without what typing or another program changes: case, spaces, a full stop, zeros in front."""
    plain = folded(unicodedata.normalize("NFKC", str(value))).rstrip(".")
    return plain.lstrip("0") or plain[:1]


def as_text(column: Any) -> Text:
    """Stripped, and empty where there is no value. Lists become JSON."""
    try:
        text = column.cast(pa.string())
    except pa.ArrowException:  # lists, UUIDs and bytes have no cast
        text = pa.array(map(spelled, column.to_pylist()), pa.string())
    text = pc.utf8_trim_whitespace(text).fill_null("")
    if pc.all(pc.string_is_ascii(text)).as_py() is not False:
        return text
    return pa.array([unicodedata.normalize("NFC", value) for value in text.to_pylist()])


def spelled(value: Any) -> str:
    if isinstance(value, list | dict | bool | float):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value).strip()


def among(text: Text, words: list[str]) -> np.ndarray:
    return np.asarray(pc.is_in(pc.utf8_lower(text), pa.array(words, pa.string())))


def matches(text: Text, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, pattern))


def folded(name: str) -> str:
    return " ".join(name.casefold().split())


def names_in(setting: str | list[str] | None) -> list[str]:
    return [setting] if isinstance(setting, str) else setting or []
