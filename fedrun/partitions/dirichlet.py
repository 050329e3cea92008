"""Label skew from a Dirichlet distribution, in each of the three published meanings of α."""

import heapq

import numpy as np
from numpy.random import Generator

from fedrun import Division
from fedrun.errors import UsageError
from fedrun.partitions import drawing
from fedrun.partitions.drawing import log_gamma, softmax
from fedrun.support import console

_MEANINGS = {
    "prior": "class shares ~ Dir(α·prior) per client",
    "symmetric": "class shares ~ Dir(α·1) per client",
    "per_class": "client shares ~ Dir(α·1) per class",
}
_MIN_CAPPED_ROWS = 10  # NIID-Bench draws again until every client has this many rows.
_MAX_CAPPED_SHARES = 2e7  # After drawing this many shares in vain, the search is given up.


def dirichlet(
    labels: np.ndarray, clients: int, alpha: float, convention: str, capped: bool, rng: Generator
) -> Division:
    if capped and convention != "per_class":
        raise UsageError(
            f"partition.capped limits clients of unequal size, and with convention={convention} "
            "all have the same size.",
            {"partition.convention": "per_class"},
        )
    drawing.check_enough_rows(len(labels), clients)
    ranks, counts = drawing.rank_by_class(labels, rng), np.unique(labels, return_counts=True)[1]
    drawing.check_shares_fit(clients, len(counts))
    if convention == "per_class":
        draw = _draw_capped_counts if capped else _draw_counts
        table = _fill_empty_clients(draw(counts, clients, alpha, rng))
        owners = np.repeat(np.tile(np.arange(clients), len(counts)), table.ravel())
    else:
        prior = counts / len(labels) if convention == "prior" else np.ones(len(counts))
        logits = log_gamma(np.tile(alpha * prior, (clients, 1)), rng)
        owners = drawing.take_turns(counts, clients, lambda k, mask: softmax(logits[k], mask), rng)
    remark = f"α={alpha:g}, convention={convention} ({_MEANINGS[convention]})"
    return Division(owners[ranks], f"{remark}, capped" if capped else remark)


def _draw_counts(counts: np.ndarray, clients: int, alpha: float, rng: Generator) -> np.ndarray:
    """Return how many rows of each class go to each client, as [classes, clients]."""
    return rng.multinomial(counts, softmax(log_gamma(np.full((len(counts), clients), alpha), rng)))


def _draw_capped_counts(
    counts: np.ndarray, clients: int, alpha: float, rng: Generator
) -> np.ndarray:
    """Deal the classes in order, passing over each client that has its equal share of all rows."""
    equal_share = counts.sum() / clients
    table = np.zeros((len(counts), clients), np.int64)
    tries = int(_MAX_CAPPED_SHARES / (len(counts) * max(clients, 200)))
    for _ in range(max(tries, 1) if equal_share >= _MIN_CAPPED_ROWS else 1):
        sizes = np.zeros(clients, np.int64)
        for label, logits in enumerate(log_gamma(np.full(table.shape, alpha), rng)):
            [shares] = softmax(logits[None], sizes < equal_share)
            cumulative = shares.cumsum()
            ends = (cumulative / cumulative[-1] * counts[label]).astype(np.int64)
            table[label] = np.diff(ends, prepend=0)
            sizes += table[label]
        if sizes.min() >= _MIN_CAPPED_ROWS:
            return table
    console.warn(
        f"partition.capped found no draw that gives every client {_MIN_CAPPED_ROWS} rows, as "
        "NIID-Bench demands, so some have fewer. Raise partition.alpha or lower partition.clients."
    )
    return table


def _fill_empty_clients(table: np.ndarray) -> np.ndarray:
    """Give each client that drew nothing one row from the largest client."""
    sizes = table.sum(0)
    largest_first = [(-size, client) for client, size in enumerate(sizes.tolist()) if size]
    heapq.heapify(largest_first)
    for empty in np.flatnonzero(sizes == 0).tolist():
        negative_size, largest = largest_first[0]
        heapq.heapreplace(largest_first, (negative_size + 1, largest))
        label = table[:, largest].argmax()
        table[label, largest] -= 1
        table[label, empty] += 1
    return table
