"""Read the columns of data.time, which need only to put the rows in order."""

from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from fedrun.config.schema import Data
from fedrun.data.sheets import dates
from fedrun.data.sheets.columns import date_column
from fedrun.data.sheets.numbers import NumberReader
from fedrun.data.sheets.sheet import Sheet, matches, setting_as_list
from fedrun.errors import UsageError

_SHORT_DAYS = ["%m/%d/%y", "%d/%m/%y", "%y/%m/%d", "%d.%m.%y", "%d-%m-%y", "%y-%m-%d", "%d-%b-%y"]
_CLOCKS = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p", "%H.%M.%S"]
_DAYS = [*dates.DAYS, *_SHORT_DAYS, "%Y-%m-%d"]
_FORMATS = [dates.ISO, *_DAYS, *(f"{day} {clock}" for day in _DAYS for clock in _CLOCKS), *_CLOCKS]
_FORMATS += ["%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%Y", "%b-%y", "%b", "%B"]
# Dates in these formats look like numbers, but the numbers are in another order.
_FORMATS_LIKE_NUMBERS = [
    day + clock for day in ("%d%m%Y", "%m%d%Y") for clock in ("", "%H%M", "%H%M%S")
]
_FORMATS_LIKE_NUMBERS += ["%d%m%y", "%m%d%y", "%m%Y", "%m.%Y", "%Y.%m", "%d.%m"]
_MAX_DAYS_IN_ONE_CENTURY = (
    80 * 365
)  # Two-digit years that span more have been put in two centuries.
_LIKELY_DAYS = dates.days("1900-01-01", dates.ISO), dates.days("2100-01-01", dates.ISO)


def read_times(
    sheet: Sheet, name: str, config: Data, trained: Sequence[str] = ()
) -> tuple[np.ndarray, str]:
    """Return a number for each row, or NaN if it is empty, and the dates' format if there is one.

    `trained` holds the format in which a run read this column, which is tried before others.
    """
    values = sheet.distinct_texts(name)
    formats = dates.matching_formats(values, [*setting_as_list(config.date_format), *trained])[:1]
    if not formats:
        parsed = NumberReader(sheet, config).read(name)
        if not parsed.is_invalid.any():
            _refuse_dates_like_numbers(sheet, name, values)
            _refuse_unclear_marks(sheet, name, config, parsed.values)
            return parsed.values, ""
        formats = dates.matching_formats(values, _FORMATS)
    if not formats:
        raise UsageError(_describe_misfit(sheet, name, values))
    if len(formats) > 1 and len({_ranks(values, form).tobytes() for form in formats}) > 1:
        raise UsageError(
            f"{sheet.where(name)} holds dates such as '{values[-1]}', which may be {formats[0]} or "
            f"{formats[1]}, and their order depends on it. Say which with data.date_format."
        )
    days = date_column(sheet, name, formats[0]).values
    if "%y" in formats[0] and np.nanmax(days) - np.nanmin(days) > _MAX_DAYS_IN_ONE_CENTURY:
        raise UsageError(
            f"{sheet.where(name)} has years of two digits, of which 68 would be read as 2068 and "
            "69 as 1969. Write them with four."
        )
    return days, formats[0]


def combine(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Rank the rows by the first column, then by the second, and so on. NaN stays NaN."""
    ranks = np.zeros(len(columns[0]), np.int64)
    for values in columns:
        distinct, inner = np.unique(values, return_inverse=True)
        ranks = np.unique(ranks * len(distinct) + inner, return_inverse=True)[1]
    return np.where(np.isnan(columns).any(0), np.nan, ranks)


def _ranks(values: list[str], form: str) -> np.ndarray:
    days = np.array([dates.days(value, form) for value in values], float)
    return np.unique(days, return_inverse=True)[1]


def _refuse_dates_like_numbers(sheet: Sheet, name: str, values: list[str]) -> None:
    if dates.matching_formats(values, [dates.ISO]):  # 20240131 is in order as a number too.
        return
    for form in dates.matching_formats(values, _FORMATS_LIKE_NUMBERS):
        days = np.array([dates.days(value, form) for value in values], float)
        as_numbers = np.unique(np.array(values, float), return_inverse=True)[1]
        are_likely = ((days >= _LIKELY_DAYS[0]) & (days < _LIKELY_DAYS[1])).all()
        if are_likely and (as_numbers != _ranks(values, form)).any():
            raise UsageError(
                f"{sheet.where(name)} holds values such as '{values[-1]}', which look like dates "
                f"in the format {form}. As numbers they would be in another order. Give their "
                "format as data.date_format."
            )


def _refuse_unclear_marks(sheet: Sheet, name: str, config: Data, numbers: np.ndarray) -> None:
    text = sheet.text(name)
    has_mark = matches(text, r"^\d+[.,]\d+$")
    if not has_mark.any():
        return
    has_two_parts = matches(text, r"^\d{4}[.,][1-9]\d?$")  # such as a year and its week
    if len(pc.unique(text.filter(has_two_parts))) > len(np.unique(numbers[has_two_parts])):
        raise UsageError(
            f"{sheet.where(name)} holds values such as 2023.1 and 2023.10, which are equal as "
            "numbers. Save their parts in two columns, and list both in data.time."
        )
    if config.decimal == "auto":
        readers = (NumberReader(sheet, config.with_options(decimal=x)) for x in ("point", "comma"))
        point, comma = (reader.read(name) for reader in readers)
        fit_both = not (point.is_invalid | comma.is_invalid).any()
        orders = combine([point.values]), combine([comma.values])
        if fit_both and not np.array_equal(*orders, equal_nan=True):
            raise UsageError(
                f"{sheet.describe_cells(name, has_mark)}, whose mark may be decimal or may group "
                "thousands. The order depends on it, so set data.decimal=point or comma."
            )


def _describe_misfit(sheet: Sheet, name: str, values: list[str]) -> str:
    """Name a value that the format of the first row does not fit."""
    cells = [cell for cell in sheet.text(name).slice(0, 1000).to_pylist() if cell] or values
    formats = dates.matching_formats(cells[:1], _FORMATS)
    is_number = cells[0].replace(".", "").lstrip("-").isdecimal()
    if is_number:
        odd = next(value for value in [*values, ""] if not value.replace(".", "").isdecimal())
    else:
        misfits = (value for value in values if not dates.matching_formats([value], formats))
        odd = next(misfits, values[-1]) if formats else cells[0]
    found = f"'{odd[:40]}'" if odd == cells[0] else f"both '{cells[0][:40]}' and '{odd[:40]}'"
    return (
        f"{sheet.where(name)} holds {found}. data.time needs numbers, or dates that are all "
        "written in one way. Give an unusual format as data.date_format."
    )
