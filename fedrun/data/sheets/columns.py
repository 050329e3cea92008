"""A table's columns as numbers, dates or categories, and the features that they give."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from fedrun.config.schema import Data
from fedrun.data.sheets import dates, signs
from fedrun.data.sheets.numbers import Numbers, Reading, unit_of
from fedrun.data.sheets.sheet import MISSING, NEVER_A_VALUE, Sheet, among, matches, names_in

MOST_CATEGORIES = 200
FEW = 20  # So few different texts are categories, whatever they look like.
WAS_MISSING = ""  # the `value` of the feature that marks a column's missing cells

Feature = dict[str, Any]  # a `column`, and the `value` that it marks, or none for its number


@dataclass(frozen=True)
class Column:
    name: str
    kind: str  # "number", "date" or "category"
    values: np.ndarray  # floats with NaN, or texts with "", where a cell is missing
    form: str = ""  # a number's unit, or a date's format
    notation: dict[str, str] = field(default_factory=dict)  # a number's decimal `mark` and `sign`

    @property
    def missing(self) -> np.ndarray:
        return self.values == "" if self.kind == "category" else np.isnan(self.values)

    def filter(self, keep: np.ndarray) -> "Column":
        return replace(self, values=self.values[keep])

    def features(self) -> list[Feature]:
        marked = [None, *[WAS_MISSING] * bool(self.missing.any())]
        values = sorted(set(self.values)) if self.kind == "category" else marked
        return [{"column": self.name, "value": value} for value in values]

    def encoded(self, values: Sequence[str | None]) -> np.ndarray:
        """[rows, features], for the features with these values."""
        if self.kind == "category":
            places = {value: place for place, value in enumerate(values)}
            codes = np.array([places.get(value, -1) for value in self.values])
            return codes[:, None] == np.arange(len(values))
        return np.stack([self.values if own is None else self.missing for own in values], 1)


class ColumnReader:
    """What stands in the way of reading a column goes to the sheet's findings."""

    def __init__(self, sheet: Sheet, config: Data) -> None:
        self._sheet, self._config = sheet, config
        self._numbers = Numbers(sheet, config)
        self._categorical = set(sheet.find_all(config.categorical, "data.categorical"))

    def recognised(self, name: str) -> Column | None:
        if name in self._categorical:
            return self.category(name, "as written")
        reading = self._numbers.read(name)
        if reading.is_numeric:
            return self._numeric(name, reading)

        text = self._sheet.text(name)
        values = sorted(set(text.filter(~among(text, MISSING)).to_pylist()))
        is_many = len(values) > FEW
        if is_many and (unit := unit_of(values)):
            return self._numeric(name, self._numbers.read(name, unit), unit)
        forms = dates.formats_of(values, names_in(self._config.date_format)) if values else []
        if is_many and not forms:
            forms = dates.formats_of(values)
        if dates.are_ambiguous(values, forms):
            return self._unusable(
                name,
                f"{self._sheet.where(name)} holds dates such as '{values[-1]}', which may be "
                f"{forms[0]} or {forms[1]}. Say which with data.date_format, or leave it out.",
            )
        return date_column(self._sheet, name, forms[0]) if forms else self._categories(name, values)

    def category(self, name: str, form: str) -> Column:
        missing_words = NEVER_A_VALUE if self._config.missing == "refuse" else MISSING
        texts = texts_without(self._sheet, name, [""] if form == "as written" else missing_words)
        return Column(name, "category", texts, form)

    def _numeric(self, name: str, reading: Reading, unit: str = "") -> Column | None:
        if reading.stray.any():
            return self._unusable(
                name,
                f"{self._sheet.cite(name, reading.stray)} among numbers. Correct it, list it in "
                "data.missing_values, name the column in data.categorical, or leave it out.",
            )
        if self._config.verbatim:
            return Column(name, "number", reading.values, unit, {"mark": reading.mark})
        values, sign = signs.in_one_unit(self._sheet, name, reading.values)
        return Column(name, "number", values, unit, {"mark": reading.mark, "sign": sign})

    def _categories(self, name: str, values: list[str]) -> Column | None:
        sheet, where = self._sheet, self._sheet.where(name)
        if len(values) > min(MOST_CATEGORIES, max(FEW, len(sheet) // 2)):
            return self._unusable(
                name,
                f"{where} has {len(values):,} different texts in {len(sheet):,} rows, such as "
                f"'{values[0][:40]}', and each would become a feature. Leave out an id; name "
                "clients with data.client, and a date's form with data.date_format; to encode it "
                "anyway, name it in data.categorical.",
            )
        column = self.category(name, "")
        kept = sorted(set(column.values))
        sheet.warn_of_lookalikes(name, kept)
        if doubtful := [value for value in kept if re.fullmatch("(?i)n/?a", value)]:
            sheet.findings.warn(
                f"{where}: '{doubtful[0]}' is a category. With data.missing=drop or fill it "
                "counts as missing, unless the column is in data.categorical."
            )
        numeric = matches(pa.array(values, pa.string()), r"^[^\pL]*\d[^\pL]*( ?\pL+)?$")
        if numeric.sum() > max(FEW // 2, len(values) / 2):
            sheet.findings.warn(
                f"{where} is read as {len(values)} categories, such as '{values[0]}' and "
                f"'{values[-1]}'. If they are numbers or dates, write all in one way, or see "
                "data.missing_values and data.date_format."
            )
        return column

    def _unusable(self, name: str, why: str) -> Any:
        self._sheet.findings.problem(why, exclude=[*names_in(self._config.exclude), name])


def date_column(sheet: Sheet, name: str, form: str) -> Column:
    texts = texts_without(sheet, name, MISSING)
    days = {text: dates.days(text, form) for text in set(texts)}
    values = np.array([days[text] for text in texts], float)
    if (stray := np.isnan(values) & (texts != "")).any():
        sheet.findings.problem(f"{sheet.cite(name, stray)}, which is no date {form}")
    return Column(name, "date", values, form)


def texts_without(sheet: Sheet, name: str, missing_words: list[str]) -> np.ndarray:
    """A column's texts, with "" where a cell is missing."""
    text = sheet.text(name)
    return np.where(among(text, missing_words), "", np.array(text.to_pylist(), object))


def matrix(columns: Sequence[Column], features: Sequence[Feature]) -> np.ndarray:
    """[rows, features], with NaN for the numbers that are missing."""
    values: dict[str, list[str | None]] = {}
    for feature in features:
        values.setdefault(feature["column"], []).append(feature["value"])
    return np.hstack([own.encoded(values[own.name]) for own in columns], dtype=np.float64)
