"""The compiled path against autograd on the module itself, and how its kernels are loaded."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from every_path import assert_same_on_every_path
from plain import assert_equals_a_plain_loop
from support import (
    ROOT,
    arrays,
    assert_close,
    assert_same_results,
    assert_same_run,
    cli,
    engine_of,
    refused,
    simulate,
    slow,
    small_cifar,
    uneven,
)

from fedrun.engine.compiled.runner import CompiledNetwork

STEPS = "precision=fp64 rounds=2 eval.every=2 client.epochs=2 client.batch_size=7 client.lr=0.05"
FEDPA = "algo=fedpa algo.burn_in_rounds=1 algo.burn_in_epochs=0 algo.shrinkage=0.5"
TUTORIAL = "model=custom model._target_=own_models.Tutorial"


@pytest.fixture
def compare(monkeypatch):
    """Check a run against the plain path, and return whether it took whole steps."""
    calls, take_steps = [], CompiledNetwork.take_steps

    def counted(*arguments):
        calls.append(1)
        return take_steps(*arguments)

    def check(line, tolerance=1e-10):
        fast = simulate(f"{line} engine.compile=true")
        assert fast.path.endswith("compiled")
        plain = simulate(f"{line} engine.compile=false engine.trace=false engine.subspace=false")
        assert_same_results(fast, plain, tolerance)
        return bool(calls)

    monkeypatch.setattr(CompiledNetwork, "take_steps", counted)
    return check


def images():
    return uneven(sizes=(23, 9, 1), shape=(2, 8, 8))


@pytest.mark.parametrize("number", [*range(12), *map(slow, range(12, 150))])
def test_a_random_chain_equals_autograd(number, compare):
    rng = np.random.default_rng(number)
    shape = rng.integers(1, 4), *rng.integers(6, 13, 2)
    data = uneven(sizes=(17, 12, 1), shape=shape, classes=int(rng.integers(2, 14)))
    options = [
        "client.momentum=0.8",
        "client.momentum=0.5 client.nesterov=true client.weight_decay=0.1",
        "client.clip_norm=0.5",
        "algo=fedprox",
        "algo=fedntd",
    ]
    model = f"model=custom model._target_=own_models.random_chain +model.number={number}"
    batch = f"client.batch_size={rng.integers(1, 18)} client.epochs=1 client.lr=0.01"
    compare(f"{data} {model} {STEPS} {batch} {options[number % 5]}")


@pytest.mark.parametrize(
    ("options", "takes_whole_steps"),
    [
        (f"{FEDPA} client.momentum=0.9", True),
        ("algo=scaffold participation.stragglers=0.5", True),
        ("algo=feddyn client.reduction=sum client.lr=0.01 client.class_weight=balanced", True),
        ("algo=custom algo._target_=own_models.Pulling +algo.by=client", True),
        ("attack=label_flip attack.share=0.4 client.steps_per_epoch=5", True),
        slow("algo=ditto eval.finetune_epochs=1", True),
        slow("algo=fedper client.momentum=0.5", True),
        ("algo=custom algo._target_=own_models.Pulling +algo.by=weight", False),
        ("client.optimizer=adamw client.lr=0.01 client.label_smoothing=0.1", False),
        ("algo=moon", False),
        slow("algo=fedsam", False),
        slow("algo=fedproto", False),
        slow("algo=fedbabu eval.finetune_epochs=0", False),
    ],
)
def test_each_rule_for_a_step_equals_autograd(options, takes_whole_steps, compare):
    assert compare(f"{images()} {TUTORIAL} {STEPS} {options}") == takes_whole_steps


@pytest.mark.parametrize(
    ("model", "loss", "labels", "takes_whole_steps"),
    [
        ("Tutorial", None, "tags", True),
        ("Tutorial", None, "numbers", True),
        ("Squeezed", None, "two classes", False),
        ("Tutorial", "torch.nn.CrossEntropyLoss", "classes", True),
        ("LogProbabilities", "torch.nn.NLLLoss", "classes", True),
        ("Tutorial", "own_models.squared", "numbers", True),
        ("Squeezed", "torch.nn.BCEWithLogitsLoss", "two classes", True),
        ("Tutorial", "own_models.smoothed", "classes", False),
        ("Tutorial", "own_models.doubled", "classes", False),
        ("LogProbabilities", "own_models.squared", "numbers", False),
    ],
)
def test_each_loss_equals_autograd(model, loss, labels, takes_whole_steps, compare):
    x = np.random.default_rng(0).normal(size=(24, 2, 8, 8))
    first = x[:, 0, 0, :3]
    kinds = {"tags": first > 0, "numbers": first / 2, "classes": first.argmax(1)}
    y = (kinds | {"two classes": (first[:, 0] > 0).astype(int)})[labels]
    data = arrays(x, y, np.arange(24) // 15, x_test=x[:5], y_test=y[:5])
    task = f"task=custom task._target_={loss}" if loss else ""
    line = f"{data} model=custom model._target_=own_models.{model} {task} {STEPS}"
    assert compare(line) == takes_whole_steps


def test_rows_that_pytorchs_loss_ignores_are_left_to_it(compare):
    parts = "task=custom task._target_=own_models.cross_entropy"
    parts += " algo=custom algo._target_=own_models.Unlabelling"
    compare(f"{images()} {TUTORIAL} {STEPS} {parts}")


def test_a_dataset_equals_autograd(compare):
    assert compare(f"data=custom data._target_=own_models.images_dataset {TUTORIAL} {STEPS}")


def test_items_of_a_size_that_was_not_traced_are_left_to_pytorch(compare):
    data = "data=custom data._target_=own_models.one_client_with_other_images data.test_fraction=0"
    line = f"{data} model=custom model._target_=own_models.Padded {STEPS} rounds=1"
    assert compare(f"{line} engine.batch_clients=1")
    compare(line)


def test_a_head_that_changes_its_features_is_not_compiled(capsys):
    model = "model=custom model._target_=own_models.with_rectifying_head"
    assert "no chain" in refused(f"{uneven()} {model} engine.compile=true", capsys)


@pytest.mark.parametrize("model", ["lenet", slow("cnn"), slow("lr"), slow("mlp")])
def test_built_in_models_on_augmented_images_equal_autograd(model, compare):
    split = "partition=iid partition.clients=3 cohort=2 rounds=1 client.epochs=1"
    assert compare(f"{small_cifar()} model={model} {STEPS} {split}", 1e-9)


def test_the_first_of_equal_values_wins_a_pooling(compare):
    """Blocks of equal pixels tie under the first convolution, as an image's background does."""
    x = np.random.default_rng(0).integers(2, size=(8, 1, 3, 3)).repeat(8, 2).repeat(8, 3) + 0.5
    data = arrays(x, np.arange(8) % 3, np.arange(8) // 4)
    compare(f"{data} model=lenet {STEPS} rounds=1")


def test_whole_steps_equal_a_plain_pytorch_loop():
    line = f"{images()} model=mlp model.width=9 {STEPS} client.momentum=0.9 client.weight_decay=0.1"
    run, _ = assert_equals_a_plain_loop(f"{line} engine.compile=true", rounds=2)
    assert run.path.endswith("compiled")


def test_single_precision_agrees_up_to_rounding(compare):
    assert compare(f"{images()} {TUTORIAL} {STEPS} precision=fp32 client.momentum=0.9", 1e-5)


def test_threads_change_no_bit_and_a_run_resumes_on_either_path():
    line = f"{images()} {TUTORIAL} {STEPS} {FEDPA} engine.compile=true engine.batch_clients=3"
    assert_close(simulate(f"{line} threads=3").model, simulate(f"{line} threads=1").model)
    assert cli(f"{line} rounds=4 name=whole") == cli(f"{line} name=parts") == 0
    assert cli(f"{line} name=plain engine.compile=false") == 0
    assert cli("resume outputs/parts rounds=4") == 0
    assert cli("resume outputs/plain rounds=4 engine.compile=true") == 0
    assert_same_run("outputs/whole", "outputs/parts")
    assert_same_run("outputs/whole", "outputs/plain", 1e-10)


@pytest.mark.slow
def test_two_ranks_agree_with_one():
    line = f"{images()} {TUTORIAL} {STEPS} rounds=4 engine.compile=true"
    assert_same_on_every_path([f"{line} {FEDPA}", f"{line} algo=scaffold"])


def test_nan_reaches_the_outputs_and_no_other_client():
    with engine_of(f"{images()} {TUTORIAL} {STEPS} engine.compile=true") as (_, engine):
        compiled, weights = engine.runner.trainer.plan.compiled, engine.state.weights
        x = torch.randn(3, 2, 8, 8, dtype=torch.float64)
        clean = compiled.evaluate(weights, x)
        compiled.evaluate(weights * torch.nan, x)
        x[1, 0, 0, 0] = torch.nan
        outputs = compiled.evaluate(weights, x)
    assert outputs[1].isnan().all() and outputs[::2].equal(clean[::2])


@pytest.mark.parametrize(
    ("options", "is_compiled"),
    [
        ("", False),
        ("model=mlp model.width=100", False),
        ("model=mlp client.epochs=30", True),
        ("model=mlp client.epochs=30 privacy=dpsgd privacy.noise=1", False),
        ("model=two_layer model.width=64 client.epochs=30", False),
    ],
)
def test_small_rounds_and_other_models_wait_for_no_compiler(options, is_compiled):
    with engine_of(f"precision=fp64 {options}") as (_, engine):
        assert (engine.runner.trainer.plan.compiled is not None) == is_compiled


def test_a_model_that_cannot_be_compiled_is_refused_if_that_was_asked_for(capsys):
    line = f"{images()} model=custom model._target_=own_models.Hooked engine.compile=true"
    assert "not traced (it has hooks)" in refused(line, capsys)


@pytest.mark.slow
def test_jobs_that_start_together_compile_once_and_leave_the_install_alone():
    for folder in ("fedrun", "configs"):
        shutil.copytree(ROOT / folder, f"install/{folder}", ignore=lambda *_: ["__pycache__"])
    before = set(Path("install").rglob("*"))

    def start(name, cache):
        variables = {
            "PYTHONPATH": "install",
            "PYTHONDONTWRITEBYTECODE": "1",
            "NUMBA_DEBUG_CACHE": "1",
        }
        command = [
            sys.executable,
            "-m",
            "fedrun",
            "engine.compile=true",
            "rounds=2",
            f"name={name}",
        ]
        environment = os.environ | variables | {"NUMBA_CACHE_DIR": str(Path(cache).resolve())}
        return subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    jobs = [start(name, "cache") for name in "abc"]
    assert sum(job.communicate()[0].count("data saved") for job in jobs) == 1
    assert "Compiling" not in start("e", "cache").communicate()[1]
    Path("file").touch()
    assert "cannot be cached" in start("d", "file/cache").communicate()[1]
    for name in "bcde":
        assert_same_run("outputs/a", f"outputs/{name}")
    assert set(Path("install").rglob("*")) == before
