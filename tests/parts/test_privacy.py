"""A stated ε must hold for what the run really did."""

import math

import numpy as np
import pytest
import torch
from prv_accountant import PoissonSubsampledGaussianMechanism, PRVAccountant
from scipy import integrate, stats
from support import (
    NEEDED,
    NOT_FOR_PRIVATE_CLIENTS,
    arrays,
    cli,
    engine_of,
    first_round,
    metrics_of,
    refused,
    simulate,
    typed,
    uneven,
)

from fedrun.config import catalog
from fedrun.errors import UsageError
from fedrun.stages import accounting

PRIVATE = "privacy=gaussian privacy.noise=1"


def silent(clients=20, features=5000):
    """Its clients' deltas are zero, so the weights hold only the noise."""
    x, client = np.zeros((clients, features)), np.arange(clients)
    return f"{arrays(x, client % 2, client)} model.bias=false precision=fp64 client.epochs=1"


def test_the_renyi_bound_equals_one_by_quadrature_and_lies_above_a_tight_accountants():
    q, z, rounds, delta = 0.1, 1.2, 50, 1e-5
    stated = accounting.renyi_epsilon(rounds * accounting.renyi_cost(q, z), delta)

    def by_order(a):
        def term(x):
            return stats.norm.pdf(x, 0, z) * (1 - q + q * math.exp((2 * x - 1) / (2 * z * z))) ** a

        cost = rounds * math.log(integrate.quad(term, -15, 25)[0]) / (a - 1)
        return cost + math.log1p(-1 / a) - math.log(delta * a) / (a - 1)

    assert stated == pytest.approx(min(map(by_order, np.arange(3, 8, 0.1))), rel=2e-3)
    mechanism = PoissonSubsampledGaussianMechanism(q, z)
    tight = PRVAccountant([mechanism], 0.05, 1e-8, [rounds]).compute_epsilon(delta, [rounds])[2]
    assert tight < stated < 1.2 * tight


def prv_bounds(phases):
    mechanisms = [PoissonSubsampledGaussianMechanism(q, z) for q, z, _ in phases]
    rounds = [count for *_, count in phases]
    low, _, high = PRVAccountant(mechanisms, 0.02, 1e-8, rounds).compute_epsilon(1e-5, rounds)
    return low, high


@pytest.mark.parametrize("phase", [(0.1, 1.2, 50), (1.0, 8.0, 7), (10 / 342_477, 0.5, 1500)])
def test_epsilon_lies_within_the_bounds_of_another_tight_accountant(phase):
    low, high = prv_bounds([phase])
    assert low < accounting.pld_epsilon([accounting.Phase(*phase)], 1e-5) < high


@pytest.mark.parametrize(
    ("line", "z"),
    [
        ("cohort=4", 0.8),
        ("cohort=1 participation.dropout=0.99", 0.8),  # Nobody comes.
        ("cohort=10 privacy.adaptive=true", (0.8**-2 - 1) ** -0.5),
    ],
)
def test_the_noise_in_the_weights_has_the_stated_size(line, z):
    run = simulate(f"{silent()} privacy=gaussian privacy.noise=0.8 privacy.clip=3 rounds=1 {line}")
    cohort = run.experiment.settings.cohort
    assert run.model["weight"].std().item() == pytest.approx(z * 3 / cohort, rel=0.03)


def test_the_sum_is_divided_by_the_expected_cohort_and_the_server_learns_no_more():
    x, client = np.ones((30, 1)), np.arange(30)
    line = f"{arrays(x, x[:, 0], client)} data.task=regression model.bias=false cohort=6 rounds=1"
    line += " privacy=gaussian privacy.noise=0 privacy.clip=0.01"
    run = simulate(f"{line} algo=feddyn")
    came = run.metrics[1]["cohort/size"]
    assert came != 6 and "privacy/epsilon" not in run.metrics[1]
    assert run.model["weight"].item() == pytest.approx(0.01 * came / 6 * (1 + 6 / 30))


def test_adaptive_clipping_finds_the_median_norm():
    targets, client = np.linspace(1, 9, 41), np.arange(41)
    line = f"{arrays(np.ones((41, 1)), targets, client)} model.bias=false server.lr=1e-12"
    line += " client.epochs=1 client.lr=1 privacy=gaussian privacy.noise=0.5 privacy.adaptive=true"
    rows = simulate(f"{line} rounds=70").metrics[50:]
    assert np.mean([row["privacy/clip"] for row in rows]) == pytest.approx(5, rel=0.08)


COMBINATIONS = [
    *(
        f"algo={name} model=mlp model.width=4 {typed(NEEDED.get(name, {}))}".strip()
        for name in catalog.built_in("algo")
        if name != "custom"
    ),
    *(f"model={name}" for name in ["lr", "cnn", "two_layer", "resnet18", "resnet56"]),
    "algo=fedbn model=custom model._target_=toy_parts.normed",
    "compress=qsgd compress.bits=2 attack=noise attack.share=1",
    "compress=topk client.optimizer=adamw privacy.adaptive=true",
]
REFUSED = (*NOT_FOR_PRIVATE_CLIENTS, "algo=local", "centralized", "resnet56")


@pytest.mark.parametrize("line", COMBINATIONS)
def test_one_extreme_client_moves_what_reaches_the_server_by_the_clipping_norm_at_most(line):
    rng, client = np.random.default_rng(0), np.repeat(np.arange(5), [4, 4, 4, 4, 4])
    x = rng.normal(size=(20, 1, 8, 8)) * np.array([1, 1, 1, 1e4, 1e30])[client, None, None, None]
    line = f"{arrays(x, np.arange(20) % 3, client)} {line} algo.burn_in_rounds=0 client.epochs=3"
    line += " privacy=gaussian privacy.noise=0 privacy.clip=0.01 data.scale=none"
    if any(name in line for name in REFUSED):
        with (
            pytest.raises(
                UsageError, match=r"without noise|nothing to act on|clients.shares|would bypass"
            ),
            engine_of(line),
        ):
            pass
        return
    with engine_of(line) as (experiment, engine):
        without = first_round(experiment, engine, [0, 1, 2])
        for extreme in (3, 4):
            beside = first_round(experiment, engine, [0, 1, 2, extreme])
            assert beside.mean.keys() <= {"delta", "vote"}
            moved = 5 * (beside.mean["delta"] - without.mean["delta"]).norm()
            assert moved <= 0.01 * 1.001
            assert 5 * abs(beside.mean.get("vote", 0) - without.mean.get("vote", 0)) <= 0.5001
            torch.testing.assert_close(beside.buffers, without.buffers, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("privacy=gaussian", "one of privacy.noise and privacy.epsilon"),
        (f"{PRIVATE} participation=uniform", "participation=poisson"),
        (f"{PRIVATE} participation=fedbuff", "participation=poisson"),
        (f"{PRIVATE} server.weighting=size", "server.weighting=uniform"),
        (f"{PRIVATE} aggregate=median", "several clients' updates"),
        (f"{PRIVATE} attack=alie", "several clients' updates"),
        (f"{PRIVATE} compress=custom compress._target_=toy_parts.Smoothing", "several clients'"),
        (f"{PRIVATE} privacy.adaptive=true", "Raise cohort to 11"),
    ],
)
def test_what_would_void_epsilon_is_refused(line, reason, capsys):
    assert reason in refused(f"{uneven()} {line}", capsys)


def test_epsilon_meets_its_target_and_carries_on_through_resumes_and_branches(capsys):
    def spent(name):
        return metrics_of(f"outputs/{name}")[-1]["privacy/epsilon"]

    line = f"{uneven()} cohort=2 privacy=gaussian"
    assert cli(f"{line} privacy.epsilon=4 rounds=3 name=target") == 0
    assert 3.995 < spent("target") <= 4 and "global weights alone" in capsys.readouterr().out
    assert "depend on rounds" in refused("resume outputs/target rounds=6", capsys)
    longer = f"{line} privacy.epsilon=4 rounds=6 start_from=outputs/target"
    assert "past privacy.epsilon" in refused(longer, capsys)

    assert cli(f"{line} privacy.noise=1 rounds=2 name=a") == cli("resume outputs/a rounds=3") == 0
    assert cli(f"{line} privacy.noise=2 cohort=4 rounds=5 start_from=outputs/a name=b") == 0
    low, high = prv_bounds([(0.4, 1, 3), (0.8, 2, 2)])
    assert low < spent("b") < high

    assert cli(f"{uneven()} rounds=1 name=open") == 0
    assert "not accounted for" in refused(f"{line} privacy.noise=1 start_from=outputs/open", capsys)
