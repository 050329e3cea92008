"""Set the rows of data.test_clients apart, from every split, as the split `unseen`."""

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.examples import Examples, Source
from fedrun.data.sheets.sheet import setting_as_list
from fedrun.errors import UsageError, did_you_mean
from fedrun.support.tags import SERVER


def find_test_clients(config: Data, source: Source) -> set[str]:
    """Return the names in data.test_clients, after checking that the data has these clients."""
    wanted = set(setting_as_list(config.test_clients))
    if not wanted:
        return wanted
    splits = {
        k: rows for k, rows in source.splits.items() if k != SERVER or rows.client is not None
    }
    if nameless := [name for name, rows in splits.items() if rows.client is None]:
        raise UsageError(
            f"data.test_clients needs each row's client, and the {nameless[0]} rows name none. "
            "Name the clients with data.client or, for images, with data.layout."
        )
    known = {name: None for rows in splits.values() for name in rows.names_by_number}
    if unknown := min(wanted - known.keys(), default=None):
        raise UsageError(
            f"data.test_clients names '{unknown}', and the data has no such client."
            f"{did_you_mean(unknown, known)} The clients: {', '.join(list(known)[:30])}."
        )
    if wanted >= set(source.splits["train"].names_by_number):
        raise UsageError("data.test_clients names every client, which leaves none to train.")
    return wanted


def belongs_to(rows: Examples, clients: set[str]) -> np.ndarray:
    """Mark the rows of the clients with these names."""
    if not clients or rows.client is None:
        return np.zeros(len(rows), bool)
    return np.array([name in clients for name in rows.names_by_number])[rows.client]
