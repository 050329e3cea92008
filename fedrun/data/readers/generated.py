"""Generate synthetic data from the seed."""

import numpy as np
from scipy import sparse

from fedrun.config.schema import Data
from fedrun.data.clients.limits import limit_client_sizes
from fedrun.data.examples import Examples, LazyExamples, Matrix, Source, offsets_of
from fedrun.support import limits, seeds

_WORDS, _TAGS, _FAVOURITES = 20, 3, 5  # per row, per row, per client
_HELD_OUT_CLIENTS = 200


def least_squares(config: Data, seed: int) -> Source:
    """Generate linear regression clients that differ in their true weights and input covariance."""
    size = config.dimensions
    values = config.clients * (config.rows * (size + 2) * 6 + size**2)  # of two splits, with copies
    limits.check_fits(8 * values, "data.clients, data.rows and data.dimensions")
    train: list[tuple[np.ndarray, np.ndarray]] = []
    test: list[tuple[np.ndarray, np.ndarray]] = []
    for client in range(config.clients):
        rng = seeds.generator(seed, "least squares", client=client)
        if size == 2 and client < 2:  # These two clients imitate the figure in FedPA's paper.
            angle, truth = [(0.4, np.array([-4.0, 2.0])), (1.5, np.array([4.0, 4.0]))][client]
            axes = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        else:
            axes, truth = np.linalg.qr(rng.normal(size=(size, size)))[0], rng.normal(0, 4, size)
        for split in (train, test):
            x = rng.normal(size=(config.rows, size)) * np.linspace(1.5, 0.6, size) @ axes
            split.append((x, x @ truth[:, None] + rng.normal(0, config.noise, (config.rows, 1))))
    owner = np.repeat(np.arange(config.clients), config.rows)

    def join(split: list[tuple[np.ndarray, np.ndarray]]) -> Examples:
        return Examples(np.vstack([x for x, _ in split]), np.vstack([y for _, y in split]), owner)

    splits = join(train), join(test)
    return Source("regression", None, *splits, identity="generated", remark="synthetic")


def synthetic_tags(config: Data, seed: int) -> Source:
    """Imitate Stack Overflow: clients differ in size and topic, and words follow Zipf's law."""
    limits.check_fits(48 * config.clients, f"data.clients={config.clients:,}")
    weights = config.max_words * config.max_tags
    limits.check_fits(max(4 * weights, 100 * config.max_tags), "data.max_words and data.max_tags")

    def split(name: str, clients: int) -> LazyExamples:
        # The sizes are log-normal, with Stack Overflow's mean of 397 examples and a long tail.
        drawn = seeds.generator(seed, f"{name} sizes").lognormal(4.77, 1.56, clients)
        sizes = limit_client_sizes(config, np.ceil(drawn).astype(np.int64))
        ids = np.flatnonzero(sizes)

        def read(client: int, rows: np.ndarray) -> tuple[Matrix, Matrix]:
            rng = seeds.generator(seed, f"{name} questions", client=int(ids[client]))
            return _generate_questions(rng, rows, config.max_words, config.max_tags)

        return LazyExamples(offsets_of(sizes[ids]), read)

    tags = [f"tag{number}" for number in range(config.max_tags)]
    train, test = split("train", config.clients), split("test", _HELD_OUT_CLIENTS)
    val = split("val", _HELD_OUT_CLIENTS) if config.val_fraction else None
    return Source("multilabel", tags, train, test, val, identity="generated", remark="synthetic")


def _generate_questions(
    rng: np.random.Generator, rows: np.ndarray, words: int, tags: int
) -> tuple[Matrix, Matrix]:
    favourites = _zipf(rng.random(_FAVOURITES), tags)
    # Each example has its own row of draws, so it does not depend on which others are read.
    draws = rng.random((rows.max() + 1, 2 * _TAGS + _WORDS))[rows]
    coin, pick, rank = np.split(draws, [_TAGS, 2 * _TAGS], axis=1)
    tag = np.where(coin < 0.7, favourites[(pick * _FAVOURITES).astype(int)], _zipf(pick, tags))
    word = _zipf(rank, words)
    # Three words per tag come from that tag's own stretch of the vocabulary.
    topical = 3 * _TAGS
    word[:, :topical] = (np.tile(tag, 3) * 19 + 100 + _zipf(rank[:, :topical], 30)) % words
    return _counts(word, words) / _WORDS, _counts(tag, tags).sign()


def _zipf(uniform: np.ndarray, count: int) -> np.ndarray:
    """Turn uniform draws into integers k < `count`, with P(k) roughly proportional to 1/(k + 1)."""
    return np.minimum(((count + 1) ** uniform).astype(np.int32) - 1, count - 1)


def _counts(items: np.ndarray, columns: int) -> Matrix:
    ends = np.arange(0, items.size + 1, items.shape[1], dtype=np.int32)
    counts = sparse.csr_array((np.ones(items.size), items.ravel(), ends), (len(items), columns))
    counts.sum_duplicates()
    return counts
