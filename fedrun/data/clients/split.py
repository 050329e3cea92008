"""Choose which rows are kept, and which of them are held out from training."""

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.examples import Examples, rows_by_client
from fedrun.errors import UsageError
from fedrun.support import seeds


def split_rows(
    config: Data, examples: Examples, classes: np.ndarray, needs_test: bool, seed: int
) -> dict[str, np.ndarray]:
    """Return the row numbers of "train", and of any "public", "test" or "val" split made here."""
    client = examples.client
    if client is None:
        if config.split_by == "client" or config.min_client_size > 1 or config.max_client_size:
            raise UsageError(
                "data.split_by=client, data.min_client_size and data.max_client_size need client "
                "ids, and this data has none. For a table or text, name them with data.client."
            )
        rows = np.arange(len(examples))
    else:
        rows = _rows_within_limits(config, client)

    is_protected = config.protect is True and client is not None
    if is_protected and config.train_size is not None:
        raise UsageError(
            "data.train_size lets one client's rows crowd out another's, which privacy does not "
            "allow. Use data.max_client_size."
        )
    by_client = config.split_by == "client"
    if config.split_by == "auto":
        by_client = config.traits.holds_out_clients or is_protected
    parts = {}
    fractions = {
        "public": config.public_fraction,
        "test": config.test_fraction if needs_test else 0,
        "val": config.val_fraction,
    }
    for name, fraction in fractions.items():
        if not fraction:
            continue
        rng = seeds.generator(seed, f"{name} split")
        if client is not None and (by_client or name == "public"):
            ids = np.unique(client[rows])
            held = np.isin(client[rows], rng.permutation(ids)[: max(1, round(fraction * len(ids)))])
        elif client is not None and is_protected:
            held = _mask_per_client(client[rows], fraction, seed, f"{name} split")
        else:
            held = _stratified_mask(classes[rows], max(1, round(fraction * len(rows))), rng)
        parts[name], rows = rows[held], rows[~held]
        if not len(rows):
            raise UsageError(
                f"data.{name}_fraction={fraction:g} leaves nothing to train on. "
                "Lower it, or hold out rows with data.split_by=row."
            )

    if config.train_size is not None:
        if config.train_size > len(rows):
            raise UsageError(
                f"data.train_size={config.train_size:,} exceeds the {len(rows):,} training rows."
            )
        rng = seeds.generator(seed, "subset")
        rows = rows[_stratified_mask(classes[rows], config.train_size, rng)]
    return {"train": rows, **parts}


def limit_client_sizes(config: Data, sizes: np.ndarray) -> np.ndarray:
    """Return the sizes after data.min_client_size and data.max_client_size; 0 if dropped."""
    if sizes.max() < config.min_client_size:
        raise UsageError(
            f"data.min_client_size={config.min_client_size:,} drops every client: the largest "
            f"has {sizes.max():,} examples."
        )
    kept = np.where(sizes >= config.min_client_size, sizes, 0)
    return np.minimum(kept, config.max_client_size or sizes.max())


def _rows_within_limits(config: Data, client: np.ndarray) -> np.ndarray:
    sizes = np.bincount(client)
    order = np.argsort(client, kind="stable")
    position = np.empty_like(order)
    position[order] = np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return np.flatnonzero(position < limit_client_sizes(config, sizes)[client])


def _mask_per_client(client: np.ndarray, fraction: float, seed: int, purpose: str) -> np.ndarray:
    """Mark a share of each client's rows, independently of other clients, but never all of them."""
    mask = np.zeros(len(client), bool)
    for number, rows in rows_by_client(client).items():
        rng = seeds.generator(seed, purpose, client=number)
        count = min(len(rows) - 1, int(fraction * len(rows) + rng.random()))
        mask[rng.permutation(rows)[:count]] = True
    if not mask.any():
        raise UsageError("No client has a row to spare.", {"data.split_by": "client"})
    return mask


def _stratified_mask(classes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Mark `count` rows, evenly spaced through the rows after shuffling and sorting by class."""
    order = np.lexsort((rng.random(len(classes)), classes))
    mask = np.zeros(len(classes), bool)
    mask[order[(np.arange(count) * len(classes) + rng.integers(len(classes))) // count]] = True
    return mask
