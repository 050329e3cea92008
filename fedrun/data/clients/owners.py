"""Find the client of each held-out row, so that clients can be scored on their own rows."""

import numpy as np
from numpy.random import Generator

from fedrun.data.examples import Examples, stack_rows
from fedrun.data.federated import FederatedData, Owners
from fedrun.data.prepare.labels import strata
from fedrun.support import seeds
from fedrun.support.tags import UNSEEN


def find_owners(data: FederatedData, seed: int) -> Owners:
    """Assign each held-out row to a client. A client keeps the same index in all splits."""
    splits, count = data.loaded_splits, len(data.sizes)
    known = data.preparation.clients or [str(number) for number in range(count)]
    if data.natural_clients:
        known = _client_names(splits["train"])[0]
    numbers = {name: number for number, name in enumerate(known)}
    owners = {}
    for split in data.held_out:
        rows = splits[split]
        if (data.natural_clients or split == UNSEEN) and rows.client is not None:
            names, inverse = _client_names(rows)
            if not data.natural_clients:  # The data's client 3 is not the partition's.
                names = [f"{UNSEEN} {name}" if name in known else name for name in names]
            # A client without training rows gets the next free number.
            clients = [numbers.setdefault(name, len(numbers)) for name in names]
            owners[split] = np.array(clients)[inverse]
        else:
            owners[split] = _assign_by_label(data, rows, seeds.generator(seed, f"{split} owners"))
    return Owners(list(numbers), np.pad(data.sizes, (0, len(numbers) - count)), owners)


def _client_names(rows: Examples) -> tuple[list[str], np.ndarray]:
    """Return the names of the clients that occur in the rows, and each row's index among them."""
    ids, inverse = np.unique(np.asarray(rows.client), return_inverse=True)
    names = rows.names_by_number
    return [names[number] for number in ids], inverse


def _assign_by_label(data: FederatedData, rows: Examples, rng: Generator) -> np.ndarray:
    """Share each class's rows among the clients in proportion to their training rows of it."""
    y = stack_rows([data.loaded_splits["train"].y[data.indices], rows.y])
    train_labels, held_out_labels = np.split(strata(y, data.task), [data.offsets[-1]])
    train_owners = np.repeat(np.arange(len(data.sizes)), data.sizes)
    owners = np.empty(len(rows), np.int64)
    for label in np.unique(held_out_labels):
        members = rng.permutation(np.flatnonzero(held_out_labels == label))
        pool = train_owners[train_labels == label] if label in train_labels else train_owners
        picks = (np.arange(len(members)) * len(pool) + rng.integers(len(pool))) // len(members)
        owners[members] = pool[picks]
    return owners
