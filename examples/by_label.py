"""A partition in which each client has one stretch of the rows, once they are sorted by label."""

import numpy as np


def stretches(labels: np.ndarray, clients: int) -> list[np.ndarray]:
    return np.array_split(np.argsort(labels, kind="stable"), clients)
