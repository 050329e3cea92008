"""The graphs on which clients gossip. Each is a symmetric matrix that is true for an edge."""

import csv
from unicodedata import normalize

import numpy as np
from scipy.sparse.csgraph import connected_components

from fedrun import Setup, UsageError

_SEPARATORS = ",;\t "  # The first of these that a line holds separates its names.


def make_graph(topology: str, setup: Setup) -> np.ndarray:
    count = len(setup.clients)
    if topology == "complete":
        return ~np.eye(count, dtype=bool)
    if topology == "ring":
        edges = _ring(np.arange(count))
    elif topology == "random":  # Two rings in random orders are connected, and mix quickly.
        rng = np.random.default_rng(setup.settings.seed)
        edges = _ring(rng.permutation(count)) + _ring(rng.permutation(count))
    else:
        edges = _read_edges(topology, setup)
    graph = np.zeros((count, count), bool)
    for one, other in edges:
        graph[one, other] = graph[other, one] = one != other
    return graph


def count_parts(graph: np.ndarray) -> int:
    return int(connected_components(graph, return_labels=False))


def _ring(order: np.ndarray) -> list[tuple[int, int]]:
    return list(zip(order, np.roll(order, 1), strict=True))


def _read_edges(path: str, setup: Setup) -> list[tuple[int, int]]:
    """Read a line for each edge, with the names of its two clients."""
    where = f"algo.topology={path}"
    try:
        text = setup.read_text(path)
    except UsageError as error:
        raise UsageError(f"{error} algo.topology is ring, random, complete or a file.") from None
    numbers = {normalize("NFC", name): number for number, name in enumerate(setup.clients)}
    edges = []
    for line_number, line in enumerate(normalize("NFC", text).splitlines(), 1):
        if not line.strip(_SEPARATORS) or line.lstrip().startswith("#"):
            continue
        separator = next((mark for mark in _SEPARATORS if mark in line.strip()), " ")
        [cells] = csv.reader([line], delimiter=separator, skipinitialspace=separator != " ")
        names = [cell.strip() for cell in cells if cell.strip()]
        if len(names) != 2 or not numbers.keys() >= set(names):
            raise UsageError(
                f"{where}: line {line_number} is '{line[:60]}'. Each line needs the names of two "
                f"clients, with a comma between. The clients: {', '.join(setup.clients[:20])}."
            )
        edges.append((numbers[names[0]], numbers[names[1]]))
    if not edges:
        raise UsageError(f"{where} lists no edge.")
    return edges
