"""What every algorithm gets from the engine: each shipped one, and the example."""

import shutil
from pathlib import Path

import pytest
from support import (
    EXAMPLES,
    ROOT,
    assert_close,
    assert_same_run,
    cli,
    metrics_of,
    simulate,
    torchrun,
)

SHIPPED = sorted(
    path.stem for path in (ROOT / "configs/algo").glob("*.yaml") if path.stem != "custom"
)
CLIPPED = "algo=custom algo._target_=mine.Clipped +algo.tau=1.0"
COMMON = (
    "device=cpu precision=fp64 partition.convention=per_class partition.clients=8 cohort=5 "
    "data.train_size=300 algo.burn_in_rounds=2 client.epochs=3"
)
WITH_FILES = f"--config-dir {EXAMPLES / 'configs'} {COMMON} model=mlp model.width=8 rounds=4"
every_algorithm = pytest.mark.parametrize("algo", [*SHIPPED, "clipped"])


def chosen(algo):
    return CLIPPED if algo == "clipped" else f"algo={algo}"


@every_algorithm
def test_it_learns_the_digits_with_its_defaults(algo):
    assert simulate(f"{chosen(algo)} rounds=40 eval.every=40").metrics[-1]["test/macro_f1"] > 0.88


@every_algorithm
@pytest.mark.parametrize("model", ["lr", "mlp model.width=8"])
def test_batched_equals_one_at_a_time(algo, model):
    line = f"{chosen(algo)} {COMMON} rounds=4 model={model} engine.subspace=false"
    batched, alone = simulate(line), simulate(f"{line} engine.batch_clients=1")
    assert ("batched" in batched.path) == (algo != "centralized")
    assert_close(batched.model, alone.model, 1e-10)


@every_algorithm
def test_subspace_equals_dense_where_it_is_declared(algo):
    line = (
        f"{chosen(algo)} {COMMON} rounds=4 data=custom data._target_=toys.tagged data.train_size=80"
    )
    fast, dense = simulate(line), simulate(f"{line} engine.subspace=false")
    assert ("each in its subspace" in fast.path) == (algo not in ("scaffold", "clipped"))
    assert_close(fast.model, dense.model, 1e-8)


def test_two_ranks_and_a_resumed_run_equal_one_unbroken_rank():
    sweep = f"-m {WITH_FILES} algo={','.join(SHIPPED)},clipped"
    ranks = torchrun(2, f"{sweep} name=two")
    assert cli(f"{sweep} name=one") == 0
    assert cli(f"{sweep} name=resumed rounds=3") == 0
    shutil.move("outputs/resumed", "moved")
    assert cli("resume moved rounds=4") == 0
    output = ranks.communicate(timeout=300)[0]
    assert ranks.returncode == 0, output
    for algo in [*SHIPPED, "clipped"]:
        one = Path(f"outputs/one/algo={algo}")
        assert_same_run(one, f"moved/algo={algo}")
        assert_same_run(one, f"outputs/two/algo={algo}", 1e-8)
    assert 0 < metrics_of("outputs/one/algo=clipped")[1]["clipped/share"] <= 1
