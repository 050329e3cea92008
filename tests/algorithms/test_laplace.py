"""The curvatures and their product, against closed forms and dense linear algebra."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from parts.test_open_round import clients_of, modules_and_rows
from support import arrays, assert_close, engine_of, refused, simulate, uneven
from torch import nn
from torch.func import functional_call, hessian, jacrev

from fedrun import Layout, UsageError
from fedrun.algorithms import gaussians
from fedrun.engine.network.derivatives import hessian_roots

HERE = "algorithms.test_laplace"
CONVERGED = "client.batch_size=full client.epochs=200 client.lr=0.3 precision=fp64 rounds=1"


def least_squares(sizes=(40, 90, 25), noise=0.5):
    """Clients that differ in size, in their true weights and in their inputs' covariance."""
    rng = np.random.default_rng(0)
    xs = [rng.normal(size=(n, 3)) * rng.uniform(0.7, 1.6, 3) for n in sizes]
    ys = [x @ rng.normal(size=3) + rng.normal(0, noise, len(x)) for x in xs]
    x, y = np.vstack(xs), np.concatenate(ys)
    line = arrays(x, y, np.repeat(range(len(sizes)), sizes), x_test=x[:50], y_test=y[:50])
    return f"{line} data.scale=none data.scale_targets=false", np.c_[x, np.ones(len(x))], y


@pytest.mark.parametrize("form", ["full", "kronecker"])
def test_one_round_gives_the_pooled_optimum_and_its_covariance(form):
    line, x, y = least_squares()
    run = simulate(f"{line} {CONVERGED} algo=laplace algo.curvature={form} algo.damping=0")
    state, optimum = run.states[-1], np.linalg.lstsq(x, y, rcond=None)[0]
    np.testing.assert_allclose(state.weights, optimum, atol=1e-6)
    assert (
        np.linalg.norm(simulate(f"{line} {CONVERGED}").states[-1].weights.numpy() - optimum) > 0.1
    )

    class UnitVectors:  # As noise, they make the draws' second moments equal the covariance.
        def normal(self, size):
            return np.eye(4).reshape(size)

    draws = run.experiment.algorithm.posterior_draws(state.weights, state.server, 4, UnitVectors())
    steps = draws - state.weights
    np.testing.assert_allclose(steps.T @ steps, np.linalg.inv(x.T @ x), atol=1e-8)


@pytest.mark.parametrize("damping", [0, 1e-3])
def test_one_large_feature_does_not_hide_the_others_in_single_precision(damping):
    torch.manual_seed(0)
    x = torch.randn(200, 3) * torch.tensor([3000, 1, 1])
    a = x.T @ x / 200
    block = gaussians.Kronecker(torch.arange(3)[None], a, torch.ones(1, 1), damping)
    draws = block.draw(torch.eye(3).double()[:, None]).flatten(1)
    expected = (a.double() + damping * torch.eye(3)).inverse()
    torch.testing.assert_close(draws.T @ draws, expected, rtol=1e-4, atol=1e-12)


def test_many_rounds_keep_improving_by_default_and_a_form_that_may_not_gets_a_warning():
    line = "algo=laplace model=mlp model.width=32 data.train_size=500 eval.every=10"
    line += " client.lr=0.15"  # At the recipe's rate, rounding moves these losses by half.
    run = simulate(f"{line} rounds=30")
    first, second, third = (run.metrics[round]["test/loss"] for round in (10, 20, 30))
    assert third < second < first and second < 0.3  # With Kronecker factors, they rise to 0.68.
    assert "A:1.weight" in run.states[1].server and "diagonal:1.weight" in run.states[2].server
    with engine_of(f"{line} algo.curvature=kronecker") as (experiment, _):
        assert "rises again" in experiment.warnings[-1]


def test_it_warns_that_a_cohort_is_not_everyone():
    line = f"{uneven()} algo=laplace rounds=0"
    assert "cohort=all" in simulate(f"{line} cohort=2").experiment.warnings[0]
    assert not simulate(line).experiment.warnings


def test_with_damping_equal_to_the_weight_decay_it_gives_the_ridge_optimum():
    line, x, y = least_squares()
    run = simulate(f"{line} {CONVERGED} algo=laplace algo.damping=0.2 client.weight_decay=0.2")
    expected = np.linalg.solve(x.T @ x + 0.2 * len(x) * np.eye(4), x.T @ y)
    np.testing.assert_allclose(run.states[-1].weights, expected, atol=1e-6)


def small_cnn(input_shape, outputs):
    side = input_shape[1] - 2
    layers = nn.Conv2d(2, 3, 3), nn.GroupNorm(1, 3), nn.ReLU(True), nn.Flatten()
    network = nn.Sequential(*layers, nn.Linear(3 * side**2, outputs, bias=False))
    return network.to(memory_format=torch.channels_last)


def gauss_newton(module, x, y):
    """The matrix in PyTorch's order of the weights, by Jacobians and Hessians row by row."""
    named = {name: p.detach() for name, p in module.named_parameters()}
    jacobians = jacrev(lambda named: functional_call(module, named, x))(named)
    j = torch.cat([part.flatten(2) for part in jacobians.values()], 2)
    lam = torch.stack([*map(hessian(F.cross_entropy), module(x).detach(), y)])
    return (j.mT @ lam @ j).mean(0)


@pytest.mark.parametrize(("sizes", "side"), [((9, 5, 3), 5), ((1, 1, 1), 3)])
def test_the_three_forms_equal_the_gauss_newton_matrix_where_they_must(sizes, side, monkeypatch):
    monkeypatch.setattr("fedrun.engine.local.plan.Plan.rows_at_once", 4)
    line = f"{uneven(sizes, (2, side, side))} precision=fp64 model=custom"
    with engine_of(f"{line} model._target_={HERE}.small_cnn") as (experiment, engine):
        clients = clients_of(experiment, engine)
        with torch.no_grad():
            weights = clients.train(1)
            full = gaussians.measure(clients, "full")["full"]
            diagonals, factors = clients.gauss_newton_diagonals(), clients.kronecker_factors()
    assert list(diagonals) == list(factors) == ["0.weight", "4.weight"]
    convolution = torch.cat([torch.arange(54).view(3, 18), torch.arange(54, 57)[:, None]], 1)
    blocks = {"0.weight": convolution.flatten(), "4.weight": torch.arange(63, full.shape[1])}
    for row, (module, x, y) in enumerate(modules_and_rows(experiment, clients, weights)):
        expected = gauss_newton(module, x, y)
        assert_close(full[row], expected, 1e-10)
        for name, block in blocks.items():
            assert_close(diagonals[name][row].flatten(), expected.diagonal()[block], 1e-10)
            if side == 3:  # With one row and one position, B ⊗ A is exact.
                a, b = (factor[row].contiguous() for factor in factors[name])
                assert_close(torch.kron(b, a), expected[block][:, block], 1e-10)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", ["full", "diagonal", "kronecker"])
def test_the_product_and_the_draws_equal_dense_linear_algebra(form, seed):
    torch.manual_seed(seed)
    damping, layout, shares = 0.04, Layout(nn.Linear(4, 3)), torch.rand(3).double().softmax(0)
    a, b, h = (x @ x.mT for x in (torch.randn(3, n, 2).double() for n in (5, 3, 15)))
    order = torch.cat([torch.arange(12).view(3, 4), torch.arange(12, 15)[:, None]], 1).flatten()
    if form == "full":
        named, order, precisions = (
            {"full": h},
            torch.arange(15),
            h + damping * torch.eye(15).double(),
        )
    elif form == "diagonal":
        named = {"diagonal:weight": h.diagonal(dim1=1, dim2=2).reshape(3, 3, 5)}
        precisions = (h.diagonal(dim1=1, dim2=2) + damping).diag_embed()
    else:
        named = {"A:weight": a, "B:weight": b}
        damped = (x + 0.2 * torch.eye(x.shape[1]).double() for x in (b, a))
        precisions = torch.stack([*map(torch.kron, *damped)])
    means = torch.randn(3, 15).double()
    means -= shares @ means
    [block] = gaussians.blocks(named, layout, damping)
    assert block.positions.flatten().equal(order)
    precision = torch.tensordot(shares, precisions, 1)
    expected = torch.linalg.solve(precision, shares @ (precisions @ means[:, order, None])[..., 0])
    assert_close(block.solve(shares, means[:, block.positions]).flatten(), expected, 1e-6)

    mean = {name: torch.tensordot(shares, value, 1) for name, value in named.items()}
    if form == "kronecker":
        precision = (
            torch.kron(mean["B:weight"], mean["A:weight"]) + damping * torch.eye(15).double()
        )
    [block] = gaussians.blocks(mean, layout, damping)
    draws = block.draw(torch.eye(15).double().view(15, *block.positions.shape)).flatten(1)
    assert_close(draws.T @ draws, precision.inverse(), 1e-8)


@pytest.mark.parametrize("form", ["full", "diagonal", "kronecker"])
def test_without_damping_a_singular_curvature_gives_the_limit_of_little_damping(form):
    line = f"{uneven((30, 20, 25))} algo=laplace algo.curvature={form} rounds=1"
    none, little = (simulate(f"{line} {more}") for more in ("algo.damping=0", "algo.damping=1e-12"))
    assert none.metrics[-1]["test/loss"] == pytest.approx(little.metrics[-1]["test/loss"], rel=1e-2)
    assert none.states[-1].weights.abs().max() < 5


def test_a_loss_that_curves_downwards_or_not_at_all_has_no_curvature_there():
    z = torch.tensor([[1.0, 2.0]], requires_grad=True)
    roots = hessian_roots(z.prod() + z.square().sum() / 4, z)  # The eigenvalues are 1.5 and −0.5.
    assert_close(roots.mT @ roots, torch.full((1, 2, 2), 0.75), 1e-6)
    assert not hessian_roots(z.abs().sum(), z).any()
    with pytest.raises(UsageError, match="compares the rows"):
        z = torch.randn(4, 1, requires_grad=True)
        hessian_roots(z.logsumexp(0).sum(), z)


def test_a_plain_loss_function_on_a_dataset_equals_the_built_in_task():
    line = "data=custom data._target_=toy_datasets.blobs partition.clients=3 algo=laplace rounds=1"
    line += " precision=fp64 model=mlp model.width=12 client.lr=0.1 eval.samples=3"
    built_in = simulate(line)
    plain = simulate(f"{line} task=custom task._target_=torch.nn.functional.cross_entropy")
    assert_close(plain.model, built_in.model, 1e-7)
    assert plain.metrics[1]["posterior/ece"] == pytest.approx(built_in.metrics[1]["posterior/ece"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("model=mlp algo.curvature=full", "5,000 weights"),
        ("client.class_weight=balanced", "client.class_weight=none"),
        ("aggregate=median", "one by one"),
    ],
)
def test_what_it_cannot_do_is_refused(line, cause, capsys):
    assert cause in refused(f"algo=laplace {line}", capsys)
