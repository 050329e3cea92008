"""A GPU against the CPU, and CUDA graphs against plain calls. All skip without a GPU."""

import pytest
import torch
from support import (
    assert_close,
    assert_same_results,
    assert_same_run,
    cli,
    metrics_of,
    record_of,
    simulate,
    small_cifar,
    uneven,
)

from fedrun.engine.gradients import graphs

pytestmark = pytest.mark.cuda

FEDPA = "algo=fedpa algo.burn_in_rounds=1 algo.shrinkage=0.5"


def images(model):
    """Uneven clients, with enough steps of one shape for a graph."""
    split = "partition.convention=per_class partition.clients=4 cohort=3 client.batch_size=4"
    return f"{small_cifar()} {split} client.lr=1e-4 client.epochs=2 model={model}"


@pytest.mark.parametrize(
    "line",
    [
        f"data=custom data._target_=toys.tagged {FEDPA}",
        f"UNEVEN {FEDPA}",
        "algo=scaffold model=mlp",
        "algo=fedsam model=mlp",
        "algo=moon model=mlp client.optimizer=adamw client.lr=0.01",
        "aggregate=middle participation=by_size task=focal",
        "algo=fedprox model=mlp model.width=400 engine.batch_clients=1 client.clip_norm=1",
        "model=custom model._target_=nets.Tiny",
        "UNEVEN model=custom model._target_=toys.Normed engine.batch_clients=1",
        "experiment=least_squares client.epochs=2",
    ],
)
def test_small_models_equal_the_cpu(line):
    line = line.replace("UNEVEN", uneven(shape=(70,))) + " rounds=3 precision=fp64"
    assert_same_results(simulate(f"{line} device=cuda"), simulate(line), 1e-8)


@pytest.mark.parametrize(
    "model", ["lenet", "cnn", "resnet18", "resnet18 model.norm=batch", "resnet18_tff", "resnet56"]
)
def test_convolutional_models_equal_the_cpu(model):
    line = f"{images(model)} rounds=2 precision=fp64"
    assert_same_results(simulate(f"{line} device=cuda"), simulate(line), 1e-7)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("model", ["cnn", "resnet18", "resnet56"])
def test_graphs_change_no_bit(model, precision, monkeypatch):
    line = f"{images(model)} rounds=3 device=cuda precision={precision} client.schedule=cosine"
    replays, plain = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda own: replays.append(plain(own)))
    replayed, count = simulate(line), len(replays)
    monkeypatch.setattr(graphs, "_MOST_GRAPHS", 0)
    assert_close(replayed.model, simulate(line).model)
    assert len(replays) == count > 0


@pytest.mark.parametrize("options", ["", "engine.batch_clients=1", "client.momentum=0.5"])
def test_tensors_at_odd_places_in_the_flat_vector(options):
    line = f"{uneven(shape=(7,))} model=mlp model.width=363 client.batch_size=4 rounds=2 {options}"
    assert_same_results(simulate(f"{line} device=cuda"), simulate(line), 1e-3)


def test_a_run_resumes_bit_for_bit_and_goes_on_without_a_gpu():
    line = f"{images('resnet18')} {FEDPA} client.epochs=3 server.momentum=0.9 device=cuda"
    assert cli(f"{line} name=whole rounds=3") == cli(f"{line} name=parts rounds=2") == 0
    assert cli("resume outputs/parts rounds=3") == 0
    assert_same_run("outputs/whole", "outputs/parts")
    assert cli("resume outputs/parts rounds=4 device=cpu") == 0
    assert record_of("outputs/parts")["round"] == 4


def test_the_ntk_quantities_equal_those_on_the_cpu():
    line = "experiment=ntk_theorem model.width=64 rounds=3"
    assert cli(f"{line} name=gpu device=cuda") == cli(f"{line} name=cpu device=cpu") == 0
    assert metrics_of("outputs/gpu") == [
        pytest.approx(row, rel=1e-6, abs=1e-9) for row in metrics_of("outputs/cpu")
    ]


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_lower_precisions_learn(precision):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU would emulate them")
    run = simulate(f"device=cuda model=mlp rounds=40 precision={precision}")
    assert run.metrics[-1]["test/macro_f1"] > 0.85
