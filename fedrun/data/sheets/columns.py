"""Reads a table's columns as numbers, dates or categories, and encodes them as features."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from fedrun.config.schema import Data
from fedrun.data.sheets import dates, signs
from fedrun.data.sheets.numbers import NumberReader, ParsedNumbers, common_unit
from fedrun.data.sheets.sheet import ALWAYS_MISSING, MISSING, Sheet, matches, setting_as_list
from fedrun.errors import UsageError

MAX_CATEGORIES = 200
FEW_VALUES = 20  # Up to this many different texts are categories, even if they look like dates.
WAS_MISSING = ""  # the "value" of the feature that marks a column's missing cells

Feature = dict[str, Any]  # a "column", and the "value" of a one-hot feature (None for a number)


@dataclass(frozen=True)
class Column:
    name: str
    kind: str  # "number", "date" or "category"
    values: np.ndarray  # floats or texts; a missing cell is NaN or ""
    form: str = ""  # a number's unit, a date's format, or "as written" for data.categorical
    notation: dict[str, str] = field(default_factory=dict)  # a number's decimal "mark" and "sign"

    @property
    def missing(self) -> np.ndarray:
        return self.values == "" if self.kind == "category" else np.isnan(self.values)

    def features(self) -> list[Feature]:
        if self.kind == "category":
            values = sorted(set(self.values))
        else:
            values = [None, WAS_MISSING] if self.missing.any() else [None]
        return [{"column": self.name, "value": value} for value in values]

    def encode(self, values: Sequence[str | None]) -> np.ndarray:
        """Return one feature per item of `values`: a category, `WAS_MISSING`, or None (number)."""
        if self.kind == "category":
            return self._codes(values)[:, None] == np.arange(len(values))
        return np.stack([self.values if value is None else self.missing for value in values], 1)

    def encode_sparse(self, values: Sequence[str | None]) -> Any:
        if self.kind != "category":
            return sparse.csr_array(self.encode(values), dtype=np.float64)
        codes = self._codes(values)
        rows = np.flatnonzero(codes >= 0).astype(np.int32)
        ones = np.ones(len(rows)), (rows, codes[rows].astype(np.int32))
        return sparse.csr_array(ones, shape=(len(codes), len(values)))

    def _codes(self, values: Sequence[str | None]) -> np.ndarray:
        indices = {value: index for index, value in enumerate(values)}
        return np.array([indices.get(value, -1) for value in self.values])


class ColumnReader:
    """Decides whether each column of a sheet holds numbers, dates or categories, and parses it."""

    def __init__(self, sheet: Sheet, config: Data) -> None:
        self._sheet, self._config = sheet, config
        self._numbers = NumberReader(sheet, config)
        self._categorical = set(sheet.find_all(config.categorical, "data.categorical"))

    def read_column(self, name: str) -> Column:
        """Parse a column as the kind that fits its values. Raise `UsageError` if no kind fits."""
        if name in self._categorical:
            return category_column(self._sheet, name, "as written", self._config)
        if name in self._sheet.origins[0].category_columns:
            return category_column(self._sheet, name, "", self._config)
        parsed = self._numbers.read(name)
        if parsed.is_numeric:
            return self._number_column(name, parsed)

        values = self._sheet.distinct_texts(name)
        has_many_values = len(values) > FEW_VALUES
        if has_many_values and (unit := common_unit(values)):
            return self._number_column(name, self._numbers.read(name, unit), unit)
        user_formats = setting_as_list(self._config.date_format)
        formats = dates.matching_formats(values, user_formats) if values else []
        if has_many_values and not formats:
            formats = dates.matching_formats(values)
        if not formats:
            return self._checked_category(name, values)
        if doubt := dates.describe_ambiguity(values, formats):
            raise self._column_error(name, f"{self._sheet.where(name)} {doubt}, or leave it out.")
        return date_column(self._sheet, name, formats[0])

    def _number_column(self, name: str, parsed: ParsedNumbers, unit: str = "") -> Column:
        if parsed.is_invalid.any():
            raise self._column_error(
                name,
                f"{self._sheet.describe_cells(name, parsed.is_invalid)} among numbers. Correct it, "
                "list it in data.missing_values, name the column in data.categorical, or leave it "
                "out.",
            )
        if self._config.verbatim:
            return Column(name, "number", parsed.values, unit, {"mark": parsed.mark})
        values, sign = signs.convert_to_one_unit(self._sheet, name, parsed.values)
        return Column(name, "number", values, unit, {"mark": parsed.mark, "sign": sign})

    def _checked_category(self, name: str, values: list[str]) -> Column:
        sheet, where = self._sheet, self._sheet.where(name)
        if len(values) > min(MAX_CATEGORIES, max(FEW_VALUES, len(sheet) // 2)):
            raise self._column_error(
                name,
                f"{where} has {len(values):,} different texts in {len(sheet):,} rows, such as "
                f"'{values[0][:40]}', and each would become a feature. Leave out an id; name "
                "clients with data.client, and a date's form with data.date_format; to encode it "
                "anyway, name it in data.categorical.",
            )
        column = category_column(sheet, name, "", self._config)
        categories = sorted(set(column.values))
        sheet.warn_of_lookalikes(name, categories)
        if maybe_missing := [value for value in categories if re.fullmatch("(?i)n/?a", value)]:
            sheet.findings.warn(
                f"{where}: '{maybe_missing[0]}' is a category. With data.missing=drop or fill it "
                "counts as missing, unless the column is in data.categorical."
            )
        looks_numeric = matches(pa.array(values, pa.string()), r"^[^\pL]*\d[^\pL]*( ?\pL+)?$")
        if looks_numeric.sum() > max(FEW_VALUES // 2, len(values) / 2):
            sheet.findings.warn(
                f"{where} is read as {len(values)} categories, such as '{values[0]}' and "
                f"'{values[-1]}'. If they are numbers or dates, write all in one way, or see "
                "data.missing_values and data.date_format."
            )
        return column

    def _column_error(self, name: str, message: str) -> UsageError:
        return UsageError(message, {"data.exclude": [*setting_as_list(self._config.exclude), name]})


def category_column(sheet: Sheet, name: str, form: str, config: Data) -> Column:
    missing_words = ALWAYS_MISSING if config.missing == "refuse" else MISSING
    texts = sheet.texts_without(name, [""] if form == "as written" else missing_words)
    return Column(name, "category", texts, form)


def date_column(sheet: Sheet, name: str, form: str) -> Column:
    texts = sheet.texts_without(name, MISSING)
    days = {text: dates.days(text, form) for text in set(texts)}
    values = np.array([days[text] for text in texts], float)
    is_invalid = np.isnan(values) & (texts != "")
    if is_invalid.any():
        sheet.findings.problem(f"{sheet.describe_cells(name, is_invalid)}, which is no date {form}")
    return Column(name, "date", values, form)


def matrix(columns: Sequence[Column], features: Sequence[Feature], is_sparse: bool) -> Any:
    """Encode the columns as one [rows, features] array, in which a missing number is NaN."""
    values: dict[str, list[str | None]] = {}
    for feature in features:
        values.setdefault(feature["column"], []).append(feature["value"])
    if is_sparse:
        blocks = [column.encode_sparse(values[column.name]) for column in columns]
        return sparse.hstack(blocks, format="csr")
    return np.hstack([column.encode(values[column.name]) for column in columns], dtype=np.float64)
