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
from fedrun.data.clients.partition import NO_CLIENT, Assignment
from fedrun.data.clients.rule import SplitRule, describe_clients
from fedrun.data.clients.separation import Keys
from fedrun.data.examples import Examples, Source, concatenate
from fedrun.errors import UsageError
from fedrun.support import console, seeds
from fedrun.support.tags import SERVER, UNSEEN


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
        if config.protect is True:  # One row's label must not decide where another row goes.
            classes = np.zeros_like(classes)
        self._config, self._source, self._classes, self._seed = config, source, classes, seed
        self._pool = pool = cast(Examples, source.train)
        self._rule = SplitRule(config, source, classes, seed)
        self._keys = self._rule.keys
        self._rows = np.arange(len(pool))  # the rows that may still be trained on
        if pool.client is not None:
            self._rows = rows_within_limits(config, pool.client)
        self._parts: dict[str, np.ndarray] = {}  # the row numbers of the splits cut so far
        self._remarks = [source.split_remark] if source.split_remark else []

    def split(self, fixed: Assignment | None) -> Splits:
        config, pool = self._config, self._pool
        given = {name: rows for name, rows in self._source.splits.items() if name != "train"}
        if config.val_fraction and given.pop("val", None) is not None:
            console.warn("data.val_fraction cuts a validation split in place of the given one.")
        given, unseen_rows = self._set_test_clients_apart(given)
        server_rows = given.pop(SERVER, None)  # These may share groups with the training rows.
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
        if fixed and SERVER in fixed.held_out:
            self._give_to_server(np.intersect1d(self._rows, fixed.held_out[SERVER]))
        self._rows = self._rows[is_listed[self._rows]]
        if not len(self._rows):
            raise UsageError("Every row that the partition lists is held out. List others.")
        if config.train_size is not None:
            self._keep_subset(config.train_size)
        if config.server_fraction and server_rows is None and SERVER not in self._parts:
            self._give_to_server(self._choose_server_rows(fixed.owners if fixed else pool.client))

        rows = {"train": self._rows, **self._parts}
        examples = {"train": pool} | given
        examples |= {name: pool.take(part) for name, part in rows.items() if len(part) < len(pool)}
        if unseen_rows:
            examples[UNSEEN] = concatenate(unseen_rows)
        if server_rows is not None:
            held_out = [part for name, part in examples.items() if name not in ("train", "public")]
            examples[SERVER] = _without_groups_of(server_rows, [*held_out, *unseen_rows])
        examples = {name: replace(part, group=None, time=None) for name, part in examples.items()}
        return Splits(examples, rows, "; ".join(dict.fromkeys(self._remarks + self._rule.remarks)))

    def _set_test_clients_apart(
        self, given: dict[str, Examples]
    ) -> tuple[dict[str, Examples], list[Examples]]:
        """Remove the test clients' rows from every split. Return the splits and those rows."""
        names = unseen.find_test_clients(self._config, self._source)
        if not names:
            return given, []
        self._remarks.append(f"{UNSEEN}: all rows of {describe_clients(sorted(names))}")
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
            val_groups = given["val"].group if name != "val" and "val" in given else None
            if val_groups is not None and rows.group is not None:
                is_shared = np.isin(val_groups, rows.group)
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
        if len(spare) >= count and self._rule.method == "row" and self._keys.place is None:
            rows, fraction = spare, count / len(spare)
        held = rows[self._rule.choose(name, fraction, rows)]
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
        is_kept = np.ones(len(self._rows), bool)

        def leave_out(is_leak: np.ndarray | None, reason: str, remedy: dict | None = None) -> None:
            if is_leak is not None and (count := (is_leak & is_kept).sum()):
                is_kept[is_leak] = False
                if not is_kept.any():
                    raise UsageError(f"No rows are left to train on, since {reason}", remedy)
                console.warn(f"{count:,} rows are left out of training, since {reason}")

        leave_out(
            separation.shares_group(rows, held),
            f"their groups are in {name} too. If the ids start again in each client or file, list "
            "the column that tells them apart too, as in data.group=[site,patient].",
        )
        reason, remedy = f"they are no earlier than {name}.", None
        if rows.group is not None:
            reason += " data.split_by=group holds out groups whatever their times."
            remedy = {"data.split_by": "group"}
        leave_out(separation.is_not_earlier(rows, held), reason, remedy)
        leave_out(separation.overlaps(rows, held, self._source.overlap), f"they overlap {name}.")
        self._rows = self._rows[is_kept]

    def _choose_server_rows(self, owners: np.ndarray | None) -> np.ndarray:
        """Choose among the training rows, but leave each client its first."""
        count, rows = choosing.share_of(self._config.server_fraction, len(self._rows)), self._rows
        if owners is not None:
            rows = np.delete(rows, np.unique(owners[rows], return_index=True)[1])
        if count > min(len(rows), len(self._rows) - 1):
            raise UsageError("data.server_fraction leaves some client no rows. Lower it.")
        rng = seeds.generator(self._seed, SERVER)
        return rows[choosing.stratified(self._classes[rows], count, rng)]

    def _give_to_server(self, rows: np.ndarray) -> None:
        self._parts[SERVER] = rows
        self._rows = self._rows[~np.isin(self._rows, rows)]

    def _keep_subset(self, size: int) -> None:
        if size > len(self._rows):
            raise UsageError(
                f"data.train_size={size:,} exceeds the {len(self._rows):,} training rows."
            )
        rng = seeds.generator(self._seed, "subset")
        self._rows = self._rows[choosing.stratified(self._classes[self._rows], size, rng)]


def _without_groups_of(server_rows: Examples, held_out: list[Examples]) -> Examples:
    """Return the server's given rows without those whose groups are held out."""
    groups = [rows.group for rows in held_out if rows.group is not None]
    if server_rows.group is None or not groups:
        return server_rows
    is_leak = np.isin(server_rows.group, np.concatenate(groups))
    if is_leak.all():
        raise UsageError("Every group of the split server is held out too.")
    if is_leak.any():
        console.warn(
            f"{is_leak.sum():,} of the server's rows are left out, since their groups are held out."
        )
    return server_rows.take(np.flatnonzero(~is_leak))
