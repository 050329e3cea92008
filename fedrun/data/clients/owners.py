"""Whose each held-out row is, so that a client has one identity in all the splits."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fedrun.data.examples import Examples, Owners
from fedrun.data.prepare.labels import strata
from fedrun.support import seeds


@dataclass(frozen=True)
class Dealt:
    """The training rows, client after client."""

    train: Examples
    indices: np.ndarray
    offsets: np.ndarray
    is_natural: bool


def owners_of(
    dealt: Dealt, held_out: dict[str, Examples], names: dict[str, list[str]], task: str, seed: int
) -> Owners:
    """`names` go by split and by that split's client numbers."""

    def names_in(split: str, rows: Examples) -> tuple[list[str], np.ndarray]:
        present, places = np.unique(np.asarray(rows.client), return_inverse=True)
        return [names[split][own] if split in names else str(own) for own in present], places

    sizes = np.diff(dealt.offsets)
    trained = names_in("train", dealt.train)[0] if dealt.is_natural else map(str, range(len(sizes)))
    numbers = {name: number for number, name in enumerate(trained)}
    of_rows = {}
    for split, rows in held_out.items():
        if dealt.is_natural and rows.client is not None:
            own, places = names_in(split, rows)
            of_rows[split] = np.array([numbers.setdefault(n, len(numbers)) for n in own])[places]
        else:
            rng = seeds.generator(seed, f"{split} owners")
            of_rows[split] = _by_label_mix(dealt, rows, task, rng)
    return Owners(list(numbers), np.pad(sizes, (0, len(numbers) - len(sizes))), of_rows)


def _by_label_mix(dealt: Dealt, rows: Examples, task: str, rng: np.random.Generator) -> np.ndarray:
    """Each class's rows go to the clients in the shares in which they train on that class."""
    ys = [dealt.train.y[dealt.indices], rows.y]
    both = strata(sparse.vstack(ys) if sparse.issparse(rows.y) else np.concatenate(ys), task)
    trained, held = np.split(both, [len(dealt.indices)])
    trainer = np.repeat(np.arange(len(dealt.offsets) - 1), np.diff(dealt.offsets))
    owner = np.empty(len(rows), np.int64)
    for label in np.unique(held):
        own = rng.permutation(np.flatnonzero(held == label))
        takers = trainer[trained == label] if label in trained else trainer
        places = (np.arange(len(own)) * len(takers) + rng.integers(len(takers))) // len(own)
        owner[own] = takers[places]
    return owner
