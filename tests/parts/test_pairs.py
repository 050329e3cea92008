"""Any two built-in parts work together, unless privacy rules the pair out."""

import itertools
import random

import pytest
from every_path import assert_same_on_every_path
from support import engine_of

from fedrun import UsageError
from fedrun.config import catalog

COMMON = (
    "precision=fp64 partition.convention=per_class partition.clients=9 cohort=6 rounds=4 "
    "data.train_size=150 algo.burn_in_rounds=1 client.epochs=2 model=mlp model.width=4 "
    "participation.dropout=0.2 participation.stragglers=0.3 participation.concurrency=7 "
    "attack.share=0.3 compress.fraction=0.2 privacy.noise=0.3 privacy.adaptive=true eval.every=4"
)
SENDS_NOTHING = {"custom", "local", "centralized"}
OPTIONS = [
    [f"{group}={name}" for name in catalog.built_in(group) if name not in SENDS_NOTHING]
    for group in ("algo", "participation", "compress", "attack", "aggregate", "privacy")
]
NOT_PRIVATE = [
    *("algo=scaffold", "algo=fednova", "algo=fedep", "algo=fedsep"),
    *("participation=uniform", "participation=fedbuff"),
    *("attack=alie", "attack=ipm", "aggregate=median", "aggregate=trimmed_mean"),
    *("aggregate=krum", "aggregate=geometric_median"),
]


def covering():
    """Few runs, in which every allowed pair occurs."""
    runs = [
        set(itertools.combinations(run, 2))
        for run in itertools.product(*OPTIONS)
        if "privacy=gaussian" not in run or not set(run) & set(NOT_PRIVATE)
    ]
    random.Random(0).shuffle(runs)
    left = set().union(*runs)
    while left:
        best = max(runs, key=lambda pairs: len(pairs & left))
        left -= best
        yield " ".join(sorted({part for pair in best for part in pair}))


def test_each_allowed_pair_is_the_same_batched_alone_on_two_ranks_and_resumed():
    assert_same_on_every_path([f"{COMMON} {parts}" for parts in covering()])


@pytest.mark.parametrize("part", NOT_PRIVATE)
def test_the_other_pairs_are_refused(part):
    with (
        pytest.raises(UsageError, match=r"privacy"),
        engine_of(f"{COMMON} privacy=gaussian {part}"),
    ):
        pass
