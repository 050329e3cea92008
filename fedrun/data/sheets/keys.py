"""Read the columns that say how to split the rows: ids of clients and groups, and data.split."""

from typing import Any

import numpy as np
import pyarrow.compute as pc

from fedrun.data.io.split_names import SPLIT_BY_WORD, SPLITS
from fedrun.data.sheets.as_trained import meaning
from fedrun.data.sheets.sheet import (
    MISSING,
    Sheet,
    as_text,
    holds_images,
    is_one_of,
    matches,
    number_texts,
)
from fedrun.data.sheets.times import combine

_MAX_SPLIT_NAMES = 10  # A column with more values is about something else.


def client_ids(sheet: Sheet, name: str) -> Any:
    """Return a column of client ids as texts, with 7 in place of 7.0."""
    return pc.replace_substring_regex(sheet.text(name), r"^(\d+)\.0$", r"\1")


def lacks_id(sheet: Sheet, name: str) -> np.ndarray:
    ids = client_ids(sheet, name)
    has_id = ~is_one_of(ids, [*MISSING, "none"])
    if not matches(ids, r"^[-+]?[\d.,]+$")[has_id].all():
        has_id |= is_one_of(ids, ["na"])  # Among names, NA may be a region.
    return ~has_id


def number_groups(sheet: Sheet, names: list[str]) -> np.ndarray:
    """Number the combinations of these columns' ids."""
    return combine([_number_ids(sheet, name) for name in names]).astype(np.int64)


def _number_ids(sheet: Sheet, name: str) -> np.ndarray:
    """Ids such as P7 and p7, or 007 and 7, get one number. Joining two groups cannot leak."""
    text = pc.replace_substring_regex(sheet.text(name), r"^'", "")  # a spreadsheet's mark for text
    is_grouped = matches(text, r"^\d{1,3}(,\d{3})+$")
    text = pc.if_else(is_grouped, pc.replace_substring(text, ",", ""), text)
    codes, distinct = number_texts(text)
    meanings = [str(meaning(value)) for value in distinct.to_pylist()]
    numbers = np.unique(np.array(meanings, object), return_inverse=True)[1]
    return numbers[codes]


def read_split_column(sheet: Sheet, name: str) -> np.ndarray:
    """Return each row's index in `SPLITS`, or -1 where the cell names no split."""
    text, numbers = sheet.text(name), np.full(len(sheet), -1, np.int8)
    for word, split in SPLIT_BY_WORD.items():
        numbers[is_one_of(text, [word])] = SPLITS.index(split)
    return numbers


def names_splits(sheet: Sheet, name: str) -> bool:
    """Return whether a column says test or val for some rows, and train for others."""
    if holds_images(sheet, name):
        return False
    if matches(as_text(sheet.columns[name].slice(0, 20)), r"^[-+]?[\d.,]+$").all():
        return False  # This spares a wide table of numbers a pass over every column.
    values = pc.unique(pc.utf8_lower(sheet.text(name)))
    splits = {SPLIT_BY_WORD.get(value) for value in values[:_MAX_SPLIT_NAMES].to_pylist()}
    return len(values) <= _MAX_SPLIT_NAMES and "train" in splits and bool(splits & {"test", "val"})
