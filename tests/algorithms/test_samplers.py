"""FedPA's samplers on least squares, where the posterior has a closed form."""

import numpy as np
import pytest
import torch
from algorithms.test_laplace import least_squares
from parts.test_open_round import clients_of
from support import assert_close, engine_of, simulate, uneven

from fedrun.algorithms.samplers import draw_samples

SGLD = "algo=fedpa algo.sampler=sgld precision=fp64"
SIZES = 90, 40, 25
ROWS = [slice(0, 90), slice(90, 130), slice(130, 155)]


def samples_of(line, sampler):
    with engine_of(line) as started, torch.no_grad():
        return draw_samples(clients_of(*started, ids=(0, 1, 2)), sampler, 40)[0].numpy()


def test_sglds_moments_equal_the_closed_form_within_their_error():
    """With steps of size η, the covariance is exactly [nH(I − ηH/2)]⁻¹."""
    line, x, y = least_squares(SIZES)
    steps = "client.batch_size=full client.epochs=1540 client.steps_per_epoch=4 client.lr=0.4"
    samples = samples_of(f"{line} {SGLD} {steps} client.momentum=0.9", "sgld")
    for own, rows, n in zip(samples, ROWS, SIZES, strict=True):
        h = x[rows].T @ x[rows] / n
        root = np.linalg.cholesky(n * h @ (np.eye(4) - 0.2 * h))
        whitened = (own - np.linalg.lstsq(x[rows], y[rows], rcond=None)[0]) @ root
        # The standard errors of 1,500 samples are about 0.03 for the means, and 0.04 here.
        np.testing.assert_allclose(whitened.mean(0), 0, atol=0.12)
        np.testing.assert_allclose(np.cov(whitened.T), np.eye(4), atol=0.14)


def test_iterate_averagings_mean_is_the_clients_optimum():
    line, x, y = least_squares(SIZES)
    steps = "client.batch_size=5 client.epochs=140 client.lr=0.02 precision=fp64"
    samples = samples_of(f"{line} algo=fedpa {steps} engine.subspace=false", "iasg")
    for own, rows in zip(samples, ROWS, strict=True):
        optimum = np.linalg.lstsq(x[rows], y[rows], rcond=None)[0]
        np.testing.assert_allclose(own.mean(0), optimum, atol=0.03)


def test_sglds_covariance_is_scaled_by_the_clients_size_in_the_delta_and_the_strength():
    line = f"{least_squares(SIZES)[0]} {SGLD} client.batch_size=full client.epochs=50 rounds=1"
    line += " algo.burn_in_rounds=0 algo.burn_in_epochs=40 algo.shrinkage=2 client.lr=0.1"
    theta, strength = 0, 0
    for own, n in zip(samples_of(line, "sgld"), SIZES, strict=True):
        covariance = n * np.cov(own.T)
        theta += n / 155 * np.linalg.solve(np.eye(4) / 19 + 18 / 19 * covariance, own.mean(0))
        strength += n / 155 * 2 * 9 * np.linalg.eigvalsh(covariance)[-1]
    run = simulate(line)
    np.testing.assert_allclose(run.states[-1].weights, theta, atol=1e-9)
    assert run.metrics[-1]["fedpa/strength"] == pytest.approx(strength, rel=1e-5)


def test_sgld_on_a_summed_loss_equals_a_longer_step_on_the_mean():
    line = (
        f"{least_squares((20, 20))[0]} {SGLD} client.batch_size=10 algo.burn_in_rounds=0 rounds=2"
    )
    summed = simulate(f"{line} client.reduction=sum client.lr=0.01")
    assert_close(summed.model, simulate(f"{line} client.lr=0.1").model, 1e-10)


def test_the_burn_in_before_sgld_is_fedavg_with_its_momentum():
    line = f"{uneven()} model=mlp client.momentum=0.9 client.lr=0.01 rounds=2 precision=fp64"
    run = simulate(f"{line} {SGLD}")
    assert_close(run.model, simulate(line).model)
    assert run.metrics[-1]["fedpa/strength"] == 0
