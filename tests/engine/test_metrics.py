"""Losses against autograd, and metrics against scikit-learn."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as oracle
from support import arrays, assert_close, engine_of, simulate

from fedrun.tasks import Multiclass, Multilabel, Regression

TASKS = {task.kind: task() for task in (Multiclass, Multilabel, Regression)}


def scores(outputs, y, batch=7, line="", **more):
    data = arrays(outputs, y, x_test=outputs, y_test=y, **more)
    model = "model=custom model._target_=toys.Fixed partition.clients=1 precision=fp64"
    with engine_of(f"{data} {model} {line}") as (_, engine):
        engine.evaluator._runner.rows_per_batch = batch
        return engine.evaluator.measure(engine.state)


@pytest.mark.parametrize(
    ("task", "plain"),
    [
        ("multiclass", lambda z, y: F.cross_entropy(z, y.argmax(1), reduction="none")),
        (
            "multilabel",
            lambda z, y: F.binary_cross_entropy(z.sigmoid(), y, reduction="none").mean(1),
        ),
        ("regression", lambda z, y: 0.5 * ((z - y) ** 2).sum(1)),
    ],
)
def test_losses_and_their_gradients(task, plain):
    outputs = torch.tensor(np.random.default_rng(0).normal(0, 3, (8, 4)), requires_grad=True)
    targets = torch.eye(4).double().repeat(2, 1)
    expected = plain(outputs, targets)
    assert_close(TASKS[task].loss(outputs.detach(), targets), expected, 1e-12)
    [gradient] = torch.autograd.grad(expected.sum(), outputs)
    assert_close(TASKS[task].gradient(outputs.detach(), targets), gradient, 1e-12)


@pytest.mark.parametrize("batch", [1, 2, 4])
def test_f1_is_pooled_over_batches(batch):
    metrics = scores(np.eye(2)[[0, 0, 1, 0]], [0, 0, 1, 1], batch)
    assert metrics["test/macro_f1"] == pytest.approx(0.7333, abs=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_multiclass_metrics_leave_out_classes_that_never_occur(seed):
    rng = np.random.default_rng(seed)
    outputs, y = rng.normal(size=(9, 12)), rng.integers(12, size=9)
    counts = TASKS["multiclass"].counts(torch.tensor(outputs), torch.eye(12)[y])
    for average in ("macro", "micro"):
        expected = oracle.f1_score(y, outputs.argmax(1), average=average)
        assert TASKS["multiclass"].metrics(counts)[f"{average}_f1"] == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_multilabel_metrics(seed):
    rng = np.random.default_rng(seed)
    outputs, y = rng.normal(-0.5, 1, (40, 9)), rng.random((40, 9)) < 0.2
    outputs[:, 0], y[:, 0] = -9, False
    metrics, top = scores(outputs, y), np.argsort(-outputs)
    expected = {
        "macro_f1": oracle.f1_score(y, outputs > 0, average="macro", zero_division=0),
        "micro_f1": oracle.f1_score(y, outputs > 0, average="micro"),
        "precision": oracle.precision_score(y, outputs > 0, average="micro"),
        "macro_f1_top1": oracle.f1_score(y, np.eye(9)[top[:, 0]], average="macro", zero_division=0),
        "recall_at_5": np.take_along_axis(y, top[:, :5], 1).sum() / y.sum(),
        "loss": oracle.log_loss(y.ravel(), 1 / (1 + np.exp(-outputs.ravel()))),
    }
    assert metrics == pytest.approx({f"test/{name}": value for name, value in expected.items()})


def test_the_median_and_the_worst_tenth_of_clients():
    errors = np.repeat(np.arange(20.0), 2)
    metrics = scores(errors[:, None], np.zeros(40), line="data.task=regression", client_test=errors)
    assert metrics["test/client_median_loss"] == pytest.approx((81 + 100) / 4)
    assert metrics["test/client_worst_tenth_loss"] == pytest.approx((324 + 361) / 4)
    assert metrics["test/rmse"] == pytest.approx(
        oracle.root_mean_squared_error(errors, np.zeros(40))
    )


def test_a_subset_is_fixed_and_the_final_pass_takes_the_whole_split():
    line = "rounds=3 eval.every=2 data.val_fraction=0.1 eval.train=true"
    whole, part = (
        simulate(line).metrics,
        simulate(f"{line} eval.max_examples=50 eval.final=true").metrics,
    )
    assert ["test/loss" in row for row in part] == [True, False, True, True]
    assert part[3]["final/loss"] == whole[3]["test/loss"] != part[3]["test/loss"]
    assert part[3]["final/val/loss"] == whole[3]["val/loss"]
    assert whole[0]["train/global_loss"] == pytest.approx(np.log(10))


def test_sparse_evaluation_equals_a_dense_product():
    run = simulate("data=custom data._target_=toys.tagged rounds=2 precision=fp64")
    test = run.experiment.data.held_out["test"]
    outputs = F.linear(torch.tensor(test.x.toarray()), run.model["weight"], run.model["bias"])
    loss = F.binary_cross_entropy_with_logits(outputs, torch.tensor(test.y).double())
    assert run.metrics[-1]["test/loss"] == pytest.approx(loss.item())
