"""Partitions that do not look at the labels."""

import numpy as np
from numpy.random import Generator

from fedrun import Division
from fedrun.errors import UsageError
from fedrun.partitions.drawing import check_enough_rows, log_gamma, softmax


def natural(ids: np.ndarray | None) -> np.ndarray:
    if ids is None:
        raise UsageError(
            "partition=natural needs client ids, and this data has none. "
            "Use partition=dirichlet or iid, or name the ids' column with data.client."
        )
    return ids


def iid(labels: np.ndarray, clients: int, rng: Generator) -> np.ndarray:
    check_enough_rows(len(labels), clients)
    return rng.permutation(len(labels)) % clients


def quantity(labels: np.ndarray, clients: int, alpha: float, rng: Generator) -> Division:
    """Give each client one row, and a share of the others that is drawn from Dir(α)."""
    check_enough_rows(len(labels), clients)
    [shares] = softmax(log_gamma(np.full((1, clients), alpha), rng))
    sizes = 1 + rng.multinomial(len(labels) - clients, shares)
    owners = rng.permutation(np.repeat(np.arange(clients), sizes))
    return Division(owners, f"α={alpha:g} (clients' sizes ~ Dir(α·1))")
