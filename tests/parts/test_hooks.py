"""Each hook against a plain PyTorch loop, or a sum by hand."""

import copy
import csv
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from plain import Loop, assert_equals_a_plain_loop
from sklearn.metrics import recall_score
from support import (
    EXAMPLES,
    arrays,
    assert_close,
    cli,
    engine_of,
    first_round,
    metrics_of,
    simulate,
    slow,
    uneven,
)

from fedrun import Cohort
from fedrun.participation.uniform import Uniform

NORMED = "model=custom model._target_=toy_parts.normed"
STEPS = "precision=fp64 client.batch_size=4 client.epochs=2 client.momentum=0.5"
alone_and_batched = pytest.mark.parametrize("at_once", [1, "auto"])


def line_of(more, at_once="auto"):
    return f"{uneven((23, 10, 16, 2, 6))} {STEPS} engine.batch_clients={at_once} {more}"


def toy(group, name):
    return f"{group}=custom {group}._target_=toy_parts.{name}"


class MoonLoop(Loop):
    def backward(self, model, x, y, client):
        features = model[:-1](x)
        with torch.no_grad():
            previous = copy.deepcopy(self.previous.get(client, self.model))
            previous.load_state_dict(dict(self.model.named_buffers()), strict=False)
            others = [model.eval()[:-1](x) for model in (self.model, previous)]
        logits = torch.stack([F.cosine_similarity(features, other) for other in others], 1) / 0.3
        contrast = F.cross_entropy(logits, torch.zeros_like(y))
        (F.cross_entropy(model[-1](features), y) + 2 * contrast).backward()


@alone_and_batched
@pytest.mark.parametrize("model", [slow("model=mlp model.width=400"), NORMED])
def test_moon(model, at_once):
    line = line_of(f"algo=moon algo.mu=2 algo.temperature=0.3 {model}", at_once)
    run, _ = assert_equals_a_plain_loop(line, MoonLoop, rounds=3, tolerance=1e-9)
    assert not run.states[-1].weights.allclose(
        simulate(f"{line} algo.mu=0 rounds=3").states[-1].weights
    )


def test_moon_says_where_it_is_fedavg():
    moon, fedavg = (
        simulate("algo=moon rounds=3 precision=fp64"),
        simulate("rounds=3 precision=fp64"),
    )
    assert "MOON is FedAvg" in moon.experiment.warnings[0]
    assert_close(moon.model, fedavg.model, 1e-12)


class SamLoop(Loop):
    def backward(self, model, x, y, client):
        uphill = copy.deepcopy(model)  # Its buffers are thrown away.
        super().backward(model, x, y, client)
        used = [
            (w, v)
            for w, v in zip(model.parameters(), uphill.parameters(), strict=True)
            if w.grad is not None
        ]
        norm = torch.cat([w.grad.flatten() for w, _ in used]).norm()
        for w, v in used:
            v.data += 0.2 * w.grad / norm
        super().backward(uphill, x, y, client)
        for w, v in used:
            w.grad = v.grad


@alone_and_batched
@pytest.mark.parametrize(
    "model", ["model=mlp model.width=400", NORMED, "model=custom model._target_=toys.Odd"]
)
def test_fedsam_changes_buffers_once(model, at_once):
    line = line_of(f"algo=fedsam algo.radius=0.2 client.weight_decay=0.1 {model}", at_once)
    assert_equals_a_plain_loop(line, SamLoop, rounds=2, tolerance=1e-10)


class AdjustedLoop(Loop):
    def backward(self, model, x, y, client):
        counts = torch.tensor(np.bincount(self.data.targets_of(client), minlength=3))
        F.cross_entropy(model(x) + 0.7 * (counts.double() + 1).log(), y).backward()


class FocalLoop(Loop):
    def backward(self, model, x, y, client):
        p = model(x).softmax(1)[range(len(y)), y]
        (-((1 - p) ** 2) * p.log()).mean().backward()


@alone_and_batched
@pytest.mark.parametrize("model", ["lr", "mlp model.width=5"])
@pytest.mark.parametrize(
    ("part", "loop"), [("algo=adjusted algo.strength=0.7", AdjustedLoop), ("task=focal", FocalLoop)]
)
def test_the_examples_own_losses(part, loop, model, at_once):
    assert_equals_a_plain_loop(line_of(f"{part} model={model}", at_once), loop, rounds=2)


def test_a_tasks_own_metric_under_either_spelling():
    run = simulate("data.task=custom task._target_=focal.Focal rounds=2 precision=fp64")
    test = run.experiment.data.held_out["test"]
    predicted = F.linear(torch.tensor(test.x).flatten(1), *run.model.values()).argmax(1)
    worst = recall_score(test.y, predicted, average=None).min()
    assert run.metrics[-1]["test/worst_recall"] == pytest.approx(worst)
    assert_close(simulate("task=focal rounds=2 precision=fp64").model, run.model)


def test_a_row_that_counts_as_several_equals_those_rows():
    rng = np.random.default_rng(0)
    x, y, client = rng.normal(size=(30, 4)), rng.integers(3, size=30), np.arange(30) % 4
    rows, line = np.repeat(np.arange(30), y + 1), "client.batch_size=full rounds=2 precision=fp64"
    sized = simulate(f"{arrays(x, y, client, x_test=x, y_test=y)} {line} {toy('task', 'Repeated')}")
    data = arrays(x[rows], y[rows], client[rows], x_test=x[rows], y_test=y[rows])
    plain = simulate(f"{data} {line}")
    assert_close(sized.model, plain.model, 1e-12)
    for tag in ("train/loss", "test/loss", "test/accuracy"):
        assert sized.metrics[-1][tag] == pytest.approx(plain.metrics[-1][tag])


def test_a_restart_leaves_no_trace_in_what_is_sent():
    line = line_of(f"{NORMED} rounds=2")
    assert_close(simulate(f"{line} algo=ditto").model, simulate(line).model)


@alone_and_batched
def test_clients_stop_after_their_steps(at_once, monkeypatch):
    most = [1, 6, 3, 2, 3]
    monkeypatch.setattr(Uniform, "draw", lambda *_: Cohort(range(4, -1, -1), steps=most[::-1]))

    class Stopping(Loop):
        def steps(self, round, client, size):
            return super().steps(round, client, size)[: most[client]]

    assert_equals_a_plain_loop(line_of("model=mlp model.width=5", at_once), Stopping)


def test_an_empty_round_leaves_the_server_alone_unless_a_stage_acts():
    line = line_of(f"{toy('participation', 'Unreliable')} server.momentum=0.9 rounds=3")
    run = simulate(line)
    assert_close(run.states[3].weights, run.states[2].weights)
    assert_close(run.states[3].optimizer, run.states[2].optimizer)
    assert "train/loss" not in run.metrics[3]
    noised = simulate(f"{line} {toy('privacy', 'Private')}").metrics[3]
    assert noised["update/norm"] == pytest.approx(1e-3 * 21**0.5, rel=0.4)


def test_a_late_client_trains_from_its_old_weights():
    data = arrays(np.ones((2, 1)), [1.0, 3.0], [0, 1])
    line = "data.task=regression model.bias=false client.epochs=1 client.lr=0.5 precision=fp64"
    run = simulate(f"{data} {line} {toy('participation', 'Late')} rounds=6")
    theta = [0.0]
    for now in range(6):
        deltas = 0.5 * (theta[now] - 1), 0.5 * (theta[max(now - 2, 0)] - 3)
        theta.append(theta[now] - np.mean(deltas))
    assert [state.weights.item() for state in run.states] == pytest.approx(theta)
    assert sorted(run.states[-1].past) == [5, 6] and run.metrics[-1]["async/staleness"] == 1


def test_a_stage_sees_buffers_and_an_attack_changes_labels_and_rows():
    def sent(more, ids):
        with engine_of(line_of(f"{NORMED} {more}")) as (experiment, engine):
            return first_round(experiment, engine, ids)

    alone = [sent("", [client]) for client in range(3)]
    median = sent("aggregate=middle", [0, 1, 2])
    means = torch.stack([result.buffers["2.running_mean"] for result in alone])
    assert_close(median.buffers["2.running_mean"], means.median(0).values, 1e-12)

    attack = f"{toy('attack', 'Colluding')} server.weighting=uniform"
    honest = alone[2].mean["delta"]
    forged = -(alone[1].mean["delta"] + honest) / 2
    assert_close(sent(attack, [1, 2]).mean["delta"], (forged + honest) / 2, 1e-12)
    line = "precision=fp64 rounds=1 cohort=1 partition.clients=1"
    flipped, plain = simulate(f"{line} {attack}").model, simulate(line).model
    assert_close(flipped["weight"], plain["weight"].flip(0), 1e-12)


def test_a_logger_gets_each_round_once_and_may_be_added_on_resuming(capsys):
    line = f"--config-dir {EXAMPLES / 'configs'} {uneven()} name=run"
    assert cli(f"{line} rounds=2") == cli(f"{line} rounds=4 logger=losses") == 0
    with Path("outputs/run/losses.csv").open() as file:
        logged = [(int(round), float(loss)) for round, loss in csv.reader(file)]
    assert logged == [(row["round"], row["test/loss"]) for row in metrics_of("outputs/run")]

    Path("outputs/run/losses.csv").unlink()
    Path("outputs/run/losses.csv").mkdir()
    assert cli("resume outputs/run rounds=5") == 0
    assert capsys.readouterr().err.count("Losses.open failed") == 1


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        (f"{toy('algo', 'Signs')} compress=topk", "uses signs, and not delta"),
        ("algo=scaffold aggregate=median", "sets its own weights"),
    ],
)
def test_parts_that_work_against_each_other_are_reported_once(line, warning, capsys):
    simulate(f"{uneven()} {line} rounds=3")
    assert capsys.readouterr().err.count(warning) == 1


def test_a_part_that_works_in_place_leaves_the_state_of_others_alone():
    line = f"{uneven()} rounds=3 {toy('algo', 'Remembering')} {toy('privacy', 'Smoothing')}"
    in_place = simulate(f"{line} +algo.in_place=true +privacy.in_place=true")
    assert_close(in_place.model, simulate(line).model)
    assert in_place.metrics[-1]["smoothing/on"] == 1
