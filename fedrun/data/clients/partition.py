"""Call the chosen partition, and check what it returns. No row is used twice."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedrun.config.schema import Partition
from fedrun.contracts.partition import Division
from fedrun.data.examples import number_clients, offsets_of
from fedrun.errors import UsageError
from fedrun.parts import build
from fedrun.support import console, seeds

NO_CLIENT = -1


@dataclass(frozen=True)
class Assignment:
    """A checked `Division`."""

    owners: np.ndarray  # each row's client number, or NO_CLIENT
    names: list[str] | None = None  # by client number
    remark: str = ""
    held_out: Mapping[str, np.ndarray] = field(default_factory=dict)

    def take(self, rows: np.ndarray) -> "Assignment":
        return replace(self, owners=self.owners[rows], held_out={})

    @property
    def present_names(self) -> list[str] | None:
        """The names of the clients that have rows, in order."""
        numbers = np.unique(self.owners[self.owners != NO_CLIENT]).tolist()
        return [self.names[number] for number in numbers] if self.names else None

    def sort_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the row numbers sorted by client, and the offset at which each client's begin."""
        rows = np.flatnonzero(self.owners != NO_CLIENT)
        owners = self.owners[rows]
        sizes = np.unique(owners, return_counts=True)[1]
        return rows[np.argsort(owners, kind="stable")], offsets_of(sizes)


def resolve(method: Partition, has_labels: bool, has_clients: bool) -> Partition:
    """Replace `auto` by the partition that suits the data."""
    if method.name == "auto":
        name = "natural" if has_clients else "dirichlet" if has_labels else "iid"
        method = replace(method, name=name)
        return replace(method, options=method.declaration.defaults | method.options)
    if method.traits.needs_labels and not has_labels:
        raise UsageError(
            f"partition={method.title} goes by labels, and this data has none to go by.",
            {"partition": "auto"},
        )
    return method


def assign_rows(
    method: Partition,
    classes: np.ndarray,
    ids: np.ndarray | None,
    coarse: np.ndarray | None,
    seed: int,
    has_dropped_rows: bool = False,
) -> Assignment:
    """Divide rows with these classes and client ids. `coarse` gives each class's coarse label."""
    if not method.is_built_in:
        build.load(method)  # The import may draw random numbers, so it comes before the seeding.
        seeds.seed_globally(seed, "partition")
    result = build.call(
        method,
        labels=classes.copy(),
        ids=None if ids is None else ids.copy(),
        coarse=coarse,
        clients=method.clients,
        alpha=method.alpha,
        rng=seeds.generator(seed, "partition"),
        seed=seed,
        has_dropped_rows=has_dropped_rows,
    )
    division = result if isinstance(result, Division) else Division(result)
    where = f"partition={method.title}"
    for name, rows in division.held_out.items():
        _check_row_numbers(rows, len(classes), f"{where}: the split {name}")
    owners, names = _read_clients(division.clients, len(classes), where)
    return Assignment(owners, names, division.remark, division.held_out)


def _read_clients(clients: Any, rows: int, where: str) -> tuple[np.ndarray, list[str] | None]:
    if isinstance(clients, Mapping):
        names = [str(name) for name in clients]
        are_numbered = names == [str(number) for number in range(len(names))]
        return _owners_of_listed_rows(clients, rows, where), None if are_numbered else names
    if hasattr(clients, "__len__") and len(clients) and np.ndim(clients[0]):
        return _owners_of_listed_rows(dict(enumerate(clients)), rows, where), None
    owners = np.asarray(clients)
    if owners.shape == (rows,) and owners.dtype.kind == "U":
        return number_clients(owners)
    if owners.shape != (rows,) or owners.dtype.kind not in "biu" or owners.min() < 0:
        raise UsageError(
            f"{where} must return a client's number, from 0, for each of the {rows:,} rows, or a "
            f"list of row numbers for each client. It gave {owners.dtype}{list(owners.shape)}."
        )
    return owners.astype(np.int64, copy=False), None


def _owners_of_listed_rows(clients: Mapping[Any, Any], rows: int, where: str) -> np.ndarray:
    listed = [
        _check_row_numbers(of_client, rows, f"{where}: the client '{name}'")
        for name, of_client in clients.items()
    ]
    sizes = [len(of_client) for of_client in listed]
    if not any(sizes):
        raise UsageError(f"{where} gives no client a row.")
    if empty := [str(name) for name, size in zip(clients, sizes, strict=True) if not size]:
        console.warn(f"{where}: left out, since they have no rows: {', '.join(empty[:10])}.")
    all_rows = np.concatenate(listed)
    uses = np.bincount(all_rows, minlength=rows)
    if uses.max() > 1:
        raise UsageError(
            f"{where} lists row {uses.argmax():,} {uses.max()} times. A row can have one client "
            "only. Row numbers count through all clients, and do not start again for each."
        )
    owners = np.full(rows, NO_CLIENT)
    owners[all_rows] = np.repeat(np.arange(len(listed)), sizes)
    return owners


def _check_row_numbers(given: Any, rows: int, where: str) -> np.ndarray:
    problem = UsageError(f"{where} must have a list of row numbers.")
    try:
        numbers = np.asarray(sorted(given) if isinstance(given, set) else given)
    except ValueError:
        raise problem from None
    if numbers.ndim != 1 or numbers.dtype.kind not in "iuf" or (numbers % 1 != 0).any():
        raise problem
    if (outside := (numbers < 0) | (numbers >= rows)).any():
        raise UsageError(
            f"{where} has row {numbers[outside][0]:,}, and this data's training rows are numbered "
            f"from 0 to {rows - 1:,}."
        )
    return numbers.astype(np.int64)
