"""What several partitions share: Dirichlet draws, and dealing out the rows of each class."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from fedrun.errors import UsageError
from fedrun.support import limits

# Given client numbers and a mask of the classes with rows left, returns [clients, classes] shares.
Shares = Callable[[np.ndarray, np.ndarray], np.ndarray]


def check_enough_rows(rows: int, clients: int, shards: int = 1) -> None:
    needed = clients * shards
    if needed > rows:
        each = f" of {shards} shards" if shards > 1 else ""
        raise UsageError(
            f"partition.clients={clients:,}{each} need at least {needed:,} training rows, and "
            f"there are {rows:,}: {needed - rows:,} too few. Lower partition.clients."
        )


def check_shares_fit(clients: int, classes: int) -> None:
    description = f"partition.clients={clients:,} with {classes:,} classes"
    limits.check_fits(32 * clients * classes, description)


def rank_by_class(labels: np.ndarray, rng: Generator) -> np.ndarray:
    """Return each row's position once the rows are shuffled and then sorted by class."""
    return np.argsort(np.lexsort((rng.random(len(labels)), labels)))


def log_gamma(alpha: np.ndarray, rng: Generator) -> np.ndarray:
    """Draw logs of Gamma(α), whose softmax is Dirichlet(α). Plain draws underflow for small α."""
    exponential = rng.exponential(size=alpha.shape)
    return np.log(rng.gamma(alpha + 1)) - exponential / np.maximum(alpha, 1e-300)


def softmax(logits: np.ndarray, mask: np.ndarray | bool = True) -> np.ndarray:
    """Return each row's softmax over the columns in `mask`. SciPy's softmax is slow to import."""
    logits = np.where(mask, logits, -np.inf)
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def take_turns(counts: np.ndarray, clients: int, shares: Shares, rng: Generator) -> np.ndarray:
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
