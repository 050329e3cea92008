"""Dealing training rows to clients. Each row is used exactly once, and no client is empty."""

import heapq
from collections.abc import Callable

import numpy as np

from fedrun.config.schema import Partition
from fedrun.data.examples import offsets_of
from fedrun.errors import UsageError
from fedrun.support import seeds
from fedrun.support.limits import check_fits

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


def deal(
    config: Partition,
    classes: np.ndarray,
    ids: np.ndarray | None,
    coarse: np.ndarray | None,
    seed: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The rows client after client, and the clients' offsets."""
    if config.name != "natural":
        ids = _owners(config, classes, coarse, seeds.generator(seed, "partition"))
    elif ids is None:
        raise UsageError(
            "partition=natural needs client ids, and this data has none. "
            "Use partition=dirichlet or iid, or name the ids' column with data.client."
        )
    return np.argsort(ids, kind="stable"), offsets_of(np.unique(ids, return_counts=True)[1])


def _owners(
    config: Partition, classes: np.ndarray, coarse: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    """The client of each row, given each row's class."""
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

    # The branches below give the owners of the rows in this order.
    by_class = np.lexsort((rng.random(rows), classes))
    present, counts = np.unique(classes, return_counts=True)
    if config.name in ("dirichlet", "pachinko"):
        what = f"partition.clients={clients:,} with {len(counts):,} classes"
        check_fits(32 * clients * len(counts), what)
    if config.name == "classes":
        dealt = _by_classes(counts, clients, config.classes, rng)
    elif config.name == "shards":
        dealt = (rng.permutation(pieces) % clients)[np.arange(rows) * pieces // rows]
    elif config.name == "pachinko":
        if coarse is None:
            raise UsageError("partition=pachinko needs CIFAR-100's coarse labels. Use dirichlet.")
        dealt = _in_turns(counts, clients, _pachinko(config, coarse[present], rng), rng)
    elif config.convention == "per_class":
        dealt = _per_class(counts, clients, config.alpha, rng)
    else:
        prior = counts / rows if config.convention == "prior" else np.ones(len(counts))
        logits = _log_gamma(np.tile(config.alpha * prior, (clients, 1)), rng)
        dealt = _in_turns(counts, clients, lambda who, left: _shares(logits[who], left), rng)
    owner = np.empty(rows, np.int64)
    owner[by_class] = dealt
    return owner


Shares = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (clients, classes left) to their shares


def _log_gamma(alpha: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Logs of Gamma(α) draws, whose softmax is Dirichlet. The draws underflow for small α."""
    exponential = rng.exponential(size=alpha.shape)
    return np.log(rng.gamma(alpha + 1)) - exponential / np.maximum(alpha, 1e-300)


def _shares(logits: np.ndarray, left: np.ndarray) -> np.ndarray:
    return _softmax(np.where(left, logits, -np.inf))


def _softmax(logits: np.ndarray) -> np.ndarray:
    """SciPy's is a tenth of a short run to import."""
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def _pachinko(config: Partition, coarse: np.ndarray, rng: np.random.Generator) -> Shares:
    members = coarse == np.unique(coarse)[:, None]
    outer = _log_gamma(np.full((config.clients, len(members)), config.alpha), rng)
    inner = _log_gamma(np.full((config.clients, len(coarse)), config.fine_alpha), rng)

    def shares(who: np.ndarray, left: np.ndarray) -> np.ndarray:
        open_groups = (members & left).any(1)
        groups = _shares(outer[who], open_groups)
        result = np.zeros((len(who), len(coarse)))
        for group in np.flatnonzero(open_groups):
            own = members[group]
            result[:, own] = groups[:, [group]] * _shares(inner[who][:, own], left[own])
        return result

    return shares


def _in_turns(
    counts: np.ndarray, clients: int, shares: Shares, rng: np.random.Generator
) -> np.ndarray:
    """Clients take one row each in turn, so that classes run out for all of them alike."""
    total, left = counts.sum(), counts.copy()
    taken = np.empty(total, np.int64)
    done = 0
    while done < total:
        draws = rng.random(min(2048, total - done))
        # Draws hold up to the first that empties a class; later ones must renormalise. They are
        # used in growing blocks, so that little is computed in vain where classes are many.
        is_open, block, used = left > 0, 32, 0
        while used < len(draws) and left[is_open].all():
            own = draws[used : used + block]
            who, turn = np.unique((done + np.arange(len(own))) % clients, return_inverse=True)
            limits = shares(who, is_open).cumsum(1)[turn]
            wanted = (limits <= own[:, None] * limits[:, -1:]).sum(1)
            emptied = np.flatnonzero(
                np.bincount(wanted, minlength=len(left)) >= np.maximum(left, 1)
            )
            ends = [np.flatnonzero(wanted == c)[left[c] - 1] + 1 for c in emptied]
            wanted = wanted[: min(ends, default=len(own))]
            taken[done : done + len(wanted)] = wanted
            left -= np.bincount(wanted, minlength=len(left))
            done, used, block = done + len(wanted), used + len(wanted), 2 * block
    return np.argsort(taken, kind="stable") % clients


def _by_classes(
    counts: np.ndarray, clients: int, each: int, rng: np.random.Generator
) -> np.ndarray:
    """Classes go round the clients in a random order, and are split evenly among their holders."""
    holds = rng.permutation(len(counts))[np.arange(clients * each) % len(counts)]
    holder_counts = np.bincount(holds, minlength=len(counts))
    if each > len(counts) or ((holder_counts == 0) | (holder_counts > counts)).any():
        raise UsageError(
            f"partition.clients={clients:,} with partition.classes={each} cannot share out "
            f"{len(counts):,} classes: each class needs a client, and a row for each of its "
            f"clients. The smallest has {counts.min():,} rows."
        )
    holders = np.split(np.argsort(holds, kind="stable") // each, holder_counts.cumsum()[:-1])
    return np.concatenate(
        [np.resize(own, count) for own, count in zip(holders, counts, strict=True)]
    )


def _per_class(
    counts: np.ndarray, clients: int, alpha: float, rng: np.random.Generator
) -> np.ndarray:
    shares = _softmax(_log_gamma(np.full((len(counts), clients), alpha), rng))
    table = rng.multinomial(counts, shares)  # [classes, clients]
    sizes = table.sum(0)
    largest_first = [(-size, client) for client, size in enumerate(sizes.tolist()) if size]
    heapq.heapify(largest_first)
    for empty in np.flatnonzero(sizes == 0).tolist():  # Each takes a row from the largest client.
        size, giver = largest_first[0]
        heapq.heapreplace(largest_first, (size + 1, giver))
        commonest = table[:, giver].argmax()
        table[commonest, giver] -= 1
        table[commonest, empty] += 1
    return np.repeat(np.tile(np.arange(clients), len(counts)), table.ravel())
