"""A user's Dataset, model and loss give a plain loop's numbers, wherever they are run."""

import copy
import os
import signal
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toy_datasets as toys
from every_path import assert_same_on_every_path
from plain import batches
from support import (
    assert_close,
    assert_same_results,
    assert_same_run,
    cli,
    engine_of,
    exit_status,
    metrics_of,
    model_of,
    processes_in,
    simulate,
    slow,
    start,
    wait_for_round,
)
from torch import nn
from torch.utils.data import Dataset, default_collate

import fedrun
from fedrun.config import catalog
from fedrun.config.schema import ClientSettings

CLIENT = {"lr": 0.1, "momentum": 0.9, "epochs": 2, "batch_size": 5}
COMMON = {"precision": "fp64", "device": "cpu", "rounds": 3, "client": CLIENT}
ALGORITHMS = [name for name in catalog.built_in("algo") if name != "custom"]
VARIED = ("scaffold", "moon", "fedsam", "fedper", "ditto", "centralized")
TREES = (
    "data=custom data._target_=toy_datasets.jittered model=custom "
    "model._target_=toy_datasets.TwoHeads +model.dropout=0.2 task=custom "
    "task._target_=toy_datasets.two_losses task.metrics=toy_datasets.accuracy precision=fp64 "
    "client.lr=0.05 client.epochs=2 client.batch_size=5 algo.burn_in_rounds=1 rounds=3"
)


def custom(name):
    return f"data=custom data._target_=toy_datasets.{name}"


def to_double(tree):
    if isinstance(tree, torch.Tensor):
        return tree.double() if tree.is_floating_point() else tree
    if isinstance(tree, dict):
        return {key: to_double(value) for key, value in tree.items()}
    return [to_double(value) for value in tree]


def run_model(model, x):
    return model(**x) if isinstance(x, dict) else model(*x)


def fedavg(model, clients, loss, collate=default_collate):
    """Return the model after three rounds of FedAvg, written without fedrun."""
    model, total = copy.deepcopy(model).double(), sum(map(len, clients.values()))
    for round in (1, 2, 3):
        mean = dict.fromkeys(model.state_dict(), 0)
        for number, dataset in enumerate(clients.values()):
            local = copy.deepcopy(model)
            optimizer = torch.optim.SGD(local.parameters(), 0.1, momentum=0.9)
            for rows in batches(ClientSettings(**CLIENT), round, number, len(dataset)):
                x, y = to_double(collate([dataset[row] for row in rows]))
                optimizer.zero_grad()
                loss(run_model(local, x), y).backward()
                optimizer.step()
            for name, value in local.state_dict().items():
                mean[name] = mean[name] + value * len(dataset) / total
        model.load_state_dict(mean)
    return model


@pytest.mark.parametrize("together", ["auto", 1])
def test_dict_inputs_two_outputs_and_a_scalar_loss_equal_a_plain_loop(together, capsys):
    data, model = toys.patients(), toys.TwoHeads()
    task = {"_target_": toys.two_losses, "metrics": toys.accuracy}
    settings = {"data": data, "model": model, "task": task, "engine.batch_clients": together}
    result = fedrun.run(COMMON | settings)
    expected = fedavg(model, data["train"], toys.two_losses)
    assert_close(model_of(result.folder), dict(expected.state_dict()), 1e-12)
    assert "one at a time" not in capsys.readouterr().out

    x, y = to_double(default_collate([*data["test"]["south"], *data["test"]["north"]]))
    last = result.metrics[-1]
    assert last["test/hits"] == pytest.approx(toys.accuracy(expected(**x), y)["hits"])
    x, y = to_double(default_collate(list(data["test"]["north"])))
    assert last["clients/loss/north"] == pytest.approx(toys.two_losses(expected(**x), y).item())


@pytest.mark.parametrize("lengths", [lambda row: 1 + row % 5, lambda row: 5 if row == 1 else 3])
def test_a_collate_that_pads_equals_a_plain_loop(lengths):
    data, model = toys.sequences(lengths), toys.Bag()
    result = fedrun.run(COMMON | {"data": data, "model": model})
    expected = fedavg(model, data["train"], F.cross_entropy, toys.pad)
    assert_close(model_of(result.folder), dict(expected.state_dict()), 1e-12)


def test_a_long_item_that_the_sample_misses_does_not_stop_batched_clients(capsys):
    def client(count):
        return [(torch.ones(5 if row == 2 else 3).long(), row % 2) for row in range(count)]

    data = {"train": {"a": client(60), "b": client(60)}, "test": client(1), "collate": toys.pad}
    model = toys.Bag()
    result = fedrun.run(COMMON | {"data": data, "model": model})
    assert "one at a time" not in capsys.readouterr().out
    expected = fedavg(model, data["train"], F.cross_entropy, toys.pad)
    assert_close(model_of(result.folder), dict(expected.state_dict()), 1e-12)


@pytest.mark.parametrize(
    "more",
    [
        "",
        "algo=moon client.class_weight=balanced",
        "attack=label_flip attack.share=0.5",
        "algo=custom algo._target_=adjusted.LogitAdjusted",
        "algo=fedsam client.reduction=sum",
    ],
)
def test_a_dataset_and_a_plain_loss_equal_arrays_and_the_built_in_task(more):
    line = f"model=mlp model.width=5 precision=fp64 partition.clients=4 rounds=2 {more}"
    line += " client.lr=0.01 client.batch_size=4 client.epochs=2"
    loss = "task=custom task._target_=torch.nn.functional.cross_entropy +task.reduction=none"
    expected = simulate(f"{custom('blob_arrays')} {line}")
    for other in [
        custom("blobs"),
        f"{custom('tensor_blobs')} {loss}",
        f"{custom('blob_arrays')} {loss}",
    ]:
        actual = simulate(f"{other} {line}")
        assert_same_results(actual, expected, 1e-10)
        assert actual.metrics[-1]["test/macro_f1"] == expected.metrics[-1]["test/macro_f1"]


def test_random_transforms_are_live_and_independent():
    seen = []

    class Noting(toys.Plain):
        def __getitem__(self, index):
            seen.append((index, torch.rand(()).item(), np.random.rand()))
            return super().__getitem__(index)

    data = {"train": toys.blobs(kind=Noting)["train"], "test": toys.blobs()["test"]}
    fedrun.run(COMMON | {"data": data, "partition": "iid", "partition.clients": 1})
    _, by_torch, by_numpy = zip(*seen[-3 * 2 * 60 :], strict=True)
    assert len(set(by_torch)) == len(set(by_numpy)) == 360
    assert abs(np.corrcoef(by_torch, by_numpy)[0, 1]) < 0.2


@pytest.mark.parametrize("algorithms", [["fedpa"], slow(ALGORITHMS)], ids=["one", "all"])
@pytest.mark.slow
def test_trees_and_new_tasks_are_the_same_batched_on_two_ranks_and_resumed(algorithms):
    lines = [f"{TREES} algo={name}" for name in algorithms]
    lines.append(f"{TREES} privacy=gaussian privacy.noise=0.3 participation=poisson cohort=2")
    small = "precision=fp64 rounds=3 partition.clients=3 client.epochs=1 client.batch_size=8"
    lines.append(f"{custom('survival_arrays')} task=survival {small}")
    unet = "model=unet model.width=2 model.depth=1 client.optimizer=sgd"
    lines.append(f"{custom('mask_arrays')} task=segmentation {unet} {small}")
    assert_same_on_every_path(lines)


@pytest.mark.parametrize("name", [name if name in VARIED else slow(name) for name in ALGORITHMS])
def test_every_algorithm_learns_on_trees(name):
    metrics = simulate(f"{TREES} algo={name} client.batch_size=8").metrics
    tag = "test/loss" if "test/loss" in metrics[-1] else "personal/loss"
    assert metrics[-1][tag] < metrics[0][tag]


@pytest.mark.slow
def test_loader_processes_workers_and_resuming_change_nothing():
    assert cli(f"{TREES} name=plain engine.loaders=0") == 0
    assert cli(f"{TREES} name=parts engine.loaders=1 rounds=1") == 0
    assert cli("resume outputs/parts rounds=3 engine.loaders=3") == 0
    assert_same_run("outputs/plain", "outputs/parts")
    assert not processes_in(".")

    settings = COMMON | {"model": toys.TwoHeads(0.2), "task": lambda z, y: toys.two_losses(z, y)}
    one = fedrun.run(settings | {"data": toys.jittered(), "name": "one"})
    two = fedrun.run(settings | {"data": toys.jittered(), "workers": 2, "engine.loaders": 2})
    assert_same_run(one.folder, two.folder, 1e-12)
    fedrun.run(settings | {"data": toys.jittered(), "name": "later", "rounds": 1})
    later = fedrun.run(settings | {"data": toys.jittered(), "name": "later"})
    assert_same_run(one.folder, later.folder)


@pytest.mark.parametrize("number", [signal.SIGKILL, slow(signal.SIGTERM)])
def test_a_killed_run_leaves_no_loader_and_resumes_exactly(number):
    line = f"{TREES} checkpoint.every=1 client.epochs=1"
    process = start(f"{line} rounds=100000 engine.loaders=2 name=killed")
    wait_for_round("outputs/killed", 2)
    os.kill(process.pid, number)
    assert exit_status(process) in (-signal.SIGKILL, 128 + signal.SIGTERM)
    rounds, deadline = len(metrics_of("outputs/killed")) + 1, time.monotonic() + 30
    while cli(f"resume outputs/killed rounds={rounds}") == 2:  # A loader holds the lock a moment.
        assert time.monotonic() < deadline
    assert cli(f"{line} rounds={rounds} name=whole") == 0
    assert_same_run("outputs/killed", "outputs/whole")


def test_loader_processes_do_not_share_the_position_in_an_open_file():
    np.arange(400, dtype=np.float64).tofile("rows")

    class Seeking(Dataset):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            file.seek(32 * index)
            time.sleep(0.0005)
            return np.frombuffer(file.read(32)) / 400, index % 2

    settings = COMMON | {"data": Seeking(), "rounds": 1, "model": nn.Linear(4, 2)}
    with open("rows", "rb", buffering=0) as file:  # noqa: PTH123
        runs = [fedrun.run(settings | {"engine.loaders": n, "name": f"n{n}"}) for n in (0, 3)]
    assert_same_run(runs[0].folder, runs[1].folder)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "line",
    [
        f"{TREES} algo=moon engine.loaders=0",
        f"{custom('blobs')} task=custom task._target_=toy_datasets.weighted",
    ],
)
def test_a_gpu_gives_the_numbers_of_the_cpu(line):
    line += " precision=fp64 rounds=1 client.epochs=1 cohort=3"
    assert_same_results(simulate(f"{line} device=cuda"), simulate(line), 1e-9)


def test_a_round_reads_only_its_batches():
    with engine_of(f"{custom('blobs')} cohort=2 client.steps_per_epoch=1 client.batch_size=3") as (
        experiment,
        engine,
    ):
        dataset = experiment.data.items.reader.datasets[0]
        before = dataset.reads
        engine.runner.run(engine.state, experiment.sampler.draw(engine.state))
    assert dataset.reads - before == 2 * 5 * 3  # clients, epochs and rows
