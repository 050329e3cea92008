"""Rows at the end of a file that sum up the others, and are no examples."""

import re
from contextlib import suppress

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.sheets.numbers import Numbers
from fedrun.data.sheets.sheet import MISSING, Sheet, among, folded, names_in
from fedrun.errors import UsageError

_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum|average|mean|gesamt|summe):?")


def without_totals(sheet: Sheet, config: Data, required: list[str]) -> Sheet:
    """`required` are the columns that every example fills. A doubt goes to the sheet's findings."""
    texts = set(map(folded, names_in(config.text or "text")))  # A whole review may be "Average".
    first_columns = dict.fromkeys([*list(sheet.columns)[:3], *required])
    names = [name for name in first_columns if folded(name) not in texts]
    keep = np.ones(len(sheet), bool)
    for origin in range(len(sheet.origins)):
        rows = np.flatnonzero(sheet.origin_of_row == origin)
        titled: dict[int, str] = {}
        while len(rows) > 1 and (name := _title_column(sheet, names, rows)):
            titled[int(rows[-1])], rows = name, rows[:-1]
        for row, name in titled.items():
            found = f"{sheet.where(name, row)} holds '{sheet.columns[name][row]}'"
            is_incomplete = any(among(sheet.text(column), MISSING)[row] for column in required)
            if is_incomplete or _sums_up(sheet, config, row, rows):
                sheet.findings.warn(f"{found}, and is left out as a row of totals.")
            else:
                sheet.findings.problem(
                    f"{found}, and may be a row of totals. Remove it or, if it is an example, set "
                    "data.verbatim=true."
                )
            keep[row] = False
    return sheet if keep.all() else sheet.filter(keep)


def _title_column(sheet: Sheet, names: list[str], rows: np.ndarray) -> str | None:
    """The column in which the last of a file's rows has a word like Total, and no other has."""
    for name in names:
        column = sheet.columns[name].slice(rows[0], len(rows))
        if _TOTAL.fullmatch(str(column[-1])) and column.index(column[-1]).as_py() == len(rows) - 1:
            return name
    return None


def _sums_up(sheet: Sheet, config: Data, row: int, others: np.ndarray) -> bool:
    """Whether most of the row's numbers are the sum or the mean of their column, once rounded."""
    numbers, agreeing = Numbers(sheet, config), []
    for name in sheet.columns:
        with suppress(UsageError):  # A column that is unclear says nothing.
            values = numbers.read(name).values
            if np.isfinite(values[row]) and np.isfinite(values[others]).any():
                summaries = [np.nansum(values[others]), np.nanmean(values[others])]
                decimals = len(np.format_float_positional(values[row]).partition(".")[2])
                rounding = 0.5 * 10.0**-decimals
                agreeing.append(np.isclose(values[row], summaries, 1e-3, rounding).any())
    return bool(2 * sum(agreeing) > len(agreeing))
