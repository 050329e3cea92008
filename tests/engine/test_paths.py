"""Every fast path against the plain one, and the rules that choose between them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import (
    arrays,
    assert_same_results,
    engine_of,
    refused,
    settings_of,
    simulate,
    small_cifar,
    uneven,
)

from fedrun.engine.gradients.graphs import GraphCache
from fedrun.engine.local.plan import Plan
from fedrun.engine.machine import hardware
from fedrun.engine.round.train import clients_of_rank
from fedrun.support import limits

FEDPA = "algo=fedpa algo.burn_in_rounds=1 algo.shrinkage=0.5"
TAGGED = "data=custom data._target_=toys.tagged"


@pytest.mark.parametrize("algo", ["algo=fedavg", FEDPA])
@pytest.mark.parametrize("options", ["", "model.bias=false", "client.clip_norm=0.05"])
def test_the_subspace_is_exact_with_repeated_and_empty_rows(algo, options):
    line = f"{TAGGED} {algo} {options} precision=fp64 rounds=4 client.momentum=0.9 client.lr=2"
    fast = simulate(line)
    assert "each in its subspace" in fast.path
    assert_same_results(
        fast, simulate(f"{line} engine.subspace=false engine.batch_clients=1"), 1e-8
    )


@pytest.mark.parametrize(("precision", "tolerance"), [("fp64", 1e-8), ("fp32", 1e-5)])
def test_dense_features_use_the_subspace_for_small_clients(precision, tolerance):
    line = f"{uneven(shape=(70,))} {FEDPA} precision={precision} rounds=3 client.lr=0.01"
    fast = simulate(line)
    assert "subspace up to 17 examples, else dense" in fast.path
    assert_same_results(fast, simulate(f"{line} engine.subspace=false"), tolerance)


@pytest.mark.parametrize("spread", [0, 1e-4, 1e-2, 0.15, 1])
def test_the_subspace_in_fp32_is_as_exact_as_dense_steps_on_rows_that_nearly_repeat(spread):
    rng = np.random.default_rng(0)
    x = rng.normal(size=200) + spread * rng.normal(size=(60, 200))
    data = arrays(x, np.arange(60) % 3, np.arange(60) // 30)
    line = f"{data} client.epochs=5 client.batch_size=10 client.lr=0.005 rounds=3 data.scale=none"
    fast = simulate(line)
    assert "each in its subspace" in fast.path
    exact = simulate(f"{line} engine.subspace=false precision=fp64").model["weight"]
    assert (fast.model["weight"] - exact).norm() < 2e-5 * exact.norm()


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("client.weight_decay=0.1", "weight decay"),
        ("model=mlp", "only a linear model"),
        ("algo=custom algo._target_=toys.Heir", "does not declare"),
    ],
)
def test_the_path_says_why_it_is_dense(line, reason):
    assert reason in simulate(f"{TAGGED} rounds=1 {line}").path


@pytest.mark.parametrize(
    "model",
    ["lenet", "lenet algo=moon", "cnn", "resnet18", "resnet18 model.norm=batch", "resnet56"],
)
@pytest.mark.slow
def test_convolutional_models_batch_with_augmentation_on_uneven_clients(model):
    split = "partition.clients=3 client.batch_size=4 client.epochs=1 client.lr=1e-3"
    line = f"{small_cifar(20)} {split} model={model} precision=fp64 rounds=1"
    batched = simulate(f"{line} engine.batch_clients=3")
    assert list(batched.experiment.data.sizes) == [7, 7, 6]
    assert "3 clients batched" in batched.path
    assert_same_results(batched, simulate(f"{line} engine.batch_clients=1"), 1e-8)


@pytest.mark.parametrize(
    ("part", "path"),
    [
        ("model=custom model._target_=nets.Tiny", "5 clients batched"),
        ("model=custom model._target_=toys.MixesRows", "5 clients batched"),
        ("model=custom model._target_=toys.Normed", "5 clients batched"),
        ("model=custom model._target_=toys.FunctionalDropout", "cannot be batched"),
        ("model=custom model._target_=toys.Branching", "cannot be batched"),
        ("algo=custom algo._target_=toys.ClipsJointly", "combines clients"),
        ("model=custom model._target_=toys.Unusual +model.way=norm", "5 clients batched"),
        ("algo=custom algo._target_=toys.Noisy", "5 clients batched"),
        ("algo=custom algo._target_=toys.MixesClients", "combines clients"),
    ],
)
def test_user_code_is_batched_only_where_that_changes_nothing(part, path):
    line = f"{uneven()} {part} precision=fp64 rounds=2 client.batch_size=4"
    chosen = simulate(line)
    assert path in chosen.path
    assert_same_results(chosen, simulate(f"{line} engine.batch_clients=1"), 1e-10)


@pytest.mark.parametrize(
    "model",
    ["mlp model.width=400", "resnet18 model.norm=batch", "mlp algo=fedsam", "mlp algo=moon"],
)
def test_the_step_that_a_gpu_replays_equals_the_plain_one(model, monkeypatch):
    """This covers everything except the graphs themselves, which test_cuda.py covers."""
    data = uneven(sizes=(9, 8, 3), shape=(1, 6, 6))
    line = f"{data} model={model} precision=fp64 rounds=1 client.epochs=1 client.batch_size=4"
    line += " client.lr=1e-3 client.momentum=0.5"
    plain = simulate(f"{line} engine.batch_clients=1")
    monkeypatch.setattr(Plan, "uses_cuda_graphs", True)
    monkeypatch.setattr(Plan, "has_closed_form", False)
    monkeypatch.setattr(GraphCache, "__call__", lambda _, _key, step, *arguments: step(*arguments))
    assert_same_results(simulate(f"{line} engine.batch_clients=3"), plain, 1e-9)


@pytest.mark.parametrize("model", ["lr", "cnn", "custom model._target_=toys.InPlace"])
def test_rows_that_stay_on_the_device_change_no_bit(model, monkeypatch):
    data = small_cifar() + " partition.clients=4" if model == "cnn" else uneven(shape=(70,))
    line = f"{data} model={model} rounds=2 client.epochs=1"
    plain = simulate(line)
    monkeypatch.setattr(Plan, "keeps_data_on_gpu", True)
    assert_same_results(simulate(line), plain, 0)


@pytest.mark.parametrize(
    "options",
    [
        "client.batch_size=7",
        "client.batch_size=150 client.class_weight=balanced",
        "client.batch_size=7 participation.stragglers=0.5 client.reduction=sum client.lr=0.01",
        "client.batch_size=30 data.task=regression client.lr=0.01 engine.batch_clients=1",
        f"client.batch_size=30 {FEDPA}",
        "client.batch_size=30 algo=ditto",
    ],
)
def test_the_perceptrons_closed_form_equals_autograd(options, monkeypatch):
    data = uneven(sizes=(43, 31, 30, 9, 1))
    line = f"{data} model=mlp model.width=7 precision=fp64 rounds=2 client.epochs=3 {options}"
    line += " engine.compile=false"
    fast = simulate(line)
    assert "closed form" in fast.path
    monkeypatch.setattr(Plan, "has_closed_form", False)
    assert_same_results(fast, simulate(line), 1e-10)


def test_a_module_that_changes_its_input_does_not_change_the_test_split():
    with engine_of(f"{uneven()} model=custom model._target_=toys.InPlace") as (_, engine):
        assert engine.evaluator.measure(engine.state) == engine.evaluator.measure(engine.state)


def test_bf16_is_near_fp32_and_refused_where_it_would_be_emulated(monkeypatch, capsys):
    line = "model=mlp model.width=16 rounds=1 client.epochs=1"
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    low, full = (
        simulate(f"{line} precision=bf16").states[1].weights,
        simulate(line).states[1].weights,
    )
    assert 0 < (low - full).abs().max() < 0.02
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    for precision in ("bf16", "tf32"):
        assert "emulated" in refused(f"device=cpu precision={precision}", capsys)


def test_ranks_get_even_work_and_every_client_once():
    work = np.sort(np.random.default_rng(0).integers(1, 100, 40))[::-1]
    shares = [clients_of_rank(rank, 3, np.arange(40), work) for rank in range(3)]
    assert sorted(client for share in shares for client in share) == list(range(40))
    assert np.ptp([work[share].sum() for share in shares]) <= work[-3]


def test_jobs_side_by_side_share_out_cores_and_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(hardware, "_has_kernels", lambda gpu: True)
    monkeypatch.setattr(limits, "cores", lambda: 16)
    settings = settings_of("device=auto")
    assert [hardware.find_resources(settings, slot, 2).gpus for slot in range(2)] == [
        [0, 2],
        [1, 3],
    ]
    assert [hardware.find_resources(settings, slot, 8).gpus for slot in (3, 4)] == [[3], [0]]
    assert hardware.find_resources(settings, 0, 8).cores == 2
    on_cpu = replace(hardware.find_resources(settings_of("")), memory=1e12)
    assert [on_cpu.workers(*case) for case in [(1e8, 50), (1e13, 50), (1e13, 3)]] == [1, 16, 3]


def test_client_state_is_announced_or_refused_before_round_1(monkeypatch, capsys):
    run = simulate("algo=scaffold rounds=1")
    assert run.experiment.needs.client_state_bytes == 10 * 650 * 4
    assert sorted(run.states[1].clients) == run.experiment.sampler.draw(run.states[0]).ids.tolist()
    monkeypatch.setattr(limits, "memory", lambda: 5e8)
    assert "workers=1" in refused("algo=scaffold model=mlp model.width=1500 workers=2", capsys)
    assert "undeclared" in refused("algo=custom algo._target_=toys.Forgetful", capsys)
