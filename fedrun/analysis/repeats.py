"""Count the held-out rows that also occur in training, which make a score too good."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fedrun.data.examples import Examples, Matrix
from fedrun.data.federated import FederatedData


class Repeats(NamedTuple):
    rows: int  # in the split
    same_inputs: int  # rows whose inputs a training row has
    same_targets: int  # those of them whose target that row has too


def count_repeats(data: FederatedData) -> dict[str, Repeats] | None:
    """Return the counts by split, or None if the rows are not in memory."""
    if data.items or not isinstance(data.train, Examples):
        return None
    examples = set(zip(_hashes(data.train.x), _hashes(data.train.y), strict=True))
    inputs = {x for x, _ in examples}
    counts = {}
    for name in data.held_out:
        rows = data.loaded_splits[name]
        held = list(zip(_hashes(rows.x), _hashes(rows.y), strict=True))
        same_inputs = sum(x in inputs for x, _ in held)
        counts[name] = Repeats(len(rows), same_inputs, sum(row in examples for row in held))
    return counts


def _hashes(rows: Matrix) -> Iterator[int]:
    if not sparse.issparse(rows):
        return (hash(np.asarray(row + 0).tobytes()) for row in rows)  # Adding 0 turns -0.0 into 0.
    rows = rows.sorted_indices()
    spans = map(slice, rows.indptr[:-1], rows.indptr[1:])
    return (hash((*rows.indices[span].tolist(), rows.data[span].tobytes())) for span in spans)
