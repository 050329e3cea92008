"""Find the columns that look like an id that repeats, such as a patient's over visits.

Such an id may be a group, a category or a quantity. Taken wrongly, it spoils the scores in silence.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fedrun.data.examples import is_constant_within
from fedrun.data.io.split_names import words_of
from fedrun.data.sheets.columns import FEW_VALUES
from fedrun.data.sheets.sheet import MISSING, Sheet, as_text, is_one_of, matches, number_texts

_PEOPLE = "patient|subject|subj|participant|person|user|customer|student|speaker|writer|author"
_NUMBERED = "id|ids|no|nr|nbr|num|number|code|name|key"
_PERSON_NAME = re.compile(rf"(.+ |u(?=subj))?({_PEOPLE}) ?({_NUMBERED})|{_PEOPLE}|pid|uid|mrn")
_THINGS = "item|movie|product|book|song|type|category|class|brand|genre|source|disposition"
_THING_NAME = re.compile(rf"(.+ )?({_THINGS}) ?id")
_ID_NAME = re.compile(r"(.+ )?(id|uuid|guid)|(case|session|device|lesion|study|visit)id")
_FRACTION = r"^-?\d*[.,]\d*[1-9]\d*$"
_MIN_PEOPLE, _MIN_IDS = 5, 11  # A column with fewer different values is not asked about.


@dataclass(frozen=True)
class RepeatingId:
    name: str
    count: int  # of different values
    is_likely_group: bool  # or else it is more likely a category
    is_person: bool
    codes: np.ndarray  # each row's value, as a number

    def shared(self, is_held_out: np.ndarray) -> np.ndarray:
        """Return for each training row whether a held-out row has its id."""
        return np.isin(self.codes[~is_held_out], self.codes[is_held_out])


def is_id_name(name: str) -> bool:
    words = " ".join(words_of(name))
    return any(pattern.fullmatch(words) for pattern in (_PERSON_NAME, _THING_NAME, _ID_NAME))


def find_repeating_ids(
    sheet: Sheet, names: Collection[str], label: str, client: np.ndarray | None
) -> list[RepeatingId]:
    labels = number_texts(sheet.text(label))[0]
    return [column for name in names if (column := _inspect(sheet, name, labels, client))]


def _inspect(
    sheet: Sheet, name: str, labels: np.ndarray, client: np.ndarray | None
) -> RepeatingId | None:
    is_named = is_id_name(name)
    if not is_named and (labels.max() >= FEW_VALUES or _holds_bytes(sheet, name)):
        return None
    if not is_named and matches(as_text(sheet.columns[name].slice(0, 50)), _FRACTION).mean() > 0.5:
        return None  # This spares a wide table of measurements a pass over every column.
    codes, distinct = number_texts(sheet.text(name))
    is_value = ~is_one_of(distinct, MISSING)
    count, has_value = int(is_value.sum()), is_value[codes]
    has_fractions = matches(distinct, _FRACTION).mean() > 0.5
    has_thousands = is_named and matches(distinct, r"^(\d{1,3}([.,]\d{3})*)?$").all()
    if count >= 0.98 * has_value.sum() or (has_fractions and not has_thousands):
        return None

    words = " ".join(words_of(name))
    is_person = bool(_PERSON_NAME.fullmatch(words))
    fixes_label = _fixes_label(codes[has_value], distinct, labels[has_value])
    if not fixes_label and not (is_named and count >= (_MIN_PEOPLE if is_person else _MIN_IDS)):
        return None
    describes_client = client is not None and is_constant_within(client, codes)
    is_category = _THING_NAME.fullmatch(words) or describes_client
    return RepeatingId(name, count, fixes_label or not is_category, is_person, codes)


def _holds_bytes(sheet: Sheet, name: str) -> bool:
    kind = sheet.columns[name].type
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_nested(kind)


def _fixes_label(codes: np.ndarray, distinct: pa.Array, labels: np.ndarray) -> bool:
    """Return whether many small sets of rows each have one label, in no order of their values."""
    sizes = np.bincount(codes, minlength=len(distinct))
    is_repeated = FEW_VALUES < np.count_nonzero(sizes) <= len(codes) / 2
    if not is_repeated or sizes.max() > len(codes) / 10 or labels.max() >= FEW_VALUES:
        return False
    label_of_value = np.zeros(len(distinct), labels.dtype)
    label_of_value[codes] = labels
    chance = 1 - np.square(np.bincount(labels) / len(labels)).sum()  # that two labels differ
    expected = chance * (len(codes) - np.count_nonzero(sizes))
    if expected < 20 or np.count_nonzero(label_of_value[codes] != labels) > 0.02 * expected:
        return False
    if not matches(distinct, r"^(-?\d+(\.0*)?)?$").all():
        return True
    # A label that follows a number's size, as an age limit does, shows a quantity and not an id.
    numbers = np.array([float(text or "nan") for text in distinct.to_pylist()])
    in_order = label_of_value[sizes > 0][np.argsort(numbers[sizes > 0])]
    return bool(np.count_nonzero(np.diff(in_order)) > chance * len(in_order) / 3)
