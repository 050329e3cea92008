"""Assigns each held-out row to a client, so that a client has the same number in every split."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy import sparse

from fedrun.data.examples import Examples, Owners
from fedrun.data.prepare.labels import strata
from fedrun.support import seeds


@dataclass(frozen=True)
class PartitionedRows:
    """The training examples, and how they are divided among the clients."""

    train: Examples
    indices: np.ndarray  # the row numbers, sorted by client
    offsets: np.ndarray  # Client k has the rows indices[offsets[k] : offsets[k + 1]].
    is_natural: bool  # whether the clients come from ids in the data


def assign_held_out_rows(
    data: PartitionedRows,
    held_out: dict[str, Examples],
    names: dict[str, list[str]],
    task: str,
    seed: int,
) -> Owners:
    """Find each held-out row's client. `names[split][k]` is the name of client k in a split."""

    def client_names(split: str, rows: Examples) -> tuple[list[str], np.ndarray]:
        ids, inverse = np.unique(np.asarray(rows.client), return_inverse=True)
        return [names[split][k] if split in names else str(k) for k in ids], inverse

    sizes = np.diff(data.offsets)
    known = client_names("train", data.train)[0] if data.is_natural else map(str, range(len(sizes)))
    numbers = {name: number for number, name in enumerate(known)}
    owners = {}
    for split, rows in held_out.items():
        if data.is_natural and rows.client is not None:
            split_names, inverse = client_names(split, rows)
            # A client without training rows gets the next free number.
            clients = [numbers.setdefault(name, len(numbers)) for name in split_names]
            owners[split] = np.array(clients)[inverse]
        else:
            rng = seeds.generator(seed, f"{split} owners")
            owners[split] = _assign_by_label(data, rows, task, rng)
    return Owners(list(numbers), np.pad(sizes, (0, len(numbers) - len(sizes))), owners)


def _assign_by_label(
    data: PartitionedRows, rows: Examples, task: str, rng: Generator
) -> np.ndarray:
    """Share each class's rows among the clients in proportion to their training rows of it."""
    ys = [data.train.y[data.indices], rows.y]
    labels = strata(sparse.vstack(ys) if sparse.issparse(rows.y) else np.concatenate(ys), task)
    train_labels, held_out_labels = np.split(labels, [len(data.indices)])
    train_owners = np.repeat(np.arange(len(data.offsets) - 1), np.diff(data.offsets))
    owners = np.empty(len(rows), np.int64)
    for label in np.unique(held_out_labels):
        members = rng.permutation(np.flatnonzero(held_out_labels == label))
        pool = train_owners[train_labels == label] if label in train_labels else train_owners
        picks = (np.arange(len(members)) * len(pool) + rng.integers(len(pool))) // len(members)
        owners[members] = pool[picks]
    return owners
