"""Find the rows that would give a held-out split away, and so must not be trained on."""

from dataclasses import dataclass, replace

import numpy as np

from fedrun.data.clients.choosing import earliest_by_key
from fedrun.data.examples import Examples, is_constant_within, pick


@dataclass(frozen=True)
class Keys:
    """What ties rows to each other: their clients, groups, times and places in a series."""

    client: np.ndarray | None  # numbered as in the source's training rows
    group: np.ndarray | None
    time: np.ndarray | None
    place: np.ndarray | None = None  # of sliding windows; neighbours in a series differ by 1

    @classmethod
    def of_given_split(cls, rows: Examples, pool: Examples) -> "Keys":
        """Return a given split's keys. Clients that `pool` lacks get the next free number."""
        client = None
        if rows.client is not None and pool.client is not None:
            numbers = {name: number for number, name in enumerate(pool.names_by_number)}
            renumbered = [numbers.get(name, len(numbers)) for name in rows.names_by_number]
            client = np.array(renumbered)[rows.client]
        return cls(client, rows.group, rows.time)

    def take(self, rows: np.ndarray) -> "Keys":
        keys = self.client, self.group, self.time, self.place
        return Keys(*(pick(key, rows) for key in keys))

    def without_time(self) -> "Keys":
        return replace(self, time=None)

    @property
    def has_groups_across_clients(self) -> bool:
        if self.group is None or self.client is None:
            return False
        return not is_constant_within(self.group, self.client)


def shares_group(rows: Keys, held: Keys) -> np.ndarray | None:
    if rows.group is None or held.group is None:
        return None
    return np.isin(rows.group, held.group)


def is_not_earlier(rows: Keys, held: Keys) -> np.ndarray | None:
    """Mark the rows that do not come before the first held-out row of their client."""
    if rows.time is None or held.time is None:
        return None
    if rows.client is None or held.client is None:
        return rows.time >= held.time.min()
    clients = max(rows.client.max(), held.client.max()) + 1
    return rows.time >= earliest_by_key(held.time, held.client, clients)[rows.client]


def overlaps(rows: Keys, held: Keys, distance: int) -> np.ndarray | None:
    """Mark the windows that lie within `distance` places of a held-out one."""
    if rows.place is None or held.place is None:
        return None
    places = np.sort(held.place)
    first_near = places.searchsorted(rows.place - distance)
    return places.searchsorted(rows.place + distance, side="right") > first_near
