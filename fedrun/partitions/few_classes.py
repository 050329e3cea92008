"""Partitions that give each client only a few classes."""

import numpy as np
from numpy.random import Generator

from fedrun import Division
from fedrun.errors import UsageError
from fedrun.partitions.drawing import check_enough_rows, rank_by_class


def by_shards(labels: np.ndarray, clients: int, shards: int, rng: Generator) -> Division:
    check_enough_rows(len(labels), clients, shards)
    shard_of_row = rank_by_class(labels, rng) * (clients * shards) // len(labels)
    owners = rng.permutation(clients * shards) % clients
    return Division(owners[shard_of_row], f"{shards} per client")


def by_classes(labels: np.ndarray, clients: int, classes: int, rng: Generator) -> Division:
    check_enough_rows(len(labels), clients)
    ranks, counts = rank_by_class(labels, rng), np.unique(labels, return_counts=True)[1]
    return Division(_assign_classes(counts, clients, classes, rng)[ranks], f"{classes} per client")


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
