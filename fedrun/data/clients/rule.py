"""Decide what is held out: rows at random, whole groups or clients, or the last rows."""

from typing import cast

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.clients import choosing
from fedrun.data.clients.overlap import series_order
from fedrun.data.clients.separation import Keys
from fedrun.data.examples import Examples, Source
from fedrun.errors import UsageError
from fedrun.support import seeds


class SplitRule:
    """Chooses held-out rows among a source's training rows, as the settings and the data ask."""

    def __init__(self, config: Data, source: Source, classes: np.ndarray, seed: int) -> None:
        self._config, self._source, self._classes, self._seed = config, source, classes, seed
        self._pool = pool = cast(Examples, source.train)
        self._is_protected = config.protect is True and pool.client is not None
        self.method = self._choose_method()
        time = None if self.method in ("client", "group") else pool.time
        self.keys = Keys(pool.client, pool.group, time, self._places())
        self.remarks: list[str] = []  # on what was chosen, for the run's header
        self._check_privacy()

    def choose(self, name: str, fraction: float, rows: np.ndarray) -> np.ndarray:
        """Return a mask of the `rows` that make up the split."""
        keys, classes, purpose = self.keys.take(rows), self._classes[rows], f"{name} split"
        rng = seeds.generator(self._seed, purpose)
        client = np.zeros(len(rows), np.int64) if keys.client is None else keys.client
        if keys.client is not None and (self.method == "client" or name == "public"):
            held = choosing.whole_clients(client, fraction, rng)
            names = np.array(self._pool.names_by_number)[np.unique(client[held])]
            self.remarks.append(f"{name}: all rows of {describe_clients(names.tolist())}")
            return held
        if keys.group is not None:
            return self._choose_groups(name, fraction, keys, client, classes)
        if keys.time is not None:
            self.remarks.append("the last rows by time are held out")
            return choosing.last_in_time(keys.time, client, fraction)
        if keys.place is not None:
            self.remarks.append("the rows are overlapping windows, so the last are held out")
            # If a class lasts for many windows, as an activity does, each class gives its last.
            changes = np.mean(np.diff(classes[np.argsort(keys.place)]) != 0)
            lasts = self._source.task == "multiclass" and changes < 0.1 / self._source.overlap
            series = client.astype(np.int64) * (classes.max() + 1) + (classes if lasts else 0)
            return choosing.last_in_time(keys.place, series, fraction)
        if self._is_protected:
            return choosing.within_each_client(client, fraction, self._seed, purpose)
        return choosing.stratified(classes, choosing.share_of(fraction, len(rows)), rng)

    def _choose_groups(
        self, name: str, fraction: float, keys: Keys, client: np.ndarray, classes: np.ndarray
    ) -> np.ndarray:
        numbers = cast(np.ndarray, keys.group)
        _, first_rows, group = np.unique(numbers, return_index=True, return_inverse=True)
        purpose = f"{name} split"
        if keys.time is not None:
            starts = choosing.earliest_by_key(keys.time, group, len(first_rows))
            held = choosing.last_in_time(starts, client[first_rows], fraction)
        elif self._is_protected:
            held = choosing.within_each_client(client[first_rows], fraction, self._seed, purpose)
        else:
            rng = seeds.generator(self._seed, purpose)
            strata = choosing.strata_of_groups(group, client, classes, rng)
            held = choosing.stratified(strata, choosing.share_of(fraction, len(strata)), rng)
        which = "" if keys.time is None else ", which begin last"
        self.remarks.append(f"{name}: {held.sum():,} of {len(held):,} groups{which}")
        return held[group]

    def _choose_method(self) -> str:
        """Return what is held out: a "client", a "group", the last rows in "time", or a "row"."""
        config, pool = self._config, self._pool
        limits_clients = config.min_client_size > 1 or config.max_client_size
        if pool.client is None and (config.split_by == "client" or limits_clients):
            raise UsageError(
                "data.split_by=client, data.min_client_size and data.max_client_size need client "
                "ids, and this data has none. For a table or text, name them with data.client."
            )
        if config.split_by == "group" and pool.group is None:
            raise UsageError("data.split_by=group needs groups. Name them with data.group.")
        if config.split_by in ("client", "group"):
            return config.split_by
        if pool.time is not None:
            return "time"
        prefers_clients = config.traits.holds_out_clients or self._is_protected
        if config.split_by == "auto" and prefers_clients and pool.client is not None:
            return "client"
        return "row" if pool.group is None else "group"

    def _places(self) -> np.ndarray | None:
        """Number sliding windows in order, so that different clients' are never close."""
        pool, overlap = self._pool, self._source.overlap
        if not overlap or self.method == "client":
            return None
        places = np.argsort(series_order(len(pool), pool.client, pool.time))
        return places if pool.client is None else places + overlap * pool.client.astype(np.int64)

    def _check_privacy(self) -> None:
        """Refuse any split in which one client's rows would decide about another's."""
        if not self._is_protected:
            return
        if self._config.train_size is not None:
            raise UsageError(
                "data.train_size lets one client's rows crowd out another's, which privacy does "
                "not allow. Use data.max_client_size."
            )
        if self.keys.has_groups_across_clients:
            raise UsageError(
                "A group of data.group has rows in several clients, so one client's rows would "
                "decide which of another's are trained on. Privacy does not allow that."
            )
        if self.keys.place is not None:
            raise UsageError(
                "The rows are overlapping windows. Under privacy, the rows must not decide how "
                "they are split, so hold out whole clients.",
                {"data.split_by": "client"},
            )


def describe_clients(clients: list[str]) -> str:
    listed = ", ".join(name[:30] for name in clients[:8])
    if len(clients) > 8:
        return f"{len(clients):,} clients ({listed}, …)"
    return f"the client{'s' if len(clients) > 1 else ''} {listed}"
