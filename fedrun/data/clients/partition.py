"""Divide the rows among the clients. Each training row is used once, and no client is empty."""

import heapq
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy import sparse

from fedrun.config.schema import Partition
from fedrun.data.examples import Examples, offsets_of
from fedrun.data.federated import FederatedData, Owners
from fedrun.data.prepare.labels import strata
from fedrun.errors import UsageError
from fedrun.support import limits, seeds

# Given client numbers and a mask of the classes with rows left, returns [clients, classes] shares.
Shares = Callable[[np.ndarray, np.ndarray], np.ndarray]

_CONVENTIONS = {
    "prior": "class shares ~ Dir(α·prior) per client",
    "symmetric": "class shares ~ Dir(α·1) per client",
    "per_class": "client shares ~ Dir(α·1) per class",
}


def describe(config: Partition) -> str:
    return {
        "dirichlet": f"dirichlet, α={config.alpha:g}, convention={config.convention} "
        f"({_CONVENTIONS[config.convention]})",
        "pachinko": f"pachinko, α={config.alpha:g} on coarse labels, {config.fine_alpha:g} within",
        "shards": f"shards, {config.shards} per client",
        "classes": f"classes, {config.classes} per client",
    }.get(config.name, config.name)


def partition_rows(
    config: Partition,
    classes: np.ndarray,
    ids: np.ndarray | None,
    coarse: np.ndarray | None,
    seed: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row numbers sorted by client, and the offset at which each client's rows begin.

    `classes` and `ids` give each row's class and client id, and `coarse` each class's coarse label.
    """
    if config.name != "natural":
        ids = _draw_owners(config, classes, coarse, seeds.generator(seed, "partition"))
    elif ids is None:
        raise UsageError(
            "partition=natural needs client ids, and this data has none. "
            "Use partition=dirichlet or iid, or name the ids' column with data.client."
        )
    return np.argsort(ids, kind="stable"), offsets_of(np.unique(ids, return_counts=True)[1])


def _draw_owners(
    config: Partition, classes: np.ndarray, coarse: np.ndarray | None, rng: Generator
) -> np.ndarray:
    rows, clients = len(classes), config.clients
    pieces = clients * (config.shards if config.name == "shards" else 1)
    if pieces > rows:
        each = f" of {config.shards} shards" if pieces > clients else ""
        raise UsageError(
            f"partition.clients={clients:,}{each} need at least {pieces:,} training rows, and "
            f"there are {rows:,}: {pieces - rows:,} too few. Lower partition.clients."
        )
    if config.name == "iid":
        return rng.permutation(rows) % clients

    # Each branch below assigns a client to the rows in this order: by class, then at random.
    order = np.lexsort((rng.random(rows), classes))
    present, counts = np.unique(classes, return_counts=True)
    if config.name in ("dirichlet", "pachinko"):
        description = f"partition.clients={clients:,} with {len(counts):,} classes"
        limits.check_fits(32 * clients * len(counts), description)
    owners = np.empty(rows, np.int64)
    if config.name == "classes":
        owners[order] = _assign_classes(counts, clients, config.classes, rng)
    elif config.name == "shards":
        owners[order] = (rng.permutation(pieces) % clients)[np.arange(rows) * pieces // rows]
    elif config.name == "pachinko":
        if coarse is None:
            raise UsageError("partition=pachinko needs CIFAR-100's coarse labels. Use dirichlet.")
        owners[order] = _take_turns(counts, clients, _pachinko(config, coarse[present], rng), rng)
    elif config.convention == "per_class":
        owners[order] = _split_per_class(counts, clients, config.alpha, rng)
    else:
        prior = counts / rows if config.convention == "prior" else np.ones(len(counts))
        logits = _log_gamma(np.tile(config.alpha * prior, (clients, 1)), rng)
        owners[order] = _take_turns(counts, clients, lambda k, mask: _softmax(logits[k], mask), rng)
    return owners


def _log_gamma(alpha: np.ndarray, rng: Generator) -> np.ndarray:
    """Draw logs of Gamma(α), whose softmax is Dirichlet(α). Plain draws underflow for small α."""
    exponential = rng.exponential(size=alpha.shape)
    return np.log(rng.gamma(alpha + 1)) - exponential / np.maximum(alpha, 1e-300)


def _softmax(logits: np.ndarray, mask: np.ndarray | bool = True) -> np.ndarray:
    """Return each row's softmax over the columns in `mask`. SciPy's softmax is slow to import."""
    logits = np.where(mask, logits, -np.inf)
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def _pachinko(config: Partition, coarse: np.ndarray, rng: Generator) -> Shares:
    """Draw each client's Dirichlet shares of the coarse labels, and of the classes within each."""
    members = coarse == np.unique(coarse)[:, None]  # [coarse labels, classes]
    coarse_logits = _log_gamma(np.full((config.clients, len(members)), config.alpha), rng)
    fine_logits = _log_gamma(np.full((config.clients, len(coarse)), config.fine_alpha), rng)

    def shares(clients: np.ndarray, has_rows: np.ndarray) -> np.ndarray:
        group_has_rows = (members & has_rows).any(1)
        group_shares = _softmax(coarse_logits[clients], group_has_rows)
        result = np.zeros((len(clients), len(coarse)))
        for group in np.flatnonzero(group_has_rows):
            in_group = members[group]
            fine_shares = _softmax(fine_logits[clients][:, in_group], has_rows[in_group])
            result[:, in_group] = group_shares[:, [group]] * fine_shares
        return result

    return shares


def _take_turns(counts: np.ndarray, clients: int, shares: Shares, rng: Generator) -> np.ndarray:
    """Let the clients take turns to draw a row, so that the first ones cannot use up a class."""
    total, left = counts.sum(), counts.copy()
    class_of_turn = np.empty(total, np.int64)
    done = 0
    while done < total:
        draws = rng.random(min(2048, total - done))
        # The draws are valid until one empties a class, which changes the shares. They are used
        # in growing blocks, so that little work is wasted when there are many classes.
        has_rows = left > 0
        used, block_size = 0, 32
        while used < len(draws) and left[has_rows].all():
            block = draws[used : used + block_size]
            ids, inverse = np.unique((done + np.arange(len(block))) % clients, return_inverse=True)
            cumulative = shares(ids, has_rows).cumsum(1)[inverse]
            drawn = (cumulative <= block[:, None] * cumulative[:, -1:]).sum(1)
            emptied = np.flatnonzero(np.bincount(drawn, minlength=len(left)) >= np.maximum(left, 1))
            ends = [np.flatnonzero(drawn == label)[left[label] - 1] + 1 for label in emptied]
            drawn = drawn[: min(ends, default=len(block))]
            class_of_turn[done : done + len(drawn)] = drawn
            left -= np.bincount(drawn, minlength=len(left))
            done += len(drawn)
            used += len(drawn)
            block_size *= 2
    return np.argsort(class_of_turn, kind="stable") % clients


def _assign_classes(counts: np.ndarray, clients: int, each: int, rng: Generator) -> np.ndarray:
    """Give every client `each` classes, and split a class's rows evenly among its clients."""
    slots = rng.permutation(len(counts))[np.arange(clients * each) % len(counts)]
    client_counts = np.bincount(slots, minlength=len(counts))
    if each > len(counts) or ((client_counts == 0) | (client_counts > counts)).any():
        raise UsageError(
            f"partition.clients={clients:,} with partition.classes={each} cannot share out "
            f"{len(counts):,} classes: each class needs a client, and a row for each of its "
            f"clients. The smallest has {counts.min():,} rows."
        )
    by_class = np.split(np.argsort(slots, kind="stable") // each, client_counts.cumsum()[:-1])
    return np.concatenate([np.resize(ids, n) for ids, n in zip(by_class, counts, strict=True)])


def _split_per_class(counts: np.ndarray, clients: int, alpha: float, rng: Generator) -> np.ndarray:
    shares = _softmax(_log_gamma(np.full((len(counts), clients), alpha), rng))
    table = rng.multinomial(counts, shares)  # [classes, clients]
    sizes = table.sum(0)
    largest_first = [(-size, client) for client, size in enumerate(sizes.tolist()) if size]
    heapq.heapify(largest_first)
    for empty in np.flatnonzero(sizes == 0).tolist():  # Each takes a row from the largest client.
        negative_size, largest = largest_first[0]
        heapq.heapreplace(largest_first, (negative_size + 1, largest))
        label = table[:, largest].argmax()
        table[label, largest] -= 1
        table[label, empty] += 1
    return np.repeat(np.tile(np.arange(clients), len(counts)), table.ravel())


def find_owners(data: FederatedData, seed: int) -> Owners:
    """Assign each held-out row to a client. A client keeps the same index in all splits."""
    splits, count = data.loaded_splits, len(data.sizes)
    known = _client_names(splits["train"])[0] if data.natural_clients else map(str, range(count))
    numbers = {name: number for number, name in enumerate(known)}
    owners = {}
    for split in data.held_out:
        rows = splits[split]
        if data.natural_clients and rows.client is not None:
            names, inverse = _client_names(rows)
            # A client without training rows gets the next free number.
            clients = [numbers.setdefault(name, len(numbers)) for name in names]
            owners[split] = np.array(clients)[inverse]
        else:
            owners[split] = _assign_by_label(data, rows, seeds.generator(seed, f"{split} owners"))
    return Owners(list(numbers), np.pad(data.sizes, (0, len(numbers) - count)), owners)


def _client_names(rows: Examples) -> tuple[list[str], np.ndarray]:
    """Return the names of the clients that occur in the rows, and each row's index among them."""
    ids, inverse = np.unique(np.asarray(rows.client), return_inverse=True)
    return [rows.client_names[k] if rows.client_names else str(k) for k in ids], inverse


def _assign_by_label(data: FederatedData, rows: Examples, rng: Generator) -> np.ndarray:
    """Share each class's rows among the clients in proportion to their training rows of it."""
    ys = [data.loaded_splits["train"].y[data.indices], rows.y]
    y = sparse.vstack(ys) if sparse.issparse(rows.y) else np.concatenate(ys)
    train_labels, held_out_labels = np.split(strata(y, data.task), [data.offsets[-1]])
    train_owners = np.repeat(np.arange(len(data.sizes)), data.sizes)
    owners = np.empty(len(rows), np.int64)
    for label in np.unique(held_out_labels):
        members = rng.permutation(np.flatnonzero(held_out_labels == label))
        pool = train_owners[train_labels == label] if label in train_labels else train_owners
        picks = (np.arange(len(members)) * len(pool) + rng.integers(len(pool))) // len(members)
        owners[members] = pool[picks]
    return owners
