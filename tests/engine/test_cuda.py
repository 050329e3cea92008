"""A GPU against the CPU, and CUDA graphs against plain calls.

These run on the card if there is one, and otherwise on the simulated GPU.
"""

import gc
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from parts.test_every_part import FOUND, MORE, toy, typed
from support import (
    arrays,
    assert_close,
    assert_same_run,
    cli,
    engine_of,
    every_third,
    metrics_of,
    record_of,
    settings_of,
    simulate,
    slow,
    small_cifar,
    speeches,
    uneven,
)

from fedrun.config import catalog
from fedrun.engine.gradients import graphs
from fedrun.engine.gradients.replayed import ReplayedObjective
from fedrun.engine.local.plan import Plan
from fedrun.engine.loop import run_rounds
from fedrun.engine.machine import hardware
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.network.network import Network
from fedrun.engine.setup.engine import start_engine
from fedrun.engine.setup.experiment import Experiment

pytestmark = pytest.mark.cuda

FEDPA = "algo=fedpa algo.burn_in_rounds=1 algo.shrinkage=0.5"
TAGGED = "data=custom data._target_=toys.tagged"
MLP = "model=mlp model.width=8"
RESNET8 = "resnet56 model.depth=8"


def images(model):
    """Uneven clients, with enough steps of one shape for a graph."""
    split = "partition.convention=per_class partition.clients=4 cohort=3 client.batch_size=4"
    return f"{small_cifar()} {split} client.lr=1e-4 client.epochs=2 model={model}"


def outcome(settings):
    """The whole last state, and the metrics after round 0, in which all outputs may tie."""
    experiment = Experiment(settings)
    with start_engine(experiment, hardware.find_resources(settings), Ranks(), None) as engine:
        states, metrics = zip(*run_rounds(experiment, engine), strict=True)
    assert states[-1].weights.device.type == settings.device
    untimed = [{k: v for k, v in row.items() if not k.startswith("time/")} for row in metrics[1:]]
    return states[-1].to_checkpoint(experiment.network.layout) | {
        "metrics": untimed,
        "records": None,
    }


def without(gpu):
    return gpu.unplugged() if gpu else nullcontext()


@pytest.fixture
def assert_equals_the_cpu(gpu):
    def check(line, tolerance=1e-8):
        settings = settings_of(f"precision=fp64 {line}")
        with without(gpu):
            on_cpu = outcome(settings)
        on_gpu = outcome(replace(settings, device="cuda"))
        torch.testing.assert_close(on_gpu, on_cpu, rtol=tolerance, atol=tolerance)

    return check


@pytest.fixture
def replays(monkeypatch):
    """The id of the graph of each replay."""
    ids, replay = [], torch.cuda.CUDAGraph.replay

    def counted(graph):
        ids.append(id(graph))
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted)
    return ids


def with_part(part):
    shape = (1, 4, 4) if part.get("attack") == "backdoor" else (6,)
    data = uneven(sizes=(12, 9, 8, 1, 5, 7, 4, 6), shape=shape)
    steps = "cohort=5 rounds=3 algo.burn_in_rounds=1 client.epochs=2 client.batch_size=4"
    return f"{data} {steps} eval.every=3 {'' if 'model' in part else MLP} {typed(part)}"


# A logger is given plain numbers, and never a tensor.
ON_DEVICE = [part for part in FOUND if "logger" not in part]
PARTS = [*every_third(ON_DEVICE[::2]), *map(slow, [*ON_DEVICE[1::2], *MORE])]


@pytest.mark.parametrize("part", PARTS, ids=typed)
def test_every_part_equals_the_cpu(part, assert_equals_the_cpu):
    assert_equals_the_cpu(with_part(part))


@pytest.mark.parametrize(
    ("group", "name", "complaint"),
    [("algo", "HostVector", "same device"), ("compress", "ThroughNumpy", "can't convert cuda")],
)
def test_a_part_that_mixes_up_devices_fails(group, name, complaint, assert_equals_the_cpu):
    line = with_part({group: "custom", f"{group}._target_": f"gpu_parts.{name}"})
    with pytest.raises((RuntimeError, TypeError), match=complaint):
        assert_equals_the_cpu(line)


def test_an_engine_that_mixes_up_devices_fails(assert_equals_the_cpu, monkeypatch):
    targets = Network.targets
    monkeypatch.setattr(Network, "targets", lambda network, y: targets(network, y).cpu())
    with pytest.raises(RuntimeError, match="same device"):
        assert_equals_the_cpu(with_part({}))


SMALLER = {
    "lstm": "model.width=8",
    "transformer": "model.width=8",
    "two_layer": "model.width=64",
    "resnet56": "model.depth=8",
    # In the default, BatchNorm meets maps of one pixel, which amplifies rounding past any limit.
    "torchvision": "model.source=squeezenet1_1",
}
LARGE = {"resnet18", "resnet18_tff", "torchvision"}
# These have a test of their own, are among the parts, or are tested with their task.
OTHERS = ("pretrained", "custom", "unet")
MODELS = [name for name in catalog.built_in("model") if name not in OTHERS]


@pytest.mark.parametrize("at_once", [slow(1), "auto"])
@pytest.mark.parametrize("model", [slow(name) if name in LARGE else name for name in MODELS])
def test_every_model_equals_the_cpu(model, at_once, assert_equals_the_cpu):
    data = uneven(sizes=(8, 7), shape=(1, 32, 32) if model == "torchvision" else (1, 16, 16))
    steps = "rounds=2 eval.every=2 client.epochs=1 client.batch_size=4 client.lr=1e-3"
    options = f"model={model} {SMALLER.get(model, '')} engine.batch_clients={at_once}"
    assert_equals_the_cpu(f"{data} {steps} {options}", 1e-7)


@pytest.mark.parametrize("tune", [slow("head"), "lora", slow("full")])
def test_a_pretrained_model_equals_the_cpu(tune, gpu, assert_equals_the_cpu):
    with without(gpu):  # They would remember the simulated GPU in later tests.
        transformers, tokenizers = map(pytest.importorskip, ["transformers", "tokenizers"])
        pytest.importorskip("peft")
    words = ["<pad>", "<unk>", "to", "be", "or", "not", "that", "is"]
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=16,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_probs_dropout_prob=0.0,  # It would draw from each device's own generator.
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained("bert")
    vocabulary = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>")
    tokenizer = tokenizers.Tokenizer(vocabulary)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")
    fast.save_pretrained("bert")
    data = f"data=text data.path={speeches()} data.client=role data.split_by=row"
    model = f"model=pretrained model.source=bert model.tune={tune}"
    assert_equals_the_cpu(f"{data} {model} rounds=1 client.epochs=1 client.batch_size=4", 1e-6)


@pytest.mark.parametrize(
    "task", [name for name in catalog.built_in("task") if name not in ("auto", "custom")]
)
def test_every_task_equals_the_cpu(task, assert_equals_the_cpu):
    rng, client = np.random.default_rng(0), np.repeat([0, 1, 2], [12, 9, 3])
    x, model = rng.normal(size=(24, 5)), MLP
    if task == "next_token":
        ids = rng.integers(1, 9, (24, 5)) * (np.arange(5) < rng.integers(2, 6, (24, 1)))
        np.savez("ids.npz", x_train=ids, x_test=ids[::2], client_train=client)
        data, model = "data=arrays data.path=ids.npz", "model=lstm model.width=8"
    elif task == "segmentation":
        x = rng.normal(size=(24, 1, 5, 6))
        data = arrays(x, x[:, 0] > 0, client, x_test=x[::2], y_test=x[::2, 0] > 0)
        model = "model=unet model.width=2 model.depth=1 client.optimizer=sgd"
    else:
        ys = {"multiclass": x[:, 0] > 0, "multilabel": x[:, :3] > 0, "regression": x[:, :2]}
        y = (ys | {"survival": np.c_[np.exp(x[:, 0]), x[:, 1] > 0]})[task]
        data = arrays(x, y, client, x_test=x[::2], y_test=y[::2])
    assert_equals_the_cpu(f"{data} {model} task={task} rounds=2 client.batch_size=4")


@pytest.mark.parametrize(
    "line",
    [
        f"{TAGGED} {FEDPA}",
        f"{TAGGED} algo=fednova engine.subspace=false",
        f"{TAGGED} privacy=gaussian privacy.noise=0.05",
        f"UNEVEN {FEDPA}",
        "UNEVEN algo=moon",
        f"UNEVEN {MLP} algo=moon client.optimizer=adamw client.lr=0.01",
        f"UNEVEN {MLP} algo=fedper eval.finetune_epochs=1",
        f"UNEVEN {MLP} client.class_weight=balanced client.weight_decay=0.1 client.momentum=0.5",
        "UNEVEN algo=fedprox model=mlp model.width=400 engine.batch_clients=1 client.clip_norm=1",
        "UNEVEN model=custom model._target_=toys.Normed engine.batch_clients=1",
        "UNEVEN model=custom model._target_=toys.Odd",
        "experiment=least_squares",
    ],
)
def test_each_path_equals_the_cpu(line, assert_equals_the_cpu):
    line = line.replace("UNEVEN", uneven(shape=(70,)))
    assert_equals_the_cpu(f"{line} rounds=3 eval.every=3 client.epochs=2")


@pytest.mark.parametrize(
    "model",
    [
        "lenet",
        slow(f"{RESNET8} algo=fedbn"),
        slow(f"{RESNET8} algo=fedsam {typed(toy('participation', 'Unreliable'))}"),
        *map(slow, ["cnn", "resnet18", "resnet18 model.norm=batch", "resnet18_tff", "resnet56"]),
    ],
)
def test_networks_on_augmented_images_equal_the_cpu(model, assert_equals_the_cpu):
    assert_equals_the_cpu(f"{images(model)} rounds=2", 1e-7)


@pytest.mark.parametrize("task", ["HostWeights", "Masked", "Branching"])
def test_a_users_loss_may_wait_for_the_host(task, assert_equals_the_cpu):
    line = f"{uneven(sizes=(8, 8))} {MLP} rounds=1 client.epochs=2 client.batch_size=4"
    assert_equals_the_cpu(f"{line} task=custom task._target_=gpu_parts.{task}")


@pytest.mark.parametrize("precision", ["fp32", slow("bf16")])
@pytest.mark.parametrize("model", ["lenet", *map(slow, ["cnn", "resnet18", "resnet56"])])
def test_graphs_change_no_bit(model, precision, replays, monkeypatch):
    line = f"{images(model)} rounds=3 device=cuda precision={precision} client.schedule=cosine"
    replayed, count = simulate(line), len(replays)
    monkeypatch.setattr(graphs, "_MAX_GRAPHS", 0)
    assert_close(replayed.model, simulate(line).model)
    assert len(replays) == count > 0


def test_one_graph_serves_a_shape_wherever_its_clients_lie(replays, assert_equals_the_cpu):
    """Each client ends on a batch of 3, at another place in the chunk, and two of them together."""
    line = f"{uneven((15, 11, 7, 7, 3), shape=(1, 8, 8))} model={RESNET8} client.lr=1e-3"
    assert_equals_the_cpu(f"{line} client.batch_size=4 client.epochs=3 rounds=1", 1e-7)
    # An epoch has one step each of 4, 2 and 1 clients on 4 rows, and of 2 clients on 3 rows.
    # Three steps take 1 client on 3 rows. A shape runs plainly twice, and is then replayed.
    assert sorted(Counter(replays).values()) == [1, 1, 1, 1, 3 * 3 - 2]


@pytest.mark.slow
def test_nearly_all_steps_replay_with_batch_norm_on_100_uneven_clients(replays, monkeypatch):
    steps, gradient = [], ReplayedObjective.gradient

    def counted(objective, weights, batch, *rest):
        steps.append(batch.rows.shape)
        return gradient(objective, weights, batch, *rest)

    monkeypatch.setattr(ReplayedObjective, "gradient", counted)
    # A small network stands in for the ResNets, which would take minutes on the simulated GPU.
    monkeypatch.setattr(Plan, "uses_cuda_graphs", True)
    data = uneven(np.random.default_rng(0).integers(10, 200, 100))
    line = f"{data} {typed(toy('model', 'normed'))} eval.every=30 rounds=30 device=cuda"
    simulate(f"{line} cohort=30 client.batch_size=32 client.epochs=2")
    assert len(replays) > 0.9 * len(steps) > 0


def test_an_old_graph_is_not_collected_during_a_capture():
    def recorded(function):
        replays, x = graphs.GraphCache(), torch.ones(3, device="cuda")
        results = [replays("key", function, x).tolist() for _ in range(4)]
        assert results == [[2, 2, 2]] * 4
        return replays

    old = [recorded(lambda x: x * 2)]

    def doubled_amid_garbage(x):
        if torch.cuda.is_current_stream_capturing():
            cycle = [old.pop()]
            cycle.append(cycle)
            del cycle
            _enough_to_start_the_collector = [[] for _ in range(2 * gc.get_threshold()[0])]
        return x * 2

    gc.collect()  # so that the cycle is still young when the collector next runs
    recorded(doubled_amid_garbage)
    assert gc.isenabled() and not old


def last_round_on(gpu, line):
    """The launches and the waits of a round that evaluates nothing, once its graphs exist."""
    line += " device=cuda rounds=9 eval.every=9 client.epochs=1 client.batch_size=4"
    with engine_of(line) as (experiment, engine):
        for state, _ in run_rounds(experiment, engine):
            if state.round == 4:
                return gpu.launches, gpu.waits
            gpu.launches, gpu.waits = 0, Counter()


@pytest.mark.parametrize(
    "line",
    [
        slow(f"model={RESNET8} algo=fedbn"),
        slow(f"{typed(toy('model', 'normed'))} algo=fedbn"),
        f"{MLP} algo=scaffold",
        slow(f"{MLP} algo=moon client.optimizer=adamw"),
        slow(f"{MLP} algo=fedsam client.clip_norm=1"),
        f"model=lr {FEDPA} algo.burn_in_epochs=0",
    ],
)
def test_a_round_waits_for_the_gpu_only_a_few_times(line, simulated_gpu):
    data = uneven(sizes=[4] * 12, shape=(1, 8, 8))
    _, waits = last_round_on(simulated_gpu, f"{data} {line}")
    assert 0 < waits.total() <= 10, waits


def test_graphs_save_most_launches(simulated_gpu, monkeypatch):
    line = f"{uneven(sizes=[12] * 2, shape=(1, 16, 16))} model=lenet"
    replayed, _ = last_round_on(simulated_gpu, line)
    monkeypatch.setattr(graphs, "_MAX_GRAPHS", 0)
    plain, _ = last_round_on(simulated_gpu, line)
    assert 0 < replayed < plain / 2


TUTORIAL = "model=custom model._target_=own_models.Tutorial"
OWN_LOSS = "task=custom task._target_=own_models.smoothed"


@pytest.mark.parametrize(
    "line",
    [
        TUTORIAL,
        f"{TUTORIAL} {OWN_LOSS} data=custom data._target_=own_models.images_dataset",
        f"{MLP} algo=fedproto",
        f"{typed(toy('model', 'normed'))} algo=moon",
        *(slow(f"{TUTORIAL} algo={name}") for name in ("fedlc", "fedntd", "moon")),
        f"{TAGGED} cohort=all",
    ],
)
def test_traced_code_is_replayed_in_later_rounds_too(line, replays, assert_equals_the_cpu):
    shape = (6,) if "normed" in line else (2, 8, 8)
    data = "" if "data=" in line else uneven(sizes=(12, 12, 8), shape=shape)
    assert_equals_the_cpu(
        f"{data} {line} rounds=3 eval.every=3 client.epochs=2 client.batch_size=4"
    )
    steps_per_round = 2 * 3
    assert max(Counter(replays).values()) > steps_per_round


@pytest.mark.parametrize("at_once", [1, "auto"])
def test_a_module_whose_rows_affect_each_other_meets_no_padding(at_once, assert_equals_the_cpu):
    line = f"{uneven(sizes=(7, 6))} model=custom model._target_=own_models.Centring rounds=1"
    assert_equals_the_cpu(
        f"{line} client.epochs=1 client.batch_size=4 engine.batch_clients={at_once}"
    )


def test_a_module_with_a_side_effect_gets_no_graph(replays):
    line = f"{uneven(sizes=(12, 12))} model=custom model._target_=own_models.Logging"
    assert "not traced" in simulate(f"{line} device=cuda rounds=1 client.batch_size=2").path
    assert not replays


def test_a_batch_is_cut_near_its_longest_row_without_waiting(simulated_gpu, monkeypatch):
    ids = np.random.default_rng(0).integers(1, 9, (8, 65)) * (np.arange(65) < 20)
    np.savez("ids.npz", x_train=ids, client_train=np.arange(8) // 4)
    widths, trim = set(), Network.trim_padding

    def noted(*arguments):
        x, targets = trim(*arguments)
        widths.add(x.shape[-1])
        return x, targets

    monkeypatch.setattr(Network, "trim_padding", noted)
    line = "data=arrays data.path=ids.npz data.test_fraction=0 data.task=next_token data.padding=0"
    _, waits = last_round_on(simulated_gpu, f"{line} model=transformer model.width=8")
    assert max(widths) == 32 and waits.total() <= 10


@pytest.mark.slow  # Only a card minds alignment.
@pytest.mark.parametrize("options", ["", "engine.batch_clients=1", "client.momentum=0.5"])
def test_tensors_at_odd_places_in_the_flat_vector(options, assert_equals_the_cpu):
    line = f"{uneven((12, 9), shape=(7,))} model=mlp model.width=363 client.batch_size=4 {options}"
    assert_equals_the_cpu(f"{line} rounds=2 client.epochs=1 precision=fp32", 1e-3)


@pytest.mark.parametrize("model", ["mlp", slow("resnet18")])
def test_a_run_resumes_bit_for_bit_and_goes_on_without_a_gpu(model):
    problem = f"{uneven()} {MLP}" if model == "mlp" else images(model)
    line = f"{problem} {FEDPA} client.epochs=3 server.momentum=0.9 device=cuda"
    assert cli(f"{line} name=whole rounds=3") == cli(f"{line} name=parts rounds=2") == 0
    assert cli("resume outputs/parts rounds=3") == 0
    assert_same_run("outputs/whole", "outputs/parts")
    assert cli("resume outputs/parts rounds=4 device=cpu") == 0
    assert record_of("outputs/parts")["round"] == 4


def test_inspect_times_a_round_and_auto_takes_the_gpu(capsys):
    line = f"{uneven()} {MLP} rounds=1 algo=fedper"
    assert cli(f"inspect {line}") == 0
    assert "per GPU" in capsys.readouterr().out
    assert cli(f"{line} name=run") == 0
    assert record_of("outputs/run")["device"] == torch.cuda.get_device_name(0)


def test_the_ntk_quantities_equal_those_on_the_cpu():
    line = "experiment=ntk_theorem model.width=64 rounds=3"
    assert cli(f"{line} name=gpu device=cuda") == cli(f"{line} name=cpu device=cpu") == 0
    assert metrics_of("outputs/gpu") == [
        pytest.approx(row, rel=1e-6, abs=1e-9) for row in metrics_of("outputs/cpu")
    ]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_lower_precisions_learn(precision):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU would emulate them")
    run = simulate(f"device=cuda model=mlp rounds=40 precision={precision}")
    assert run.metrics[-1]["test/macro_f1"] > 0.85
