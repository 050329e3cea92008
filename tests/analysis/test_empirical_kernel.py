"""FL-NTK's diagnostics for any model, against the theorem's closed forms and plain PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_close,
    assert_same_run,
    cli,
    metrics_of,
    model_of,
    refused,
    settings_of,
    slow,
    uneven,
)
from torch import nn
from torch.func import functional_call, jacrev

from fedrun.engine.setup.experiment import Experiment

HERE = "analysis.test_empirical_kernel"
pytestmark = pytest.mark.usefixtures("undrawn")


def rows_of(line, name="run"):
    assert cli(f"{line} device=cpu name={name}") == 0
    return metrics_of(f"outputs/{name}")


def test_it_equals_the_theorems_kernel_on_the_two_layer_network():
    line = "experiment=ntk_theorem model.width=64 data.train_size=30 rounds=3 server.lr=0.7"
    line += " partition=dirichlet partition.convention=per_class"
    theorem, empirical = rows_of(line, "theorem"), rows_of(f"{line} ntk.kernel=empirical")
    for name in ("error", "forecast", "lambda_min", "kappa", "kernel_drift", "asymmetry"):
        expected = [row[f"ntk/{name}"] for row in theorem[1:]]
        assert [row[f"ntk/{name}"] for row in empirical[1:]] == pytest.approx(expected, rel=1e-8)
        assert min(expected) > 0


@pytest.mark.parametrize(
    "more",
    [
        "cohort=2 client.momentum=0.5 client.batch_size=4 algo=fedadam participation.stragglers=.5",
        slow("compress=qsgd aggregate=median client.weight_decay=0.1 client.schedule=cosine"),
    ],
)
def test_the_forecast_is_exact_for_a_linear_model_with_a_singular_kernel(more):
    rows = rows_of(f"{uneven()} ntk.examples=20 precision=fp64 rounds=4 {more}")
    assert rows[-1]["ntk/error"] < 0.9 * rows[0]["ntk/error"]
    for row in rows[1:]:
        assert row["ntk/forecast"] == pytest.approx(row["ntk/error"], rel=1e-9)
        assert row["ntk/forecast_miss"] < 1e-9 and row["ntk/kernel_drift"] < 1e-9
        assert row["ntk/lambda_min"] == 0 and "ntk/kappa" not in row


def small_cnn(input_shape, outputs):
    return nn.Sequential(nn.Conv2d(1, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, outputs))


def test_kernel_and_forecast_equal_a_plain_loop_on_a_convolutional_classifier():
    line = f"{uneven((4, 4), (1, 3, 3))} model=custom model._target_={HERE}.small_cnn rounds=1"
    line += " precision=fp64 client.lr=0.5 client.epochs=2 client.batch_size=full ntk.examples=2"
    experiment = Experiment(settings_of(line))
    module, examples = copy.deepcopy(experiment.network.module), experiment.data.examples_of([0, 1])
    x, y = torch.tensor(examples.x).double(), torch.tensor(examples.y)
    start = nn.utils.parameters_to_vector(module.parameters()).detach()

    def real(w):
        pieces = w.split([p.numel() for p in module.parameters()])
        named = {
            k: v.view_as(p) for (k, p), v in zip(module.named_parameters(), pieces, strict=True)
        }
        return functional_call(module, named, x)

    def linear(w):
        return real(start) + jacrev(real)(start) @ (w - start)

    def step(model, w, rows):
        return w - 0.5 * jacrev(lambda w: F.cross_entropy(model(w)[rows], y[rows]))(w)

    clients, chosen, errors = (slice(0, 4), slice(4, 8)), [0, 7], []
    for model in (real, linear):
        theta = sum(step(model, step(model, start, rows), rows) for rows in clients) / 2
        errors.append((model(theta).softmax(1) - F.one_hot(y))[chosen].square().sum().item())
    at_start = jacrev(real)(start)[chosen].flatten(0, 1)
    local = [
        jacrev(real)(step(real, start, rows))[i] for rows, i in zip(clients, chosen, strict=True)
    ]
    h0, h = at_start @ at_start.T, at_start @ torch.cat(local).T
    expected = [*errors, (h - h0).norm(), (h - h.T).norm(), torch.linalg.eigvalsh(h0)[0]]
    names = "error", "forecast", "kernel_drift", "asymmetry", "lambda_min"
    last = rows_of(line)[-1]
    assert [last[f"ntk/{name}"] for name in names] == pytest.approx([*map(float, expected)])
    assert abs(errors[0] - errors[1]) > 1e-4


@pytest.mark.parametrize(
    "setup",
    [
        "data=custom data._target_=toy_datasets.blobs partition.clients=3 model=mlp model.width=8",
        slow("data.train_size=60 partition.clients=3 model=cnn workers=2"),
    ],
)
def test_it_changes_no_weight_and_survives_a_resume(setup):
    line = f"{setup} client.epochs=1 cohort=2"
    rows_of(f"{line} rounds=3", "off")
    assert rows_of(f"{line} rounds=3 ntk.examples=3", "on")[-1]["ntk/asymmetry"] > 0.01
    assert_close(model_of("outputs/on"), model_of("outputs/off"))
    rows_of(f"{line} rounds=2 ntk.examples=3", "resumed")
    assert cli("resume outputs/resumed rounds=3") == 0
    assert_same_run("outputs/on", "outputs/resumed")


@pytest.mark.cuda
def test_a_gpu_gives_the_numbers_of_the_cpu():
    line = f"{uneven()} model=mlp model.width=8 ntk.examples=3 precision=fp64 rounds=1"
    assert cli(f"{line} device=cuda name=gpu") == 0
    assert metrics_of("outputs/gpu")[-1] == pytest.approx(rows_of(line)[-1], rel=1e-6)


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


class WithoutForwardMode(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)

    def forward(self, x):
        return Squares.apply(super().forward(x.flatten(1)))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ntk.examples=2001", "2,000"),
        ("ntk.examples=2 participation=power_of_choice", "depend on the model's losses"),
        ("ntk.examples=200 client.epochs=100000", "for each of 100,000 local epochs"),
        ("ntk.examples=201", "ntk.examples=200"),
        slow("ntk.examples=200 model=mlp model.width=1000", "Jacobians may take 4 GB"),
        ("ntk.kernel=empirical algo=fedprox attack=noise", "algo=fedavg attack=none"),
        ("ntk.kernel=empirical model=custom model._target_=toy_parts.normed", "BatchNorm"),
        (f"ntk.examples=2 model=custom model._target_={HERE}.WithoutForwardMode", "linearise"),
    ],
)
def test_what_it_cannot_do_is_refused_before_a_folder_is_written(line, cause, capsys, tmp_path):
    assert cause in refused(line, capsys)
    assert not list(tmp_path.rglob("run.json"))
