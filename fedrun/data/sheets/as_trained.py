"""Read a new file's columns so that they mean what they meant in training.

Another program may have saved the file, with other decimal marks, signs, dates and spellings.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.prepare import hashing
from fedrun.data.sheets import dates, signs
from fedrun.data.sheets.columns import Column, date_column
from fedrun.data.sheets.numbers import NumberReader
from fedrun.data.sheets.sheet import MISSING, Sheet, is_one_of, normalise_spelling, setting_as_list


@dataclass(frozen=True)
class TrainedNumbers:
    """How the training file wrote a column of numbers. Older runs did not store every field."""

    unit: str
    mark: str  # the decimal mark, or "" if no value depended on it
    sign: str | None  # "%", a currency, or "" for neither
    size: float | None  # the root mean square


class NumbersAsTrained(NumberReader):
    """Reads ambiguous numbers, such as 1,234, by comparing them with the training file's column.

    `run_decimal` is the run's data.decimal, and `config.decimal` is the one given for this file.
    """

    def __init__(
        self, sheet: Sheet, config: Data, trained: dict[str, TrainedNumbers], run_decimal: str
    ) -> None:
        super().__init__(sheet, config)
        self._trained, self._run_decimal = trained, run_decimal

    def column(self, name: str) -> Column:
        sheet, trained = self._sheet, self._trained[name]
        reading = self.read(name, trained.unit)
        if reading.is_invalid.any():
            what = f"which is no number {trained.unit}".strip()
            sheet.findings.problem(f"{sheet.describe_cells(name, reading.is_invalid)}, {what}")
        return Column(name, "number", self._to_trained_unit(name, reading.values))

    def _choose_decimal_mark(
        self, name: str, row: int, separator: str, readings: dict[str, np.ndarray]
    ) -> str:
        """Use this file's decimal mark if it is clear, else compare with the training numbers."""
        if name in self._sheet.origins[0].number_columns:
            return "point"
        marks = self._unambiguous_marks[separator]
        if len(marks) == 1 and self._run_decimal in ("auto", *marks):
            return min(marks)

        trained = self._trained[name]
        sizes = {mark: signs.root_mean_square(values) for mark, values in readings.items()}
        as_decimal, as_thousands = sorted(sizes, key=lambda mark: sizes[mark])
        ratio = sizes[as_thousands] / trained.size if trained.size else None
        mark = trained.mark if self._run_decimal == "auto" else self._run_decimal
        if not mark:
            if ratio is None:
                return super()._choose_decimal_mark(name, row, separator, readings)
            if ratio <= 10:
                raise self._ambiguous_mark_error(name, row, as_thousands)
            return as_decimal
        if mark == as_thousands:
            is_unusual = separator == ";" and as_decimal == "comma" and self._run_decimal == "auto"
            if is_unusual or (ratio is not None and ratio >= 100):
                raise self._ambiguous_mark_error(name, row, as_decimal)
        elif ratio is not None and ratio <= 2 and len(readings[mark]) >= signs.ENOUGH_ROWS:
            raise self._ambiguous_mark_error(name, row, as_thousands)
        return mark

    def _to_trained_unit(self, name: str, values: np.ndarray) -> np.ndarray:
        sheet, trained = self._sheet, self._trained[name]
        rows_by_sign = signs.find_signs(sheet, name, values)
        all_signs = sorted({*rows_by_sign, trained.sign or ""} - {""})
        if trained.sign is not None and len(all_signs) > 1:
            had = f"training's had {trained.sign}" if trained.sign else "they differ"
            sheet.findings.problem(
                f"{sheet.where(name)} has numbers with {' and '.join(filter(None, rows_by_sign))}, "
                f"and {had}. Convert them to the unit of the training file."
            )
        elif trained.sign == "%" and "" in rows_by_sign:
            return self._rescale_percentages(name, values, rows_by_sign[""], 100 * values)
        elif trained.sign != "%" and "%" in rows_by_sign:
            return self._rescale_percentages(name, values, rows_by_sign["%"], values / 100)
        return values

    def _rescale_percentages(
        self, name: str, values: np.ndarray, rows: np.ndarray, converted: np.ndarray
    ) -> np.ndarray:
        """Read 45% in these rows as 0.45 or as 45, whichever is nearer the training numbers."""
        sheet, trained = self._sheet, self._trained[name]
        small, large = sorted([values, converted], key=lambda x: signs.root_mean_square(x[rows]))
        is_large = signs.is_hundredfold_likely(large[rows], trained.size) if trained.size else None
        if is_large is None:
            if trained.sign is not None:
                sheet.findings.problem(
                    f"{sheet.describe_cells(name, rows)}, and training's numbers had "
                    f"{'a' if trained.sign else 'no'} percent sign, so it could be read in two "
                    "ways. Write the column as the training file did."
                )
            return values
        chosen = large if is_large else small
        if chosen is converted:
            example = f"training's {chosen[rows][0]:g}{trained.sign or ''}"
            sheet.findings.warn(f"{sheet.describe_cells(name, rows)}, which is read as {example}.")
        return np.where(rows, chosen, values)


def read_dates(sheet: Sheet, name: str, form: str, config: Data) -> Column:
    """Read dates in the format given for this file, else in training's, else in one that fits."""
    values = sheet.distinct_texts(name)
    forms = dates.matching_formats(values, [*setting_as_list(config.date_format), form])[:1]
    forms = forms or dates.matching_formats(values)
    if doubt := dates.describe_ambiguity(values, forms):
        sheet.findings.problem(f"{sheet.where(name)} {doubt}.")
    return date_column(sheet, name, forms[0] if forms else form)


def read_categories(sheet: Sheet, name: str, known: list[str]) -> Column:
    written = sheet.text(name)
    values = np.array(respell(written.to_pylist(), known), object)
    is_new = ~np.isin(values, known)
    values[is_new & is_one_of(written, MISSING)] = ""
    if (unseen := is_new & (values != "")).any():
        cells = sheet.describe_cells(name, unseen)
        sheet.findings.warn(f"{cells}, which training never saw. It counts as no category.")
    return Column(name, "category", values)


def hash_categories(column: Column) -> Column:
    """Replace each category by its hash bucket, which does not depend on the spelling."""
    buckets = {text: hashing.category(str(meaning(text))) for text in set(column.values) - {""}}
    values = np.array([buckets.get(text, "") for text in column.values], object)
    return replace(column, values=values)


def respell(texts: Sequence[str], known: Iterable[str]) -> list[str]:
    """Replace each text by the one known value with the same meaning, such as TRUE by True."""
    exact = set(known)
    by_meaning: dict[str | float, list[str]] = {}
    for value in exact:
        by_meaning.setdefault(meaning(value), []).append(value)
    spellings = {}
    for text in set(texts) - exact:
        if len(candidates := by_meaning.get(meaning(text), [])) == 1:
            spellings[text] = candidates[0]
    return [spellings.get(text, text) for text in texts]


def meaning(text: str) -> str | float:
    """Return a form of the text that stays equal when a spreadsheet or pandas saves it again."""
    if "-" in text and (day := dates.days(text, dates.ISO)) is not None:
        return day
    if number := re.fullmatch(r"(-?\d+)[.,](\d*?)0*", text):
        text = f"{number[1]}.{number[2]}"
    return normalise_spelling(text)
