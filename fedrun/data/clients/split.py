"""Divide the rows that were read into the training rows and the held-out splits.

A split is first chosen: by row, client, group or time. Then every row that would give it away is
taken out of training. That second step is the same for splits that the data or a file gives.
"""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.clients import choosing, separation, unseen
from fedrun.data.clients.limits import rows_within_limits
from fedrun.data.clients.overlap import series_order
from fedrun.data.clients.partition import NO_CLIENT, Assignment
from fedrun.data.clients.separation import Keys
from fedrun.data.examples import Examples, Source, concatenate
from fedrun.errors import UsageError
from fedrun.support import console, seeds
from fedrun.support.tags import UNSEEN


@dataclass(frozen=True)
class Splits:
    examples: dict[str, Examples]  # "train", the held-out splits and any "public" rows
    rows: dict[str, np.ndarray]  # the row numbers of those cut from the source's training rows
    remark: str  # for the run's header; empty if rows were just drawn at random


def split_source(
    config: Data, source: Source, classes: np.ndarray, fixed: Assignment | None, seed: int
) -> Splits:
    """`classes` has an entry for each of the source's training rows, and so does `fixed`.

    `fixed` is the result of a partition that comes before the split.
    """
    return _Splitter(config, source, classes, seed).split(fixed)


class _Splitter:
    def __init__(self, config: Data, source: Source, classes: np.ndarray, seed: int) -> None:
        self._config, self._source, self._classes, self._seed = config, source, classes, seed
        self._pool = pool = cast(Examples, source.train)
        self._is_protected = config.protect is True and pool.client is not None
        self._method = self._choose_method()
        time = None if self._method in ("client", "group") else pool.time
        self._keys = Keys(pool.client, pool.group, time, self._places())
        self._check_privacy()
        self._rows = np.arange(len(pool))  # the rows that may still be trained on
        if pool.client is not None:
            self._rows = rows_within_limits(config, pool.client)
        self._parts: dict[str, np.ndarray] = {}  # the row numbers of the splits cut so far
        self._remarks: list[str] = []

    def split(self, fixed: Assignment | None) -> Splits:
        config, pool = self._config, self._pool
        given = {name: rows for name, rows in self._source.splits.items() if name != "train"}
        if config.val_fraction and given.pop("val", None) is not None:
            console.warn("data.val_fraction cuts a validation split in place of the given one.")
        given, unseen_rows = self._set_test_clients_apart(given)
        given = self._separate_given_splits(given, unseen_rows)

        is_listed = np.ones(len(pool), bool) if fixed is None else fixed.owners != NO_CLIENT
        public = {"public": config.public_fraction}
        fractions = {"test": config.test_fraction, "val": config.val_fraction}
        # Public rows are fitted on, so within one series they must come before the held-out rows.
        is_one_series = pool.client is None and (pool.time is not None or self._source.overlap)
        fractions = fractions | public if is_one_series else public | fractions
        for name, fraction in fractions.items():
            if name == "test" and self._source.test is not None:
                continue
            if fixed and name in fixed.held_out:
                self._hold_out(name, np.intersect1d(self._rows, fixed.held_out[name]))
            elif fraction:
                self._cut(name, fraction, is_listed)
        self._rows = self._rows[is_listed[self._rows]]
        if not len(self._rows):
            raise UsageError("Every row that the partition lists is held out. List others.")
        if config.train_size is not None:
            self._keep_subset(config.train_size)

        rows = {"train": self._rows, **self._parts}
        examples = {"train": pool} | given
        examples |= {name: pool.take(part) for name, part in rows.items() if len(part) < len(pool)}
        if unseen_rows:
            examples[UNSEEN] = concatenate(unseen_rows)
        examples = {name: replace(part, group=None, time=None) for name, part in examples.items()}
        return Splits(examples, rows, "; ".join(dict.fromkeys(self._remarks)))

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
        if not overlap or self._method == "client":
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
        if self._keys.has_groups_across_clients:
            raise UsageError(
                "A group of data.group has rows in several clients, so one client's rows would "
                "decide which of another's are trained on. Privacy does not allow that."
            )
        if self._keys.place is not None:
            raise UsageError(
                "The rows are overlapping windows. Under privacy, the rows must not decide how "
                "they are split, so hold out whole clients.",
                {"data.split_by": "client"},
            )

    def _set_test_clients_apart(
        self, given: dict[str, Examples]
    ) -> tuple[dict[str, Examples], list[Examples]]:
        """Return the given splits without data.test_clients, and these clients' rows."""
        names = unseen.find_test_clients(self._config, self._source)
        if not names:
            return given, []
        self._remarks.append(f"{UNSEEN}: all rows of {_list_names(sorted(names))}")
        is_unseen = unseen.belongs_to(self._pool, names)
        self._rows = self._rows[~is_unseen[self._rows]]
        parts, remaining = [self._pool.take(np.flatnonzero(is_unseen))], {}
        for name, rows in given.items():
            is_unseen = unseen.belongs_to(rows, names)
            parts.append(rows.take(np.flatnonzero(is_unseen)))
            if not is_unseen.all():
                remaining[name] = rows.take(np.flatnonzero(~is_unseen))
        return remaining, [part for part in parts if len(part)]

    def _separate_given_splits(
        self, given: dict[str, Examples], unseen_rows: list[Examples]
    ) -> dict[str, Examples]:
        """Take out of training what gives these rows away, and out of validation their groups."""
        held = [*given.items(), *((UNSEEN, rows) for rows in unseen_rows)]
        for name, rows in held:
            keys = Keys.of_given_split(rows, self._pool)
            self._separate(name, keys)
            if name != "val" and "val" in given and rows.group is not None:
                is_shared = np.isin(cast(np.ndarray, given["val"].group), rows.group)
                if is_shared.all():
                    raise UsageError(f"Every group of the split val is in {name} too.")
                if is_shared.any():
                    reason = f"since their groups are in {name} too"
                    console.warn(f"{is_shared.sum():,} rows are left out of val, {reason}.")
                    given = given | {"val": given["val"].take(np.flatnonzero(~is_shared))}
        return given

    def _cut(self, name: str, fraction: float, is_listed: np.ndarray) -> None:
        """Hold out a share of the rows. If enough rows belong to no client, take it from those."""
        rows, spare = self._rows, self._rows[~is_listed[self._rows]]
        count = choosing.share_of(fraction, len(rows))
        if len(spare) >= count and self._method == "row" and self._keys.place is None:
            rows, fraction = spare, count / len(spare)
        held = rows[self._choose(name, fraction, rows)]
        if not len(held):
            raise UsageError(
                f"No {name} rows can be held out by data.time, since each client's "
                f"{'rows all have' if self._pool.group is None else 'groups all begin at'} the "
                "same time.",
                {} if self._pool.group is None else {"data.split_by": "group"},
            )
        if len(held) == len(self._rows):
            raise UsageError(
                f"data.{name}_fraction={fraction:g} leaves nothing to train on. Lower it, or hold "
                "out rows with data.split_by=row and without data.group."
            )
        self._hold_out(name, held)

    def _choose(self, name: str, fraction: float, rows: np.ndarray) -> np.ndarray:
        """Return a mask of the `rows` that make up the split."""
        keys, classes, purpose = self._keys.take(rows), self._classes[rows], f"{name} split"
        rng = seeds.generator(self._seed, purpose)
        client = np.zeros(len(rows), np.int64) if keys.client is None else keys.client
        if keys.client is not None and (self._method == "client" or name == "public"):
            held = choosing.whole_clients(client, fraction, rng)
            names = np.array(self._pool.names_by_number)[np.unique(client[held])]
            self._remarks.append(f"{name}: all rows of {_list_names(names.tolist())}")
            return held
        if keys.group is not None:
            return self._choose_groups(name, fraction, keys, client, classes)
        if keys.time is not None:
            self._remarks.append("the last rows by time are held out")
            return choosing.last_in_time(keys.time, client, fraction)
        if keys.place is not None:
            self._remarks.append("the rows are overlapping windows, so the last are held out")
            # If a class lasts for many windows, as an activity does, each class gives its last.
            changes = np.diff(classes[np.argsort(keys.place)]) != 0
            lasts = (
                self._source.task == "multiclass" and changes.mean() < 0.1 / self._source.overlap
            )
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
        self._remarks.append(f"{name}: {held.sum():,} of {len(held):,} groups{which}")
        return held[group]

    def _hold_out(self, name: str, rows: np.ndarray) -> None:
        if not len(rows):
            return
        self._parts[name] = rows
        self._rows = self._rows[~np.isin(self._rows, rows)]
        keys = self._keys.take(rows)
        self._separate(name, keys.without_time() if name == "public" else keys)

    def _separate(self, name: str, held: Keys) -> None:
        """Take the rows out of training that would give the held-out rows away."""
        if not len(self._rows):
            raise UsageError(f"The split {name} leaves nothing to train on.")
        rows = self._keys.take(self._rows)
        by_group = {"data.split_by": "group"} if rows.group is not None else {}
        leaks = [
            (separation.shares_group(rows, held), f"their groups are in {name} too", {}),
            (separation.is_not_earlier(rows, held), f"they are no earlier than {name}", by_group),
            (separation.overlaps(rows, held, self._source.overlap), f"they overlap {name}", {}),
        ]
        is_kept = np.ones(len(self._rows), bool)
        for is_leak, reason, remedy in leaks:
            if is_leak is None or not (count := (is_leak & is_kept).sum()):
                continue
            is_kept &= ~is_leak
            advice = " data.split_by=group holds out groups whatever their times." if remedy else ""
            if not is_kept.any():
                raise UsageError(f"No rows are left to train on, since {reason}.{advice}", remedy)
            console.warn(f"{count:,} rows are left out of training, since {reason}.{advice}")
        self._rows = self._rows[is_kept]

    def _keep_subset(self, size: int) -> None:
        if size > len(self._rows):
            raise UsageError(
                f"data.train_size={size:,} exceeds the {len(self._rows):,} training rows."
            )
        rng = seeds.generator(self._seed, "subset")
        self._rows = self._rows[choosing.stratified(self._classes[self._rows], size, rng)]


def _list_names(clients: list[str]) -> str:
    listed = ", ".join(name[:30] for name in clients[:8])
    if len(clients) > 8:
        return f"{len(clients):,} clients ({listed}, …)"
    return f"the client{'s' if len(clients) > 1 else ''} {listed}"
