"""Any two built-in parts work together, unless the pair has no sound meaning and is refused."""

import itertools
import random

import pytest
from every_path import assert_same_on_every_path
from support import NEEDED, NOT_FOR_PRIVATE_CLIENTS, engine_of, slow, typed

from fedrun import UsageError
from fedrun.config import catalog

COMMON = (
    "precision=fp64 partition.convention=per_class partition.clients=9 cohort=6 rounds=4 "
    "data.train_size=150 algo.burn_in_rounds=1 client.epochs=2 "
    "participation.dropout=0.2 participation.stragglers=0.3 participation.concurrency=7 "
    "attack.share=0.3 compress.fraction=0.2 privacy.noise=0.3 privacy.adaptive=true eval.every=4"
)
SENDS_NOTHING = {"custom", "local", "centralized"}
OPTIONS = [
    [f"{group}={name}" for name in catalog.built_in(group) if name not in SENDS_NOTHING]
    for group in ("algo", "participation", "compress", "attack", "aggregate", "privacy")
]


def pairs(group, names, other_group, other_names):
    one, other = names.split(), other_names.split()
    return {frozenset([f"{group}={a}", f"{other_group}={b}"]) for a in one for b in other}


ROBUST = "median trimmed_mean krum multi_krum geometric_median centered_clipping fltrust"
SENDS_MORE = "scaffold fednova fedexp qfedavg"
BYPASSES_THE_MEAN = "ifca heterofl feddf gossip laplace"
REFUSED = set().union(
    pairs("privacy", "gaussian", "algo", " ".join(NOT_FOR_PRIVATE_CLIENTS)),
    pairs("privacy", "gaussian", "participation", "uniform fedbuff power_of_choice"),
    pairs("privacy", "gaussian", "attack", "alie ipm"),
    pairs("privacy", "gaussian", "aggregate", ROBUST),
    pairs("privacy", "dpsgd", "algo", "fedsam perfedavg pfedme fedproto ifca fedlc qfedavg"),
    pairs("privacy", "dpsgd", "algo", "laplace"),
    pairs("privacy", "dpsgd", "participation", "power_of_choice"),
    pairs("aggregate", ROBUST, "algo", f"{BYPASSES_THE_MEAN} fedproto"),
    pairs("aggregate", "fltrust", "algo", f"{SENDS_MORE} fedper fedrep fedsa_lora"),
    pairs("compress", "topk qsgd", "algo", "gossip fedproto heterofl fedexp"),
    pairs("attack", "sign_flip noise alie ipm backdoor", "algo", "fedproto"),
    pairs("participation", "fedbuff", "algo", "gossip"),
)
ALLOWED = {
    frozenset(pair)
    for one, other in itertools.combinations(OPTIONS, 2)
    for pair in itertools.product(one, other)
} - REFUSED


def pairs_in(parts):
    return set(map(frozenset, itertools.combinations(parts, 2)))


def line_of(parts):
    lora = typed(NEEDED["fedsa_lora"]) if "algo=fedsa_lora" in parts else "model=mlp model.width=4"
    return f"{COMMON} {lora} {' '.join(sorted(parts))}"


def covering(wanted):
    """Return a few runs without a refused pair, among which each wanted set of parts occurs."""
    rng, left, runs = random.Random(0), sorted(wanted, key=sorted), []
    while left:
        choices = [[*(left[0] & set(options))] or options for options in OPTIONS]
        tries = ([rng.choice(options) for options in choices] for _ in itertools.count())
        allowed = itertools.islice((run for run in tries if pairs_in(run) <= ALLOWED), 60)
        runs.append(max(map(set, allowed), key=lambda run: sum(map(run.issuperset, left))))
        left = [parts for parts in left if not parts <= runs[-1]]
    return runs


EACH_PART = {frozenset([part]) for options in OPTIONS for part in options}


@pytest.mark.slow
@pytest.mark.parametrize("wanted", [EACH_PART, ALLOWED], ids=["each part", "each pair"])
def test_runs_are_the_same_batched_alone_on_two_ranks_and_resumed(wanted):
    assert_same_on_every_path([line_of(parts) for parts in covering(wanted)])


@pytest.mark.parametrize(
    "pair",
    [slow(pair) if n % 5 else pair for n, pair in enumerate(sorted(REFUSED, key=sorted))],
    ids=lambda pair: " ".join(sorted(pair)),
)
def test_the_other_pairs_are_refused(pair):
    reason = "privacy" if any(part.startswith("privacy") for part in pair) else None
    with pytest.raises(UsageError, match=reason), engine_of(line_of(pair)):
        pass
