"""Removes rows of totals at the end of a file, because they are not examples."""

import re
from contextlib import suppress

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.sheets.numbers import NumberReader
from fedrun.data.sheets.sheet import (
    MISSING,
    Sheet,
    holds_images,
    is_one_of,
    normalise_name,
    setting_as_list,
)
from fedrun.errors import UsageError

_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum|average|mean|gesamt|summe):?")


def drop_total_rows(sheet: Sheet, config: Data, required: list[str]) -> Sheet:
    """Drop each file's last rows of totals. `required` names the columns that no example lacks."""
    # Text columns are not searched, because a whole review may be the word "Average".
    text_columns = set(map(normalise_name, setting_as_list(config.text or "text")))
    candidates = dict.fromkeys([*list(sheet.columns)[:3], *required])
    names = [name for name in candidates if normalise_name(name) not in text_columns]
    names = [name for name in names if not holds_images(sheet, name)]
    keep = np.ones(len(sheet), bool)
    for origin in range(len(sheet.origins)):
        rows = np.flatnonzero(sheet.origin_of_row == origin)
        total_rows: dict[int, str] = {}
        while len(rows) > 1 and (name := _find_total_word(sheet, names, rows)):
            total_rows[int(rows[-1])] = name
            rows = rows[:-1]
        for row, name in total_rows.items():
            cell = f"{sheet.where(name, row)} holds '{sheet.columns[name][row]}'"
            is_incomplete = any(is_one_of(sheet.text(column), MISSING)[row] for column in required)
            if is_incomplete or _is_sum_or_mean(sheet, config, row, rows):
                sheet.findings.warn(f"{cell}, and is left out as a row of totals.")
            else:
                sheet.findings.problem(
                    f"{cell}, and may be a row of totals. Remove it or, if it is an example, set "
                    "data.verbatim=true."
                )
            keep[row] = False
    return sheet if keep.all() else sheet.filter(keep)


def _find_total_word(sheet: Sheet, names: list[str], rows: np.ndarray) -> str | None:
    """Return the column in which the last of `rows`, and no earlier one, has a word like Total."""
    for name in names:
        column = sheet.columns[name].slice(rows[0], len(rows))
        if _TOTAL.fullmatch(str(column[-1])) and column.index(column[-1]).as_py() == len(rows) - 1:
            return name
    return None


def _is_sum_or_mean(sheet: Sheet, config: Data, row: int, others: np.ndarray) -> bool:
    """Return whether most numbers in `row` are the rounded sum or mean of the rows `others`."""
    reader = NumberReader(sheet, config)
    agrees = []
    for name in sheet.columns:
        with suppress(UsageError):  # A column with an ambiguous decimal mark is skipped.
            values = reader.read(name).values
            if np.isfinite(values[row]) and np.isfinite(values[others]).any():
                summaries = [np.nansum(values[others]), np.nanmean(values[others])]
                decimals = len(np.format_float_positional(values[row]).partition(".")[2])
                rounding = 0.5 * 10.0**-decimals
                agrees.append(np.isclose(values[row], summaries, rtol=1e-3, atol=rounding).any())
    return bool(2 * sum(agrees) > len(agrees))
