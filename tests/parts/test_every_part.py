"""What every part gets from the engine: each one in configs/ and examples/, and some more."""

import inspect
import pkgutil
import sys
from itertools import chain
from unittest.mock import patch

import pytest
from every_path import assert_same_on_every_path
from parts.test_pairs import OPTIONS as PAIRED
from support import (
    EXAMPLES,
    NEED_CLASSES,
    NEEDED,
    assert_same_results,
    engine_of,
    every_third,
    simulate,
    typed,
)

from fedrun.config import catalog
from fedrun.config.schema import Choice
from fedrun.config.values import PART_GROUPS
from fedrun.parts import build

# Data sets, partitions and models have tests of their own, and so does each built-in task.
GROUPS = [group for group in PART_GROUPS if group not in ("data", "model", "partition")]
FOUND = [
    {group: name} | NEEDED.get(name, {})
    for group in GROUPS
    for name in [*catalog.built_in(group), *catalog.declared_in(EXAMPLES / "configs", group)]
    if name != "custom" and not (group == "task" and name in catalog.built_in(group))
]


def toy(group, name):
    return {group: "custom", f"{group}._target_": f"toy_parts.{name}"}


STAGES = toy("compress", "TopK") | toy("attack", "Colluding") | toy("privacy", "Private")
MORE = [
    {"algo": "fedpa", "algo.sampler": "sgld", "client.momentum": 0.5, "eval.samples": 2},
    {"algo": "laplace", "algo.curvature": "diagonal", "eval.samples": 2},
    {"client.optimizer": "adamw", "client.lr": 0.01},
    toy("algo", "NoisyServer"),
    {"algo": "fedbn"} | toy("model", "normed") | toy("compress", "TopK"),
    toy("task", "Repeated"),
    toy("participation", "Late") | {"algo": "scaffold"},
    toy("participation", "Unreliable") | {"algo": "fedpa"},
    toy("participation", "Unreliable") | toy("privacy", "Private") | {"algo": "scaffold"},
    toy("algo", "Remembering") | toy("attack", "Colluding") | toy("privacy", "Smoothing"),
    STAGES | {"aggregate": "middle", "algo": "fednova"} | toy("model", "normed"),
]
PARTS = FOUND + MORE
COMMON = (
    "device=cpu precision=fp64 partition.convention=per_class partition.clients=8 cohort=5 "
    "data.train_size=300 algo.burn_in_rounds=2 client.epochs=3"
)


def algorithm_of(part):
    """The algorithm's class, found without composing the settings."""
    name = part.get("algo", "fedavg")
    declared = catalog.built_in("algo") | catalog.declared_in(EXAMPLES / "configs", "algo")
    with patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        return pkgutil.resolve_name(part.get("algo._target_") or declared[name].target)


def pools_clients(part):
    return algorithm_of(part).pools_clients


def has_subspace(part):
    is_declared = vars(algorithm_of(part)).get("subspace", False)
    changes_steps = {"backdoor", "dpsgd", "sgld"} & {*part.values()}
    return is_declared and not (changes_steps or {"model", "client.optimizer"} & part.keys())


def few_rows(part):
    """Settings whose clients are small enough for a subspace."""
    data = "data=custom data._target_=toys.tagged data.train_size=80"
    if part.get("privacy") in ("gaussian", "dpsgd"):  # Clients must not compete for a size.
        data += " data.train_size=null data.max_client_size=30"
    if "task" in part or {*part.values()} & {*NEED_CLASSES, "backdoor"}:  # These get the digits.
        data = "partition.clients=40 data.train_size=200"
    return f"{COMMON} rounds=4 {data} {typed(part)}"


@pytest.mark.parametrize("part", every_third(FOUND), ids=typed)
def test_it_learns_the_digits_with_its_defaults_and_has_no_unknown_hook(part):
    run = simulate(f"{typed(part)} rounds=40 eval.every=40")
    last = run.metrics[-1]
    is_hindered = "attack" in part or part.get("aggregate") in ("krum", "median")
    # IFCA's global model is only that of its largest cluster.
    has_global_model = "test/macro_f1" in last and part.get("algo") != "ifca"
    score = last["test/macro_f1" if has_global_model else "personal/macro_f1"]
    assert score > (0.3 if is_hindered else 0.8)
    assert not [warning for warning in run.experiment.warnings if "no effect" in warning]


@pytest.mark.parametrize(
    "part", every_third(part for part in PARTS if not pools_clients(part)), ids=typed
)
def test_a_linear_model_is_batched_and_equals_one_at_a_time(part):
    line = f"{COMMON} rounds=4 model=lr engine.subspace=false {typed(part)}"
    batched, alone = simulate(line), simulate(f"{line} engine.batch_clients=1")
    assert "clients batched" in batched.path and "one client at a time" in alone.path
    assert_same_results(batched, alone, 1e-9)


@pytest.mark.parametrize("part", every_third(filter(has_subspace, PARTS)), ids=typed)
def test_subspace_equals_dense_where_it_is_declared(part):
    fast, dense = simulate(few_rows(part)), simulate(f"{few_rows(part)} engine.subspace=false")
    assert "their subspace" in fast.path or "its subspace" in fast.path
    assert "dense (engine.subspace=false)" in dense.path
    assert_same_results(fast, dense, 1e-8)


@pytest.mark.parametrize(
    "part", every_third(part for part in PARTS if not has_subspace(part)), ids=typed
)
def test_no_subspace_is_used_where_none_is_declared(part):
    with engine_of(few_rows(part)) as (_, engine):
        assert engine.runner.trainer.plan.subspace_rows == 0


# In `make test`, test_pairs.py covers the built-in parts of the groups that it lists.
UNPAIRED = [part for part in FOUND if typed(part).split()[0] not in chain(*PAIRED)]


@pytest.mark.slow
@pytest.mark.parametrize("parts", [UNPAIRED, PARTS], ids=["unpaired", "all"])
def test_two_ranks_and_a_resumed_run_equal_one_unbroken_rank(parts):
    lines = [f"{COMMON} rounds=4 model=mlp model.width=8 {typed(part)}" for part in parts]
    assert_same_on_every_path(lines)


@pytest.mark.parametrize("group", [group for group in PART_GROUPS if group != "data"])
def test_built_in_code_takes_each_setting_that_its_file_declares(group):
    for name, part in catalog.built_in(group).items():
        assert part.name == name
        if part.target:
            code = build.load(Choice(group, name))
            of_the_input = {"processor", "chat_markers"}  # The data's preparation reads these.
            assert part.settings.keys() - of_the_input <= inspect.signature(code).parameters.keys()
