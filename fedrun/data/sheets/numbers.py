"""Parses numbers as people write them, such as 1,234.5 or 1.234,5 or 45% or $3 or 54 kg."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedrun.config.schema import Data
from fedrun.data.sheets.sheet import MISSING_NUMBER, Sheet, Text, is_one_of, matches
from fedrun.errors import UsageError

_SPACERS = " '’\u00a0\u202f"  # These characters can group thousands with either decimal mark.


def _number_pattern(mark: str, grouping: str) -> str:
    integer = rf"(\d+|[1-9]\d{{0,2}}([{grouping}{_SPACERS}]\d{{3}})+)"
    return rf"^[-+]?({integer}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


_PATTERNS = {"point": _number_pattern(".", ","), "comma": _number_pattern(",", ".")}


@dataclass(frozen=True)
class ParsedNumbers:
    values: np.ndarray  # NaN where there is no number; 45% is 45, and $3 is 3
    is_invalid: np.ndarray  # a mask of the rows whose text is neither a number nor a missing value
    mark: str = ""  # the decimal mark, "point" or "comma", if any value depends on it

    @property
    def is_numeric(self) -> bool:
        return bool(np.isfinite(self.values).sum() > self.is_invalid.sum())


class NumberReader:
    """Parses a sheet's columns as numbers. Files with the same separator share a decimal mark."""

    def __init__(self, sheet: Sheet, config: Data) -> None:
        self._sheet, self._verbatim = sheet, config.verbatim
        self._allowed_marks = [mark for mark in _PATTERNS if config.decimal in ("auto", mark)]
        separators = np.array([origin.separator for origin in sheet.origins], object)
        origins = sheet.origin_of_row
        self._rows_by_separator = {char: (separators == char)[origins] for char in set(separators)}

    def read(self, name: str, unit: str = "") -> ParsedNumbers:
        column = self._sheet.columns[name]
        is_invalid = np.zeros(len(column), bool)
        marks = set()
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            values = np.asarray(column.cast(pa.float64(), safe=False))
        else:
            text = self._sheet.text(name)
            is_missing, bare = is_one_of(text, MISSING_NUMBER), _strip_symbols(text, unit)
            values = np.full(len(text), np.nan)
            for separator, rows in self._rows_by_separator.items():
                values[rows], mark = self._parse(name, bare.filter(rows), separator)
                if matches(bare.filter(rows & ~is_missing), "[.,]").any():
                    marks.add(mark)
            is_invalid = np.isnan(values) & ~is_missing
        mark = marks.pop() if len(marks) == 1 else ""
        return ParsedNumbers(np.where(np.isfinite(values), values, np.nan), is_invalid, mark)

    def _parse(self, name: str, text: Text, separator: str) -> tuple[np.ndarray, str]:
        """Parse with the decimal mark that fits the most cells; return the numbers and the mark."""
        by_mark = {mark: _parse_with_mark(text, mark) for mark in self._allowed_marks}
        counts = {mark: (~np.isnan(values)).sum() for mark, values in by_mark.items()}
        best, *tied = (mark for mark in counts if counts[mark] == max(counts.values()))
        is_numeric = 2 * counts[best] > (~is_one_of(text, MISSING_NUMBER)).sum()
        if tied and is_numeric:
            differs = np.abs(by_mark["point"] - by_mark["comma"]) > 0
            if differs.any():
                row = np.flatnonzero(self._rows_by_separator[separator])[differs.argmax()]
                ambiguous = {mark: values[differs] for mark, values in by_mark.items()}
                best = self._choose_decimal_mark(name, int(row), separator, ambiguous)
        return by_mark[best], best

    def _choose_decimal_mark(
        self, name: str, row: int, separator: str, readings: dict[str, np.ndarray]
    ) -> str:
        """Choose the decimal mark of ambiguous values like 1,234 from the file's other columns.

        `row` is the first ambiguous row. `readings` maps each mark to the numbers that it gives.
        """
        marks = self._unambiguous_marks[separator]
        if len(marks) == 1:
            return min(marks)
        # Comma-separated files, JSON and workbooks normally have a decimal point.
        expects_point = separator in (",", "") or (self._verbatim and separator != ";")
        if not marks and expects_point and "." in str(self._sheet.columns[name][row]):
            return "point"
        raise self._ambiguous_mark_error(name, row, "comma" if separator == ";" else "point")

    def _ambiguous_mark_error(self, name: str, row: int, likely_mark: str) -> UsageError:
        return UsageError(
            f"{self._sheet.where(name, row)} holds '{self._sheet.columns[name][row]}', whose mark "
            "may be decimal or may group thousands. Set data.decimal=point or data.decimal=comma.",
            {"data.decimal": likely_mark},
        )

    @cached_property
    def _unambiguous_marks(self) -> dict[str, set[str]]:
        """Return, for each separator, the decimal marks of the columns that only one mark fits."""
        marks: dict[str, set[str]] = {separator: set() for separator in self._rows_by_separator}
        for name, column in self._sheet.columns.items():
            if pa.types.is_string(column.type):
                text = self._sheet.text(name)
                bare, has_value = _strip_symbols(text, ""), ~is_one_of(text, MISSING_NUMBER)
                for separator, rows in self._rows_by_separator.items():
                    cells = bare.filter(rows & has_value)
                    fitting = {mark for mark in _PATTERNS if matches(cells, _PATTERNS[mark]).all()}
                    if len(fitting) == 1:
                        marks[separator] |= fitting
        return marks


def common_unit(values: list[str]) -> str:
    """Return the unit that follows the number in every value, as in "54 kg", or else ""."""
    results = (re.fullmatch(r"[-+]?[\d.,]*\d ?((?:[^\W\d]|[°/ ])+)", value) for value in values)
    units = {match[1] if match else "" for match in results}
    return units.pop() if len(units) == 1 else ""


def _strip_symbols(text: Text, unit: str) -> Text:
    """Remove the unit, currency and percent signs, and rewrite (3), −3 and 3- as -3."""
    if unit:
        text = pc.replace_substring_regex(text, rf" ?\Q{unit}\E$", "")
    text = pc.replace_substring_regex(text, r"^'|[\s\x{a0}]*[\p{Sc}%][\s\x{a0}]*", "")
    return pc.replace_substring_regex(text, r"^\((.+)\)$|^[−–](.+)$|^(.*\d)-$", r"-\1\2\3")


def _parse_with_mark(text: Text, mark: str) -> np.ndarray:
    """Parse the cells with this decimal mark. A cell that is not such a number becomes NaN."""
    text = pc.if_else(pc.match_substring_regex(text, _PATTERNS[mark]), text, "nan")
    plain = pc.replace_substring_regex(text, f"[{',' if mark == 'point' else '.'}{_SPACERS}]", "")
    return np.asarray(pc.replace_substring(plain, ",", ".").cast(pa.float64()))
