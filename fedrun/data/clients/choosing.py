"""Choose a share of the rows to hold out. Each function returns a mask over the rows it gets."""

import numpy as np
from numpy.random import Generator

from fedrun.data.examples import rows_by_client
from fedrun.errors import UsageError
from fedrun.support import seeds


def share_of(fraction: float, total: int) -> int:
    return max(1, round(fraction * total))


def stratified(strata: np.ndarray, count: int, rng: Generator) -> np.ndarray:
    """Mark `count` rows, evenly spaced through the rows after shuffling and sorting by stratum."""
    order = np.lexsort((rng.random(len(strata)), strata))
    mask = np.zeros(len(strata), bool)
    mask[order[(np.arange(count) * len(strata) + rng.integers(len(strata))) // count]] = True
    return mask


def whole_clients(client: np.ndarray, fraction: float, rng: Generator) -> np.ndarray:
    ids = np.unique(client)
    return np.isin(client, rng.permutation(ids)[: share_of(fraction, len(ids))])


def within_each_client(client: np.ndarray, fraction: float, seed: int, purpose: str) -> np.ndarray:
    """Mark a share of each client's rows, independently of other clients, but never all of them."""
    mask = np.zeros(len(client), bool)
    for number, rows in rows_by_client(client).items():
        rng = seeds.generator(seed, purpose, client=number)
        count = min(len(rows) - 1, int(fraction * len(rows) + rng.random()))
        mask[rng.permutation(rows)[:count]] = True
    if not mask.any():
        raise UsageError("No client has a row to spare.", {"data.split_by": "client"})
    return mask


def last_in_time(time: np.ndarray, series: np.ndarray, fraction: float) -> np.ndarray:
    """Mark the last rows of each series. Rows of equal time stay together, and the first stay."""
    _, series, sizes = np.unique(series, return_inverse=True, return_counts=True)
    sorted_times, ends = time[np.lexsort((time, series))], sizes.cumsum()
    counts = np.maximum(np.round(fraction * sizes).astype(np.int64), 1)
    first_time, cut = sorted_times[ends - sizes], sorted_times[ends - counts]
    return (time >= cut[series]) & (time > first_time[series])


def earliest_by_key(time: np.ndarray, key: np.ndarray, keys: int) -> np.ndarray:
    """Return the earliest time for each key from 0 to `keys`, or infinity if it has no rows."""
    earliest = np.full(keys, np.inf)
    np.minimum.at(earliest, key, time)
    return earliest


def strata_of_groups(
    group: np.ndarray, client: np.ndarray, classes: np.ndarray, rng: Generator
) -> np.ndarray:
    """Number the groups' strata by their commonest class, and within a class by their client.

    `group` must number the groups from 0 without a gap.
    """
    width = int(classes.max()) + 1
    pairs, first_rows, counts = np.unique(
        group * width + classes, return_index=True, return_counts=True
    )
    order = np.lexsort((-counts, pairs // width))
    typical_rows = first_rows[order[np.unique(pairs[order] // width, return_index=True)[1]]]
    shuffled = rng.permutation(client.max() + 1)  # Each group may be a client of its own.
    return classes[typical_rows] * len(shuffled) + shuffled[client[typical_rows]]
