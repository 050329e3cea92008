"""DP-SGD against Opacus, and all that would void its ε."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    arrays,
    assert_close,
    cli,
    engine_of,
    metrics_of,
    refused,
    simulate,
    slow,
    speeches,
    uneven,
    write_table,
)
from torch import nn

from fedrun import UsageError
from fedrun.engine.local.batches import ChunkWork
from fedrun.stages import accounting
from fedrun.tasks.function import LossFunction

PRIVATE = "privacy=dpsgd privacy.noise=1"
HERE = "model=custom model._target_=parts.test_dpsgd"


def convolutional(input_shape, outputs):
    layers = [nn.Conv2d(1, 4, 2), nn.GroupNorm(2, 4), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(36, outputs))


class NotForVmap(nn.Sequential):
    def __init__(self, input_shape, outputs):
        super().__init__(*convolutional(input_shape, outputs))

    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)  # The test's inputs are positive.


def sampled_rows(experiment, engine, client):
    """The rows of each step that this client takes in round 1."""
    data, trainer = experiment.data, engine.runner.trainer
    work = ChunkWork(1, [client], data.sizes[[client]])
    batches = trainer.make_clients(engine.state, work, data.examples_of([client])).batches
    steps = [step for _ in range(experiment.settings.client.epochs) for step in batches.epoch(True)]
    return [batch.host_rows[0, : batch.lengths[0]] for [batch] in steps]


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("model", ["model=mlp model.width=5", f"{HERE}.convolutional"])
def test_clipped_steps_equal_opacus_on_the_same_samples(model):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    line = f"{uneven((23, 9, 3), shape=(1, 4, 4))} {model} precision=fp64 client.batch_size=4"
    line += " client.epochs=2 client.momentum=0.5 privacy=dpsgd privacy.noise=0 privacy.clip=0.9"
    with engine_of(line) as (experiment, engine):
        data, start = experiment.data, copy.deepcopy(experiment.network.module)
        start.load_state_dict(experiment.network.state_dict(engine.state.weights, {}))
        samples = [sampled_rows(experiment, engine, client) for client in range(3)]
    assert [len(steps) for steps in samples] == [12, 6, 2]
    expected = dict.fromkeys(start.state_dict(), 0)
    for client, steps in enumerate(samples):
        module, rows = copy.deepcopy(start).train(), data.examples_of([client])
        x, y, wrapped = torch.tensor(rows.x), torch.tensor(rows.y), GradSampleModule(module)
        optimizer = DPOptimizer(
            torch.optim.SGD(module.parameters(), experiment.settings.client.lr, 0.5),
            noise_multiplier=0,
            max_grad_norm=0.9,
            expected_batch_size=min(4, len(y)),
        )
        for batch in steps:
            optimizer.zero_grad()
            F.cross_entropy(wrapped(x[batch]), y[batch]).backward()
            optimizer.step()
        for name, value in module.state_dict().items():
            expected[name] += value * len(y) / 35
    assert_close(simulate(f"{line} rounds=1").model, expected, 1e-6)  # Opacus adds 1e-6 to norms.


def test_epsilon_equals_opacus_for_the_most_exposed_client():
    from opacus.accountants import PRVAccountant

    sizes = (400, 90, 250, 60, 600)
    line = f"{uneven(sizes)} privacy=dpsgd privacy.noise=1.3 client.epochs=1 cohort=2 rounds=6"
    run = simulate(line)
    drawn = np.concatenate([run.experiment.sampler.draw(state).ids for state in run.states[:-1]])
    by_client = []
    for client in np.unique(drawn):
        accountant, size = PRVAccountant(), sizes[client]
        accountant.history = [(1.3, 20 / size, -(-size // 20) * int((drawn == client).sum()))]
        by_client.append(accountant.get_epsilon(1e-5, eps_error=0.005))
    assert run.metrics[-1]["privacy/epsilon"] == pytest.approx(max(by_client), rel=0.01)


def test_the_largest_epsilon_is_that_of_trying_every_client():
    rng = np.random.default_rng(0)
    sampling, steps = rng.choice([0.02, 0.05, 0.1, 0.3], 12), rng.integers(0, 60, 12)
    phases = [
        accounting.Phase(q, 2.0, int(count)) for q, count in zip(sampling, steps, strict=True)
    ]
    expected = max(accounting.pld_epsilon([phase], 1e-5) for phase in phases)
    assert accounting.ClientAccountant(sampling, 1e-5).largest_epsilon(2.0, steps) == expected


def test_each_row_joins_each_step_by_its_own_coin():
    with engine_of(f"{uneven([50])} {PRIVATE} client.batch_size=2 client.epochs=80") as started:
        steps = sampled_rows(*started, 0)
    sizes, uses = np.array([*map(len, steps)]), np.bincount(np.concatenate(steps))
    assert len(steps) == 2000 and all(len(set(rows)) == len(rows) for rows in steps)
    assert sizes.mean() == pytest.approx(2, abs=0.1)
    assert sizes.var() == pytest.approx(2 * 0.96, rel=0.12)
    assert (sizes == 0).mean() == pytest.approx(0.96**50, abs=0.025)
    assert uses.std() == pytest.approx((2000 * 0.04 * 0.96) ** 0.5, rel=0.3)


@pytest.mark.parametrize("algo", ["fedavg", "ditto"])
def test_every_step_gets_new_noise_of_the_stated_size_and_is_counted(algo):
    """The features are zero, so only noise moves the weights. Many batches are empty."""
    data = arrays(
        np.zeros((16, 4000)), np.arange(16) % 2, [0] * 16, x_test=np.zeros((2, 4000)), y_test=[0, 1]
    )
    line = f"{data} data.scale=none client.lr=0.1 client.epochs=1 client.batch_size=2 rounds=1"
    run = simulate(f"{line} privacy=dpsgd privacy.noise=3 privacy.clip=0.5 algo={algo}")
    assert run.model["weight"].std() == pytest.approx(0.1 * 3 * 0.5 / 2 * 8**0.5, rel=0.03)
    assert run.states[1].parts["privacy"]["steps"].tolist() == [16 if algo == "ditto" else 8]


@pytest.mark.parametrize(
    "more",
    [
        "model=lr",
        "model=mlp model.width=5 algo=fedntd",
        "model=mlp model.width=5 attack=backdoor attack.share=1",
        f"{HERE}.convolutional",
    ],
)
def test_one_example_moves_a_step_by_at_most_the_clipping_norm(more):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(10, 1, 4, 4)), np.arange(10) % 3
    line = (
        f"precision=fp64 data.scale=none client.lr=1 client.epochs=1 client.batch_size=full {more}"
    )
    line += " rounds=1 privacy=dpsgd privacy.noise=1 privacy.clip=0.01"
    ends = []
    for factor in (1, -1000):
        x[4] *= factor
        ends.append(simulate(f"{arrays(x, y, [0] * 10)} {line}").states[1].weights)
    assert 0 < (ends[0] - ends[1]).norm() <= 2 * 0.01 / 10 + 1e-12  # One goes, and another comes.


@pytest.mark.parametrize("model", ["model=lr", "model=mlp model.width=5"])
def test_closed_forms_equal_the_gradients_of_single_examples(model, monkeypatch):
    line = (
        f"{uneven()} {model} precision=fp64 client.batch_size=3 client.epochs=2 rounds=2 {PRIVATE}"
    )
    fast = simulate(line)
    for objective in ("linear.LinearObjective", "perceptron.PerceptronObjective"):
        monkeypatch.setattr(f"fedrun.engine.gradients.{objective}.weighs_examples", False)
    plain = simulate(line)
    assert_close(fast.model, plain.model, 1e-12)
    assert fast.metrics[2]["train/loss"] == pytest.approx(plain.metrics[2]["train/loss"])


def test_a_model_that_cannot_be_batched_gets_its_gradients_one_by_one():
    rng = np.random.default_rng(0)
    data = arrays(rng.random((20, 1, 4, 4)), np.arange(20) % 3, np.arange(20) % 2)
    line = f"{data} precision=fp64 client.batch_size=4 client.epochs=1 rounds=2 {PRIVATE}"
    alone, batched = simulate(f"{line} {HERE}.NotForVmap"), simulate(f"{line} {HERE}.convolutional")
    assert "cannot be batched" in alone.path
    assert_close(alone.model, batched.model, 1e-12)


@pytest.mark.parametrize(
    "more",
    [
        "algo=fedrep model=mlp model.width=4 participation.stragglers=0.6",
        slow("participation=fedbuff participation.stragglers=0.5"),
    ],
)
def test_a_budget_is_spent_and_never_passed(more):
    line = (
        f"{uneven((40, 25, 60, 33))} cohort=2 rounds=5 client.epochs=1 client.batch_size=5 {more}"
    )
    run = simulate(f"{line} privacy=dpsgd privacy.epsilon=3")
    assert 2.99 < run.metrics[-1]["privacy/epsilon"] <= 3


def test_epsilon_carries_on_through_a_resume_and_a_branch(capsys):
    line = f"{uneven()} {PRIVATE} client.epochs=1 client.batch_size=4"
    assert cli(f"{line} rounds=4 name=whole") == cli(f"{line} rounds=2 name=half") == 0
    assert cli(f"{line} rounds=4 start_from=outputs/half name=branch algo=fedprox") == 0
    spent = [metrics_of(f"outputs/{name}")[-1]["privacy/epsilon"] for name in ("whole", "branch")]
    assert spent == [json.loads(Path("outputs/whole/privacy.json").read_text())["epsilon"]] * 2
    other_noise = f"{line} rounds=4 start_from=outputs/half privacy.noise=2"
    assert "no ε would hold" in refused(other_noise, capsys)
    assert cli(f"{uneven()} rounds=2 name=open") == 0
    assert "no ε would hold" in refused(f"{line} rounds=4 start_from=outputs/open", capsys)


def weighted_loss():
    return LossFunction(nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 9.0])))


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ("model=custom model._target_=toy_parts.normed", "BatchNorm"),
        ("task=custom task._target_=parts.test_dpsgd.weighted_loss", "not the mean of its rows"),
        ("client.class_weight=balanced", "counts each client's labels"),
        ("algo=fedlc", "counts each client's labels"),
        ("algo=qfedavg", "evaluates a model"),
        ("algo=ifca", "evaluates a model"),
        ("algo=fedproto model=mlp", "evaluates a model"),
        ("algo=fedsam", "several gradients"),
        ("algo=pfedme", "several gradients"),
        ("algo=perfedavg", "several gradients"),
        ("participation=power_of_choice", "asks the clients for their losses"),
        ("privacy.epsilon=2", "needs one of"),
    ],
)
def test_what_would_void_epsilon_is_refused_before_training(more, reason):
    with pytest.raises(UsageError, match=reason), engine_of(f"{uneven()} {PRIVATE} {more}"):
        pass


def test_nothing_is_learnt_from_the_clients_rows_in_preparing_them(capsys):
    rng = np.random.default_rng(0)
    columns = {
        "a": 100 + rng.normal(size=80),
        "label": np.arange(80) % 2,
        "site": np.arange(80) // 8,
    }
    line = f"{write_table('t.csv', **columns)} data.label=label data.client=site {PRIVATE} rounds=1"
    experiment = simulate(line).experiment
    assert experiment.settings.data.scale == "periodic" and experiment.data.public is None
    assert "statistics of each client's rows" in refused(f"{line} data.scale=client", capsys)


def test_one_label_does_not_decide_which_other_rows_train():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 3)), rng.integers(3, size=200)
    line = f"{PRIVATE} partition=iid data.test_fraction=0.2 data.val_fraction=0.1 rounds=0"
    line += " data.train_size=100 data.server_fraction=0.1"
    before = simulate(f"{arrays(x, y)} {line}").experiment.data
    y[0] = (y[0] + 1) % 3
    after = simulate(f"{arrays(x, y)} {line}").experiment.data
    np.testing.assert_equal(after.source_rows, before.source_rows)
    np.testing.assert_equal(after.indices, before.indices)


def test_a_row_that_would_be_in_several_examples_is_refused(capsys):
    steps = np.arange(90)
    table = write_table("t.csv", t=steps % 30, v=np.sin(steps), site=steps // 30)
    forecast = "data.client=site data.time=t data.label=v data.window=4 data.scale=none"
    assert "many windows" in refused(
        f"{table} {forecast} data.scale_targets=false {PRIVATE}", capsys
    )
    texts = f"data=text data.path={speeches()} data.client=role data.task=next_token model=lstm"
    texts += f" model.width=4 rounds=0 {PRIVATE}"
    assert "several examples" in refused(f"{texts} data.max_length=2", capsys)
    assert cli(f"{texts} data.max_length=40") == 0
