import numpy as np
import pytest
import torch
from support import (
    arrays,
    assert_close,
    assert_same_run,
    cli,
    metrics_of,
    model_of,
    refused,
    settings_of,
    simulate,
)

from fedrun.analysis.ntk.theorem import TheoremObserver
from fedrun.engine.setup.experiment import Experiment

PRESET = "experiment=ntk_theorem"


def observer(line):
    experiment = Experiment(settings_of(f"{PRESET} {line}"))
    return TheoremObserver(experiment), experiment


def observed(line):
    run, watcher, history = simulate(f"{PRESET} eval.every=1000 {line}"), observer(line)[0], []
    weights = [run.experiment.network.layout.views(state.weights) for state in run.states]
    for state in run.states:
        history.append(watcher.measure(run.states[max(state.round - 1, 0)], state, history))
    return {
        tag[4:]: np.array([row.get(tag, np.nan) for row in history]) for tag in history[-1]
    }, weights


def test_h0_is_the_gram_matrix_of_the_jacobians_and_approaches_the_infinite_kernel():
    watcher, experiment = observer("model.width=64")
    module = experiment.network.module
    jacobian = torch.stack(
        [torch.autograd.grad(module(x[None]), module.u)[0].flatten() for x in watcher.x]
    )
    assert_close(watcher.h0, jacobian @ jacobian.T, 1e-12)
    wider = [observer(f"model.width={width}")[0] for width in (1024, 16384)]
    gaps = [(ntk.h0 - ntk.h_inf).norm() for ntk in (watcher, *wider)]
    assert gaps[0] > 3 * gaps[1] > 9 * gaps[2]


@pytest.mark.parametrize(
    "line",
    [
        "model.width=4096",
        (
            "model.width=256 partition=dirichlet partition.convention=per_class "
            "server.lr=0.5 client.epochs=3"
        ),
    ],
)
def test_the_next_error_is_the_error_plus_c1_to_c4(line):
    tags, _ = observed(f"{line} rounds=5")
    np.testing.assert_allclose(
        sum(tags[f"c{n}"] for n in range(1, 5))[1:], np.diff(tags["error"]), rtol=1e-8
    )
    assert (tags["kernel_drift"] < tags["kernel_drift_bound"])[1:].all()
    assert all((tags[f"c{n}"] < tags[f"c{n}_bound"])[1:].all() for n in range(1, 5))
    assert (tags["perp"] < tags["perp_bound"])[1:].all()


def test_each_term_follows_its_definition():
    """Written out neuron by neuron, with autograd for the local steps."""
    line = "model.width=40 data.train_size=6 partition.clients=2 client.epochs=2"
    (tags, weights), (watcher, experiment) = observed(f"{line} rounds=1"), observer(line)
    x, y, a, u, after = watcher.x, watcher.y, watcher.a, weights[0]["u"], weights[1]["u"]

    def f(w):
        return (x @ w.T).relu() @ a / 40**0.5

    local = {}
    for c in range(2):
        local[c, 0] = u
        for k in range(2):
            w = local[c, k].clone().requires_grad_()
            local[c, k + 1] = (
                w.detach()
                - 0.1 * torch.autograd.grad(((f(w) - y)[3 * c : 3 * c + 3] ** 2).sum() / 2, w)[0]
            )
    radius = max((w - u).norm(dim=1).max() for w in [after, *local.values()])
    r, c1, c2, c3 = y - f(u), 0, 0, 0
    for i, neuron in np.ndindex(6, 40):
        outside = abs(u[neuron] @ x[i]) <= radius
        c3 -= (
            2
            * r[i]
            * outside
            * a[neuron]
            * ((after[neuron] @ x[i]).relu() - (u[neuron] @ x[i]).relu())
            / 40**0.5
        )
        for j, k in np.ndindex(6, 2):
            w = local[j // 3, k]
            term = (
                0.1
                * r[i]
                * (x[i] @ x[j])
                / 40
                * (u[neuron] @ x[i] >= 0)
                * (w[neuron] @ x[j] >= 0)
                * (y - f(w))[j]
            )
            c1, c2 = c1 - term, c2 + term * outside
    expected = [c1, c2, c3, ((f(after) - f(u)) ** 2).sum(), radius]
    assert c2 != 0
    np.testing.assert_allclose(
        [tags[name][1] for name in ("c1", "c2", "c3", "c4", "radius")], expected, rtol=1e-9
    )

    outside = (x @ u.T).abs() <= radius
    v2 = (outside * ((x @ after.T).relu() - (x @ u.T).relu())) @ a / 40**0.5
    step = ((local[0, 2] + local[1, 2]) / 2 - u).norm(dim=1).max()
    test = experiment.data.held_out["test"]
    outputs = (torch.tensor(test.x).double() @ after.T).relu() @ a / 40**0.5
    test_error = (outputs - torch.tensor(test.y[:, 0])).abs().clamp(max=1).mean()
    # With η = 0.1, η_g = 1, N = 2, K = 2 and n = 6, the factor 1 + 2ηnK is 3.4.
    lam, largest = torch.linalg.eigvalsh(watcher.h0)[[0, -1]]
    bounds = {
        "c1_bound": 0.1 * (-2 * lam + 48 * radius * 3.4 + 4.8 * largest),
        "c2_bound": 0.8 * 12 * radius * 3.4,
        "c3_bound": 0.8 * 12 * radius * 3.4,
        "c4_bound": 0.01 * 144 * 3.4**2,
    }
    expected = {name: float(bound * (r @ r)) for name, bound in bounds.items()}
    expected |= {"v2": v2.norm().item(), "delta_u": step.item(), "test_error": test_error.item()}
    assert {name: tags[name][1] for name in expected} == pytest.approx(expected)


@pytest.mark.slow
def test_the_bound_holds_and_width_improves_the_forecast_and_cuts_the_movement():
    narrow, wide = observed("model.width=256")[0], observed("")[0]
    assert (wide["error"][1:] < wide["bound"][1:]).all()
    misses = [np.abs(tags["forecast"] / tags["error"] - 1).max() for tags in (narrow, wide)]
    assert misses[1] < min(0.1, misses[0])
    assert 3 < narrow["movement"][-1] / wide["movement"][-1] < 5.5


def test_more_clients_converge_more_slowly():
    errors = [
        observed(f"model.width=256 rounds=20 partition.clients={n}")[0]["error"][-1]
        for n in (2, 5, 20)
    ]
    assert errors[0] < errors[1] < errors[2]


def test_the_diagnostics_change_no_weight_and_survive_a_resume(capsys):
    line = f"{PRESET} model.width=256 eval.train=true device=cpu"
    assert (
        cli(f"{line} rounds=4 name=on") == cli(f"{line} rounds=4 name=off ntk.enabled=false") == 0
    )
    assert "(in use: 256)" in capsys.readouterr().out
    assert_close(model_of("outputs/on"), model_of("outputs/off"))
    last = metrics_of("outputs/on")[-1]
    assert last["ntk/error"] == pytest.approx(200 * last["train/global_loss"])
    assert cli(f"{line} rounds=2 name=resumed") == cli("resume outputs/resumed rounds=4") == 0
    assert_same_run("outputs/on", "outputs/resumed")


def test_what_lies_outside_the_theory_gets_a_message(capsys):
    message = refused(f"{PRESET} algo=fedprox cohort=2 client.momentum=0.9", capsys)
    assert "algo=fedavg client.momentum=0 cohort=all" in message
    x = np.random.default_rng(0).normal(size=(2001, 4))
    line = f"{PRESET} data.train_size=null"
    assert "too many" in refused(f"{line} {arrays(x, x[:, 0])}", capsys)
    assert "Rows 2 and 6" in refused(f"{line} {arrays(np.r_[x[:6], x[2:3]], x[:7, 0])}", capsys)
    with_zero = arrays(np.r_[x[:3], -x[:3], [[0] * 4]], x[:7, 0])
    assert "Row 6 of a split is zero" in refused(f"{line} {with_zero}", capsys)
    assert "row 6 has norm 0" in refused(
        f"{line} {arrays(np.r_[np.eye(6), [[0] * 6]], x[:7, 0])} data.unit_norm=false", capsys
    )
