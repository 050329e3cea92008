"""Percent and currency signs, where a column's numbers do not all carry the same one."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedrun.data.sheets.sheet import Sheet

ENOUGH_ROWS = 10  # So many numbers do not all come out unusually small by chance.


def signs_of(sheet: Sheet, name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    """The rows of each sign, with "" for none. Zero is the same under any sign, and has none."""
    counts = np.nan_to_num(values) != 0
    if pa.types.is_floating(kind := sheet.columns[name].type) or pa.types.is_integer(kind):
        return {"": counts} if counts.any() else {}
    signs = pc.replace_substring_regex(sheet.text(name), r"[^%\p{Sc}]", "")
    found = sorted(pc.unique(signs.filter(counts)).to_pylist())
    return {sign: counts & np.asarray(pc.equal(signs, sign)) for sign in found}


def in_one_unit(sheet: Sheet, name: str, values: np.ndarray) -> tuple[np.ndarray, str]:
    """The values, and the sign that then holds for all. A doubt goes to the sheet's findings."""
    rows = signs_of(sheet, name, values)
    signs = sorted(rows.keys() - {""})
    if len(signs) > 1:
        sheet.findings.problem(
            f"{sheet.where(name)} mixes numbers with {' and '.join(signs)}. Convert them to one "
            "unit or, to drop the signs and convert nothing, set data.verbatim=true."
        )
    if signs != ["%"] or "" not in rows:
        return values, "".join(signs)
    are_fractions = is_hundredfold_likely(100 * values[rows[""]], size_of(values[rows["%"]]))
    if are_fractions is None:
        sheet.findings.problem(
            f"{sheet.cite(name, rows['%'])}, beside numbers without a sign that may be fractions "
            "or percentages. Write all in one way or, if they are percentages, set "
            "data.verbatim=true."
        )
    if not are_fractions:
        return values, "%"
    sheet.findings.warn(f"{sheet.cite(name, rows['%'])} among fractions, so 45% counts as 0.45.")
    return np.where(rows["%"], values / 100, values), ""


def is_hundredfold_likely(hundredfold: np.ndarray, usual_size: float) -> bool | None:
    """Whether these numbers, and not their hundredths, belong in a column. None if it is unclear.

    `usual_size` is the `size_of` that column's other numbers.
    """
    size = size_of(hundredfold)
    if size >= 10 * usual_size:
        return False
    # In a column of small numbers, such as fractions, a single 1% could be 1 as well as 0.01.
    is_telling = usual_size > 2 or len(hundredfold) >= ENOUGH_ROWS
    are_all_ones = (np.abs(hundredfold) == 100).all()  # which may be 1% or 100%
    return True if size <= 2 * usual_size and is_telling and not are_all_ones else None


def size_of(values: np.ndarray) -> float:
    """The root mean square."""
    return float(np.sqrt(np.mean(values**2)))
