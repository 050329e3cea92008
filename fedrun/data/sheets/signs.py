"""Handles columns that mix numbers such as 45%, $3 and 7. A "sign" is "%" or a currency symbol."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedrun.data.sheets.sheet import Sheet

ENOUGH_ROWS = 10  # This many numbers are unlikely to be all unusually small by chance.


def find_signs(sheet: Sheet, name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    """Return a mask of rows for each sign in a column, with "" for no sign. Zeros are ignored."""
    is_nonzero = np.nan_to_num(values) != 0
    dtype = sheet.columns[name].type
    if pa.types.is_floating(dtype) or pa.types.is_integer(dtype):
        return {"": is_nonzero} if is_nonzero.any() else {}
    signs = pc.replace_substring_regex(sheet.text(name), r"[^%\p{Sc}]", "")
    distinct = sorted(pc.unique(signs.filter(is_nonzero)).to_pylist())
    return {sign: is_nonzero & np.asarray(pc.equal(signs, sign)) for sign in distinct}


def convert_to_one_unit(sheet: Sheet, name: str, values: np.ndarray) -> tuple[np.ndarray, str]:
    """Return the values in one unit, and that unit's sign. Record a problem if it is unclear."""
    rows = find_signs(sheet, name, values)
    signs = sorted(rows.keys() - {""})
    if len(signs) > 1:
        sheet.findings.problem(
            f"{sheet.where(name)} mixes numbers with {' and '.join(signs)}. Convert them to one "
            "unit or, to drop the signs and convert nothing, set data.verbatim=true."
        )
    if signs != ["%"] or "" not in rows:
        return values, "".join(signs)
    usual_size = root_mean_square(values[rows["%"]])
    are_fractions = is_hundredfold_likely(100 * values[rows[""]], usual_size)
    percentages = sheet.describe_cells(name, rows["%"])
    if are_fractions is None:
        sheet.findings.problem(
            f"{percentages}, beside numbers without a sign that may be fractions or percentages. "
            "Write all in one way or, if they are percentages, set data.verbatim=true."
        )
    if not are_fractions:
        return values, "%"
    sheet.findings.warn(f"{percentages} among fractions, so 45% counts as 0.45.")
    return np.where(rows["%"], values / 100, values), ""


def is_hundredfold_likely(hundredfold: np.ndarray, usual_size: float) -> bool | None:
    """Return whether the values in `hundredfold` fit a column better as 45 than as 0.45.

    `usual_size` is the root mean square of the column's other numbers. Return None if unclear.
    """
    size = root_mean_square(hundredfold)
    if size >= 10 * usual_size:
        return False
    # In a column of small numbers, such as fractions, a single 1% could be 1 as well as 0.01.
    has_evidence = usual_size > 2 or len(hundredfold) >= ENOUGH_ROWS
    are_all_ones = (np.abs(hundredfold) == 100).all()  # A bare 1 may mean 1% or 100%.
    return True if size <= 2 * usual_size and has_evidence and not are_all_ones else None


def root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
