"""Columns that would let a model score well without learning anything."""

import re

import numpy as np

from fedrun.data.sheets.columns import FEW, Column

UNNAMED = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.\d+")
_COUNTER = re.compile(r"(?i)index|idx|(.*[ _])?id|level_0|row([ _]?(no|number))?")
_MAYBE_COUNTER = re.compile(r"(?i)n[or]\.?|#")  # NO is a gas too.
_ID = re.compile(r".*(ID|Id|[ _]id)|id")
_SAMPLE = 5000


def numbers_the_rows(column: Column) -> bool:
    """Certain by its name and its values together."""
    name, values = column.name, column.values
    is_named = _COUNTER.fullmatch(name) or (_MAYBE_COUNTER.fullmatch(name) and is_like_id(column))
    return bool(is_named and _is_whole(column) and len(np.unique(values)) == len(values))


def is_like_id(column: Column) -> bool:
    """Whole numbers, nearly all different, that are in order, close together, or called an id."""
    if not _is_whole(column):
        return False
    values, steps = column.values, np.diff(column.values)
    is_ordered = max((steps > 0).mean(), (steps < 0).mean()) >= 0.98
    is_dense = len(values) >= FEW and np.ptp(values) < 3 * len(values)
    is_distinct = len(np.unique(values)) >= 0.98 * len(values)
    return is_distinct and bool(is_ordered or is_dense or _ID.fullmatch(column.name))


def may_leak_as_id(column: Column) -> bool:
    """An id has no unit, and the numbers of a few rows are often in order by chance."""
    is_telling = len(column.values) >= 10 or _ID.fullmatch(column.name)
    has_unit = column.form or column.notation.get("sign")
    return bool(is_telling and not has_unit and is_like_id(column))


def gives_away(column: Column, task: str, y: np.ndarray) -> bool:
    """Whether the label follows from this column alone."""
    if task == "multilabel":
        return False
    rows = np.random.default_rng(0).permutation(len(y))[:_SAMPLE]  # Shuffled, to break ties.
    distinct, ranks = np.unique(column.values[rows], return_inverse=True)
    if task == "regression":
        target = np.unique(y[rows, 0], return_inverse=True)[1]
        return (
            min(len(distinct), target.max()) > FEW and abs(np.corrcoef(ranks, target)[0, 1]) > 0.999
        )
    # In the column's order, the label changes about as often as by chance unless they are tied.
    shares = np.bincount(y[rows]) / len(rows)
    by_chance = len(rows) * (1 - (shares**2).sum())
    unavoidable = (
        len(distinct) if column.kind == "category" or len(distinct) <= FEW else len(shares)
    )
    changes = np.count_nonzero(np.diff(y[rows][np.argsort(ranks, kind="stable")]))
    return bool(by_chance > 4 * unavoidable + 10 and changes < unavoidable + by_chance / 20)


def _is_whole(column: Column) -> bool:
    return column.kind == "number" and len(column.values) > 2 and (column.values % 1 == 0).all()
