"""Numbers as people write them: with either decimal mark, grouped, signed or with a currency."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedrun.config.schema import Data
from fedrun.data.sheets.sheet import NO_NUMBER, Sheet, Text, among, matches
from fedrun.errors import UsageError

_SPACERS = " '’\u00a0\u202f"


def _pattern(mark: str, grouping: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{grouping}{_SPACERS}]\d{{3}})+)"
    return rf"^[-+]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


_PATTERNS = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}


@dataclass(frozen=True)
class Reading:
    values: np.ndarray  # NaN where there is no number; 45% is 45, and $3 is 3
    stray: np.ndarray  # the rows with text that does not stand for a missing value
    mark: str = ""  # the decimal mark, if any value depends on it

    @property
    def missing(self) -> np.ndarray:
        return np.isnan(self.values) & ~self.stray

    @property
    def is_numeric(self) -> bool:
        return bool(np.isfinite(self.values).sum() > self.stray.sum())


class Numbers:
    """Reads a sheet's columns. Files with the same separator share their decimal mark."""

    def __init__(self, sheet: Sheet, config: Data) -> None:
        self._sheet, self._verbatim = sheet, config.verbatim
        self._marks = [mark for mark in _PATTERNS if config.decimal in ("auto", mark)]
        separators = np.array([origin.separator for origin in sheet.origins], object)
        self._rows = {own: (separators == own)[sheet.origin_of_row] for own in set(separators)}

    def read(self, name: str, unit: str = "") -> Reading:
        """`unit` may follow each number."""
        column = self._sheet.columns[name]
        stray, marks = np.zeros(len(column), bool), set()
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            values = np.asarray(column.cast(pa.float64(), safe=False))
        else:
            text = self._sheet.text(name)
            blank, bare = among(text, NO_NUMBER), _bare(text, unit)
            values = np.full(len(text), np.nan)
            for separator, rows in self._rows.items():
                values[rows], mark = self._parsed(name, bare.filter(rows), separator)
                if matches(bare.filter(rows & ~blank), "[.,]").any():
                    marks.add(mark)
            stray = np.isnan(values) & ~blank
        mark = marks.pop() if len(marks) == 1 else ""
        return Reading(np.where(np.isfinite(values), values, np.nan), stray, mark)

    def _parsed(self, name: str, text: Text, separator: str) -> tuple[np.ndarray, str]:
        """The numbers, and the decimal mark that they were read with."""
        readings = {mark: _numbers(text, mark) for mark in self._marks}
        counts = {mark: (~np.isnan(own)).sum() for mark, own in readings.items()}
        best, *tied = (mark for mark in counts if counts[mark] == max(counts.values()))
        is_numeric = 2 * counts[best] > (~among(text, NO_NUMBER)).sum()
        if tied and is_numeric:
            differ = np.abs(readings["point"] - readings["comma"]) > 0
            if differ.any():
                row = np.flatnonzero(self._rows[separator])[differ.argmax()]
                doubtful = {mark: values[differ] for mark, values in readings.items()}
                best = self._settled(name, int(row), separator, doubtful)
        return readings[best], best

    def _settled(self, name: str, row: int, separator: str, readings: dict[str, np.ndarray]) -> str:
        """The mark of values like 1,234, by the file's other columns. `readings` are by mark."""
        marks = self._certain_marks[separator]
        if len(marks) == 1:
            return min(marks)
        # Commas between the values, JSON and workbooks all go with a decimal point.
        is_usual = separator in (",", "") or (self._verbatim and separator != ";")
        if marks or "." not in str(self._sheet.columns[name][row]) or not is_usual:
            raise self._doubt(name, row, "comma" if separator == ";" else "point")
        return "point"

    def _doubt(self, name: str, row: int, likely_mark: str) -> UsageError:
        return UsageError(
            f"{self._sheet.where(name, row)} holds '{self._sheet.columns[name][row]}', whose mark "
            "may be decimal or may group thousands. Set data.decimal=point or data.decimal=comma.",
            {"data.decimal": likely_mark},
        )

    @cached_property
    def _certain_marks(self) -> dict[str, set[str]]:
        """By separator, the marks of columns that can be read in one way only."""
        marks: dict[str, set[str]] = {separator: set() for separator in self._rows}
        for name, column in self._sheet.columns.items():
            if pa.types.is_string(column.type):
                text = self._sheet.text(name)
                bare, filled = _bare(text, ""), ~among(text, NO_NUMBER)
                for separator, rows in self._rows.items():
                    own = bare.filter(rows & filled)
                    fitting = {mark for mark in _PATTERNS if matches(own, _PATTERNS[mark]).all()}
                    marks[separator] |= fitting if len(fitting) == 1 else set()
        return marks


def unit_of(values: list[str]) -> str:
    """The word that follows a number in all the values, as in 54 kg; else nothing."""
    found = (re.fullmatch(r"[-+]?[\d.,]*\d ?((?:[^\W\d]|[°/ ])+)", value) for value in values)
    units = {own[1] if own else "" for own in found}
    return units.pop() if len(units) == 1 else ""


def _bare(text: Text, unit: str) -> Text:
    """Without a spreadsheet's currency and percent signs, and with a plain minus."""
    if unit:
        text = pc.replace_substring_regex(text, rf" ?\Q{unit}\E$", "")
    text = pc.replace_substring_regex(text, r"^'|[\s\x{a0}]*[\p{Sc}%][\s\x{a0}]*", "")
    return pc.replace_substring_regex(text, r"^\((.+)\)$|^[−–](.+)$|^(.*\d)-$", r"-\1\2\3")


def _numbers(text: Text, mark: str) -> np.ndarray:
    """NaN where the text is no number with this decimal mark."""
    text = pc.if_else(pc.match_substring_regex(text, _PATTERNS[mark]), text, "nan")
    plain = pc.replace_substring_regex(text, f"[{',' if mark == 'point' else '.'}{_SPACERS}]", "")
    return np.asarray(pc.replace_substring(plain, ",", ".").cast(pa.float64()))
