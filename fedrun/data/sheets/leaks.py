"""Detects columns that leak the label, so that a model could score well without learning."""

import re

import numpy as np

from fedrun.data.sheets.columns import FEW_VALUES, Column

UNNAMED = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.\d+")
_INDEX_NAME = re.compile(r"(?i)index|idx|(.*[ _])?id|level_0|row([ _]?(no|number))?")
_MAYBE_INDEX_NAME = re.compile(r"(?i)n[or]\.?|#")  # "NO" may also mean the gas.
_ID_NAME = re.compile(r".*(ID|Id|[ _]id)|id")
_SAMPLE_ROWS = 5000


def is_row_index(column: Column) -> bool:
    if not _has_integers(column) or len(np.unique(column.values)) < len(column.values):
        return False
    if _MAYBE_INDEX_NAME.fullmatch(column.name):
        return _looks_like_id(column)
    return bool(_INDEX_NAME.fullmatch(column.name))


def _looks_like_id(column: Column) -> bool:
    """Check for nearly distinct integers that are sorted, close together, or named like an id."""
    if not _has_integers(column):
        return False
    values, steps = column.values, np.diff(column.values)
    is_ordered = max((steps > 0).mean(), (steps < 0).mean()) >= 0.98
    is_dense = len(values) >= FEW_VALUES and np.ptp(values) < 3 * len(values)
    is_distinct = len(np.unique(values)) >= 0.98 * len(values)
    return is_distinct and bool(is_ordered or is_dense or _ID_NAME.fullmatch(column.name))


def may_leak_as_id(column: Column) -> bool:
    """Return whether a column may be an id. Numbers with a unit, "%" or a currency are not."""
    if len(column.values) < 10 and not _ID_NAME.fullmatch(column.name):
        return False  # So few numbers are often in order by chance.
    return not column.form and not column.notation.get("sign") and _looks_like_id(column)


def leaks_label(column: Column, task: str, y: np.ndarray) -> bool:
    if task == "multilabel":
        return False
    rows = np.random.default_rng(0).permutation(len(y))[:_SAMPLE_ROWS]  # Shuffling breaks ties.
    distinct, ranks = np.unique(column.values[rows], return_inverse=True)
    if task in ("regression", "survival"):
        target_ranks = np.unique(y[rows, 0], return_inverse=True)[1]
        has_many_values = min(len(distinct), target_ranks.max()) > FEW_VALUES
        return has_many_values and abs(np.corrcoef(ranks, target_ranks)[0, 1]) > 0.999
    # With the rows sorted by a leaking column, the label changes far less often than by chance.
    shares = np.bincount(y[rows]) / len(rows)
    by_chance = len(rows) * (1 - (shares**2).sum())
    is_discrete = column.kind == "category" or len(distinct) <= FEW_VALUES
    unavoidable = len(distinct) if is_discrete else len(shares)
    changes = np.count_nonzero(np.diff(y[rows][np.argsort(ranks, kind="stable")]))
    return bool(by_chance > 4 * unavoidable + 10 and changes < unavoidable + by_chance / 20)


def _has_integers(column: Column) -> bool:
    return column.kind == "number" and len(column.values) > 2 and (column.values % 1 == 0).all()
