"""Numbers as people write them: with either decimal mark, grouped, signed or with a currency."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedrun.data.sheets.sheet import NO_NUMBER, Sheet, Text, among, matches
from fedrun.errors import UsageError

_SPACERS = " '’\u00a0\u202f"


def _pattern(mark: str, grouping: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{grouping}{_SPACERS}]\d{{3}})+)"
    return rf"^[-+]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


_PATTERNS = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}


@dataclass(frozen=True)
class Reading:
    values: np.ndarray  # NaN where there is no number
    stray: np.ndarray  # the rows with text that does not stand for a missing value

    @property
    def missing(self) -> np.ndarray:
        return np.isnan(self.values) & ~self.stray

    @property
    def is_numeric(self) -> bool:
        return bool(np.isfinite(self.values).sum() > self.stray.sum())


class Numbers:
    """Reads a sheet's columns. Files with the same separator share their decimal mark."""

    def __init__(self, sheet: Sheet, decimal: str) -> None:
        self._sheet = sheet
        self._marks = [mark for mark in _PATTERNS if decimal in ("auto", mark)]
        separators = np.array([origin.separator for origin in sheet.origins], object)
        self._rows = {own: (separators == own)[sheet.origin_of_row] for own in set(separators)}

    def read(self, name: str, unit: str = "") -> Reading:
        """`unit` may follow each number."""
        column = self._sheet.columns[name]
        stray = np.zeros(len(column), bool)
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            values = np.asarray(column.cast(pa.float64(), safe=False))
        else:
            text = self._sheet.text(name)
            blank, bare = among(text, NO_NUMBER), _bare(text, unit)
            values = np.full(len(text), np.nan)
            for separator, rows in self._rows.items():
                values[rows] = self._parsed(name, bare.filter(rows), separator)
            stray = np.isnan(values) & ~blank
        return Reading(np.where(np.isfinite(values), values, np.nan), stray)

    def warn_of_mixed_signs(self, name: str, reading: Reading) -> None:
        """45% beside 0.45, or $3 beside €3: the signs are dropped, and nothing is converted."""
        text = self._sheet.text(name).filter(np.nan_to_num(reading.values) != 0)
        signs = pc.unique(pc.replace_substring_regex(text, r"[^%\p{Sc}]", "")).to_pylist()
        if len(signs) > 1:
            found = " and ".join(own or "no sign" for own in sorted(signs))
            self._sheet.findings.warn(
                f"{self._sheet.where(name)} mixes numbers with {found}. "
                "The signs are dropped and nothing is converted, so write all in one way."
            )

    def _parsed(self, name: str, text: Text, separator: str) -> np.ndarray:
        readings = {mark: _numbers(text, mark) for mark in self._marks}
        counts = {mark: (~np.isnan(own)).sum() for mark, own in readings.items()}
        best, *tied = (mark for mark in counts if counts[mark] == max(counts.values()))
        is_numeric = 2 * counts[best] > (~among(text, NO_NUMBER)).sum()
        if tied and is_numeric:
            differ = np.abs(readings["point"] - readings["comma"]) > 0
            if differ.any():
                row = np.flatnonzero(self._rows[separator])[differ.argmax()]
                best = self._settled(name, int(row), separator)
        return readings[best]

    def _settled(self, name: str, row: int, separator: str) -> str:
        """The mark of a value like 1,234, by the file's other columns."""
        sheet, marks = self._sheet, self._certain_marks[separator]
        if len(marks) == 1:
            return min(marks)
        value = str(sheet.columns[name][row])
        doubt = (
            f"{sheet.where(name, row)} holds '{value}', whose mark may be decimal or may group "
            "thousands. Set data.decimal=point or data.decimal=comma."
        )
        if marks or "." not in value or separator == ";":
            likely = "comma" if separator == ";" else "point"
            raise UsageError(doubt, {"data.decimal": likely})
        if separator not in (",", ""):
            sheet.findings.warn(f"{doubt} It is read as a decimal point.")
        return "point"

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
