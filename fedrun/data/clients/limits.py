"""Apply data.min_client_size and data.max_client_size."""

import numpy as np

from fedrun.config.schema import Data
from fedrun.errors import UsageError


def limit_client_sizes(config: Data, sizes: np.ndarray) -> np.ndarray:
    """Return the sizes after data.min_client_size and data.max_client_size; 0 if dropped."""
    if sizes.max() < config.min_client_size:
        raise UsageError(
            f"data.min_client_size={config.min_client_size:,} drops every client: the largest "
            f"has {sizes.max():,} examples."
        )
    kept = np.where(sizes >= config.min_client_size, sizes, 0)
    return np.minimum(kept, config.max_client_size or sizes.max())


def rows_within_limits(config: Data, client: np.ndarray) -> np.ndarray:
    sizes = np.bincount(client)
    order = np.argsort(client, kind="stable")
    position = np.empty_like(order)
    position[order] = np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return np.flatnonzero(position < limit_client_sizes(config, sizes)[client])
