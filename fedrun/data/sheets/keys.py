"""Read the columns that say how to split the rows: ids of clients and groups, and data.split."""

from typing import Any

import numpy as np
import pyarrow.compute as pc

from fedrun.data.io.split_names import SPLIT_BY_WORD, SPLITS
from fedrun.data.sheets.as_trained import meaning
from fedrun.data.sheets.sheet import MISSING, Sheet, is_one_of, matches


def client_ids(sheet: Sheet, name: str) -> Any:
    """Return a column of client ids as texts, with 7 in place of 7.0."""
    return pc.replace_substring_regex(sheet.text(name), r"^(\d+)\.0$", r"\1")


def lacks_id(sheet: Sheet, name: str) -> np.ndarray:
    ids = client_ids(sheet, name)
    has_id = ~is_one_of(ids, [*MISSING, "none"])
    if not matches(ids, r"^[-+]?[\d.,]+$")[has_id].all():
        has_id |= is_one_of(ids, ["na"])  # Among names, NA may be a region.
    return ~has_id


def number_groups(sheet: Sheet, name: str) -> np.ndarray:
    """Number the groups. Ids such as P7 and p7, or 007 and 7, are one group, which cannot leak."""
    text = pc.replace_substring_regex(sheet.text(name), r"^'", "")  # a spreadsheet's mark for text
    is_grouped = matches(text, r"^\d{1,3}(,\d{3})+$")
    text = pc.if_else(is_grouped, pc.replace_substring(text, ",", ""), text)
    distinct = pc.unique(text)
    meanings = [str(meaning(value)) for value in distinct.to_pylist()]
    numbers = np.unique(np.array(meanings, object), return_inverse=True)[1]
    return numbers[np.asarray(pc.index_in(text, distinct))]


def read_split_column(sheet: Sheet, name: str) -> np.ndarray:
    """Return each row's index in `SPLITS`, or -1 where the cell names no split."""
    text, numbers = sheet.text(name), np.full(len(sheet), -1, np.int8)
    for word, split in SPLIT_BY_WORD.items():
        numbers[is_one_of(text, [word])] = SPLITS.index(split)
    return numbers


def names_splits(sheet: Sheet, name: str) -> bool:
    """Return whether a column says train for some rows, and test or val for others."""
    first_cells = sheet.columns[name].slice(0, 20).to_pylist()
    if not any(isinstance(x, str) and x.strip().lower() in SPLIT_BY_WORD for x in first_cells):
        return False
    numbers = read_split_column(sheet, name)
    return bool((numbers == 0).any() and (numbers > 0).any() and (numbers >= 0).mean() > 0.9)
