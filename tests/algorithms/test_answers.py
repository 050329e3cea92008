"""Each algorithm against answers that were found another way."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import arrays, assert_close, engine_of, first_round, refused, simulate, uneven

from fedrun.algorithms.shrinkage import posterior_delta
from fedrun.config.setting import format_value

CASES = {
    name: (problem, case)
    for path in sorted(Path(__file__).parent.glob("known_answers*.json"))
    for problem in [json.loads(path.read_text())]
    for name, case in problem["cases"].items()
}


def as_test(problem):
    return {f"{name}_test": problem[name] for name in ("x", "y", "client")}


@pytest.mark.parametrize("precision", ["fp32", "fp64"])
@pytest.mark.parametrize("name", CASES)
def test_known_answers(name, precision):
    problem, case = CASES[name]
    line = " ".join(f"{key}={format_value(value)}" for key, value in case["settings"].items())
    data = arrays(problem["x"], problem["y"], problem["client"], **as_test(problem))
    run = simulate(f"{data} client.batch_size=full precision={precision} {line}")
    for part in case.keys() & {"weight", "bias"}:
        np.testing.assert_allclose(run.model[part], case[part], rtol=0, atol=1e-5)
    if "personal/loss" in case:
        assert run.metrics[-1]["personal/loss"] == pytest.approx(case["personal/loss"], abs=1e-5)


@pytest.mark.parametrize("count", [1, 2, 7, 40])
@pytest.mark.parametrize("rho", [0, 0.01, 5])
def test_fedpa_delta_equals_a_dense_solve(count, rho):
    rng = np.random.default_rng(count)
    samples, theta = 100 + rng.normal(size=(3, count, 20)), 100 + rng.normal(size=20)
    delta, strength = posterior_delta(torch.tensor(theta), torch.tensor(samples), rho)
    largest = np.linalg.norm(samples - samples.mean(1, keepdims=True), 2, axis=(1, 2)) ** 2
    np.testing.assert_allclose(strength, rho * largest, rtol=1e-5)
    weight = 1 / (1 + (count - 1) * rho)
    for client_samples, client_delta in zip(samples, delta, strict=True):
        covariance = np.cov(client_samples.T) if count > 1 else 0
        sigma = weight * np.eye(20) + (1 - weight) * covariance
        expected = np.linalg.solve(sigma, theta - client_samples.mean(0))
        np.testing.assert_allclose(client_delta, expected, atol=1e-9)


def test_fedpa_burn_in_is_fedavg_bit_for_bit():
    line = "model=mlp rounds=4 server.momentum=0.9 algo.burn_in_rounds=3"
    fedavg, fedpa = simulate(line), simulate(f"{line} algo=fedpa")
    assert_close(fedpa.states[3].weights, fedavg.states[3].weights)
    assert not torch.equal(fedpa.states[4].weights, fedavg.states[4].weights)
    assert [row["fedpa/sampling"] for row in fedpa.metrics[1:]] == [0, 0, 0, 1]


def test_fedpa_correction_is_the_distance_to_the_fedavg_delta():
    line = f"{uneven([9])} precision=fp64 rounds=1 algo.burn_in_rounds=0"
    fedavg, fedpa = simulate(line), simulate(f"{line} algo=fedpa")
    distance = (fedavg.states[1].weights - fedpa.states[1].weights).norm().item()
    assert fedpa.metrics[1]["fedpa/correction"] == pytest.approx(distance)


def test_settings_that_cannot_work_are_refused(capsys):
    assert "no sample" in refused("algo=fedpa client.epochs=1", capsys)
    assert "client.momentum=0" in refused("algo=scaffold client.momentum=0.9", capsys)
    for algo in ("scaffold", "fednova"):
        assert "client.optimizer=sgd" in refused(f"algo={algo} client.optimizer=adamw", capsys)


def test_fedpa_warns_of_long_deltas():
    [found] = simulate("algo=fedpa rounds=0 algo.shrinkage=5").experiment.warnings
    assert "16 times FedAvg's" in found


QUADRATIC = "data.task=regression model.bias=false precision=fp64 client.batch_size=full"


def test_fedprox_by_hand():
    line = "algo=fedprox algo.mu=1 client.lr=0.1 client.epochs=2 rounds=1"
    run = simulate(f"{arrays([[1.0]], [1.0], [0])} {QUADRATIC} {line}")
    assert run.model["weight"].item() == pytest.approx(0.18)


def differing_quadratics():
    rng = np.random.default_rng(0)
    client = np.repeat(np.arange(4), [4, 9, 15, 6])
    x = rng.normal(size=(34, 2)) * rng.uniform(0.5, 1.5, (4, 2))[client]
    y = (x * rng.normal(0, 3, (4, 2))[client]).sum(1)
    line = f"{arrays(x, y, client)} {QUADRATIC} cohort=2 client.epochs=3 client.lr=0.05 rounds=400"
    return line, np.linalg.lstsq(x, y, rcond=None)[0]


def test_feddyn_reaches_the_pooled_optimum():
    line, optimum = differing_quadratics()
    run = simulate(f"{line} algo=feddyn algo.alpha=1")
    np.testing.assert_allclose(run.model["weight"][0], optimum, atol=1e-8)


def test_scaffold_starts_as_fedavg_and_reaches_the_exact_optimum():
    line, optimum = differing_quadratics()
    scaffold, fedavg = simulate(f"{line} algo=scaffold"), simulate(line)
    assert_close(scaffold.states[1].weights, fedavg.states[1].weights)
    np.testing.assert_allclose(scaffold.model["weight"][0], optimum, atol=1e-8)
    assert np.abs(fedavg.model["weight"][0].numpy() - optimum).max() > 1e-2


@pytest.mark.parametrize("beta", [0, 0.6])
def test_fednova_against_a_loop(beta):
    sizes, targets, lr = np.array([1, 4, 7]), np.array([1.0, -2.0, 3.0]), 0.1
    client = np.repeat(np.arange(3), sizes)
    data = arrays(np.ones((12, 1)), targets[client], client)
    line = f"algo=fednova client.batch_size=1 client.epochs=1 client.momentum={beta} client.lr={lr}"
    deltas, counts = [], []
    for steps, target in zip(sizes, targets, strict=True):
        w = m = in_momentum = count = 0
        for _ in range(steps):
            m, in_momentum = beta * m + w - target, beta * in_momentum + 1
            w, count = w - lr * m, count + in_momentum
        deltas.append(-w)
        counts.append(count)
    q = sizes / 12
    expected = -(q @ counts) * (q @ (np.array(deltas) / counts))
    assert simulate(f"{data} {QUADRATIC} {line} rounds=1").model["weight"].item() == pytest.approx(
        expected
    )


def test_one_full_batch_step_is_a_centralised_step_in_any_client_order():
    rng = np.random.default_rng(0)
    x, y, client = rng.normal(size=(30, 4)), np.arange(30) % 3, np.repeat([0, 1, 2], [3, 20, 7])
    line = "client.batch_size=full client.epochs=1 client.lr=0.5 rounds=1 precision=fp64"
    expected = torch.tensor(-0.5 * (1 / 3 - np.eye(3)[y]).T @ x / 30)
    for ids, algo in [(client, "fedavg"), (2 - client, "fedavg"), (client, "centralized")]:
        assert_close(
            simulate(f"{arrays(x, y, ids)} {line} algo={algo}").model["weight"], expected, 1e-12
        )


@pytest.mark.parametrize(
    ("schedule", "rates"), [("exponential", [0.1, 0.05, 0.025]), ("cosine", [0.1, 0.075, 0.025])]
)
def test_the_schedule_goes_by_round_whoever_trains(schedule, rates):
    data = arrays(np.ones((10, 1)), np.ones(10), np.arange(10))
    line = f"cohort=1 client.epochs=1 client.lr=0.1 client.lr_decay=0.5 client.schedule={schedule}"
    run = simulate(f"{data} {QUADRATIC} {line} rounds=3")
    gaps = np.array([1 - state.weights.item() for state in run.states])
    np.testing.assert_allclose(1 - gaps[1:] / gaps[:-1], rates)


def test_fedpa_samples_only_the_epochs_that_a_straggler_began():
    line = f"{uneven((20, 20, 20))} algo=fedpa algo.burn_in_rounds=0 algo.shrinkage=2"
    line += " client.batch_size=10 precision=fp64"

    def delta(more, client, steps=None):
        with engine_of(f"{line} {more}") as (experiment, engine):
            if steps is None:
                return first_round(experiment, engine, [client]).mean["delta"]
            weights = np.arange(3) == client
            result = first_round(experiment, engine, [0, 1, 2], weights=weights, steps=steps)
            return result.mean["delta"]

    steps = [6, 12, 2]  # three epochs, all six, and only the one that is discarded
    alone = ["client.epochs=3", "client.epochs=6", "algo=fedavg client.epochs=1"]
    for client, more in enumerate(alone):
        assert_close(delta("client.epochs=6", client, steps), delta(more, client), 1e-12)
