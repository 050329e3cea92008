"""Calibration, the posterior predictive, and the spread that `predict` gives."""

import csv
import io

import numpy as np
import pytest
import torch
from algorithms.test_laplace import CONVERGED, least_squares
from sklearn.metrics import brier_score_loss, log_loss
from support import (
    arrays,
    assert_close,
    assert_same_run,
    cli,
    metrics_of,
    refused,
    simulate,
    uneven,
)
from torch.func import functional_call, jvp

import fedrun
from fedrun.analysis import figures
from fedrun.engine.scoring.ensemble import Ensemble, draw_weights
from fedrun.engine.scoring.tally import Scored, Tally
from fedrun.support.tags import lower_is_better
from fedrun.tasks.multiclass import Multiclass
from fedrun.tasks.regression import Regression


def plain_ece(probabilities, y):
    confidence, is_right = probabilities.max(1), probabilities.argmax(1) == y
    total = 0
    for low in range(15):
        rows = (confidence > low / 15) & (confidence <= (low + 1) / 15)
        if rows.any():
            total += rows.mean() * abs(confidence[rows].mean() - is_right[rows].mean())
    return total


@pytest.mark.parametrize(("classes", "scale"), [(2, 1), (3, 0), (7, 3), (20, 100)])
def test_calibration_metrics_equal_a_plain_loop_and_scikit_learn(classes, scale):
    torch.manual_seed(classes)
    logits, y = scale * torch.randn(300, classes).double(), torch.arange(300) % classes
    tally, targets = Tally(Multiclass()), torch.eye(classes).double()[y]
    for rows in torch.arange(300).split(70):
        tally.add(Scored(logits[rows], targets[rows], len(rows), None, {}))
    scores, probabilities = tally.scores(), logits.softmax(1).numpy()
    assert scores["ece"] == pytest.approx(plain_ece(probabilities, y.numpy()))
    assert scores["brier"] == pytest.approx(brier_score_loss(y, probabilities, scale_by_half=False))
    assert all(lower_is_better(tag, {}) for tag in ("val/ece", "posterior/brier", "personal/ece"))


def test_the_reliability_plot_shows_each_bins_confidence_and_accuracy():
    logits = torch.tensor([[0.9, 0.1]] * 4 + [[0.45, 0.55]]).log()
    counts = Multiclass().counts(logits, torch.eye(2)[[0, 0, 0, 1, 1]])
    data = simulate("rounds=0").experiment.data
    del counts["confusion"]
    [axes] = figures.plot_test_results(data, counts, counts)["test/reliability"].axes
    assert [line.get_label() for line in axes.lines[1:]] == ["model", "posterior predictive"]
    np.testing.assert_allclose(axes.lines[1].get_xydata(), [[0.55, 1], [0.9, 0.75]], atol=1e-6)


def test_laplaces_predictive_is_that_of_the_linearised_network():
    line = f"{uneven()} algo=laplace model=mlp model.width=16 client.lr=0.2"
    run = simulate(f"{line} eval.samples=5 rounds=3")
    experiment, state = run.experiment, run.states[-1]
    network, test = experiment.network, experiment.data.held_out["test"]
    x, views = torch.tensor(test.x).float(), network.layout.views
    outputs = []
    for draw in draw_weights(experiment.algorithm, state, experiment.settings, 5):
        at = (views(state.weights),), (views(draw - state.weights),)
        outputs.append(sum(jvp(lambda named: functional_call(network.module, named, x), *at)))
    mean = torch.stack(outputs).double().softmax(2).mean(0).numpy()
    last = run.metrics[-1]
    assert last["posterior/loss"] == pytest.approx(log_loss(test.y, mean), rel=1e-4)
    assert last["posterior/accuracy"] == pytest.approx(np.mean(mean.argmax(1) == test.y))
    assert last["posterior/ece"] == pytest.approx(plain_ece(mean, test.y), abs=1e-4)
    assert abs(last["posterior/loss"] - last["test/loss"]) > 0.01


def test_fedpas_draws_are_its_last_models_after_the_burn_in():
    line = f"{uneven()} algo=fedpa algo.burn_in_rounds=2 rounds=7"
    run = simulate(f"{line} eval.samples=3")
    assert_close(run.model, simulate(line).model)
    algorithm, settings = run.experiment.algorithm, run.experiment.settings
    assert [row for row, tags in enumerate(run.metrics) if "posterior/loss" in tags] == [4, 5, 6, 7]
    for round, kept in [(4, [4, 3]), (7, [7, 6, 5])]:
        expected = torch.stack([run.states[earlier].weights for earlier in kept])
        assert draw_weights(algorithm, run.states[round], settings, 3).equal(expected)


@pytest.mark.parametrize(("task", "width"), [("multilabel", 4), ("multiclass", 1)])
def test_single_logits_are_averaged_as_probabilities(task, width):
    torch.manual_seed(0)
    module, x = torch.nn.Linear(3, width, bias=False), torch.randn(6, 3)
    draws = torch.randn(5, width, 3)
    ensemble = Ensemble(module, task, draws.flatten(1), is_linearized=True)
    # The loss of tags is their mean, so its curvature is `width` times too low.
    weights = module.weight + (draws - module.weight) / width**0.5
    expected = (x @ weights.mT).sigmoid().mean(0)
    assert_close(ensemble.mean_outputs(((x,), {})).sigmoid(), expected, 1e-6)


def predicted(line, capsys):
    capsys.readouterr()
    assert cli(f"predict {line}") == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    return {name: np.array([float(row[name]) for row in rows]) for name in rows[0]}


@pytest.mark.parametrize("scale_targets", ["false", "true"])
def test_a_regressions_spread_equals_the_textbook_standard_errors(scale_targets, capsys):
    line, x, y = least_squares(noise=3)
    line += f" {CONVERGED} algo=laplace algo.damping=0 data.scale_targets={scale_targets}"
    assert cli(f"{line} name=run") == 0
    np.save("new.npy", 3 * x[:5, :3])
    columns = predicted("outputs/run new.npy --samples 600", capsys)
    new, optimum = np.c_[3 * x[:5, :3], np.ones(5)], np.linalg.lstsq(x, y, rcond=None)[0]
    noise = np.sqrt(np.mean((x @ optimum - y) ** 2))
    std = noise * np.sqrt(np.diag(new @ np.linalg.inv(x.T @ x) @ new.T))
    assert metrics_of("outputs/run")[-1]["posterior/noise"] == pytest.approx(noise)
    np.testing.assert_allclose((columns["prediction"] - new @ optimum) / std, 0, atol=0.15)
    np.testing.assert_allclose(columns["std_prediction"], std, rtol=0.1)
    np.testing.assert_allclose(columns["std_target"], np.hypot(columns["std_prediction"], noise))


@pytest.mark.parametrize("algo", ["laplace", "fedpa algo.burn_in_rounds=0"])
def test_predict_gives_the_logged_predictive_also_after_a_resume(algo, capsys):
    line = f"{uneven()} algo={algo} model=mlp model.width=12 eval.samples=3 device=cpu"
    assert cli(f"{line} rounds=4 name=run") == cli(f"{line} rounds=3 name=resumed") == 0
    assert cli("resume outputs/resumed rounds=4") == 0
    assert_same_run("outputs/run", "outputs/resumed")
    data = np.load("data.npz")
    np.save("new.npy", data["x_test"])
    columns = predicted("outputs/resumed new.npy --samples 3", capsys)
    mean = np.stack([columns[f"p_{label}"] for label in range(3)], 1)
    logged = metrics_of("outputs/run")[-1]["posterior/loss"]
    assert log_loss(data["y_test"], mean) == pytest.approx(logged, rel=1e-4)
    assert columns["std_p_0"].max() > 1e-3


def test_a_run_without_a_posterior_says_so(capsys):
    line = arrays(np.eye(6), np.arange(6) % 2, np.arange(6) // 3)
    assert cli(f"{line} eval.samples=3 rounds=1 name=run") == 0
    assert "FedAvg has no posterior" in capsys.readouterr().err
    np.save("new.npy", np.eye(6))
    assert "holds no posterior" in refused("predict outputs/run new.npy --samples 3", capsys)
    assert "from 2 to" in refused("predict outputs/run new.npy --samples 1", capsys)


@pytest.mark.parametrize("change", ["eval.samples=0", "algo.burn_in_rounds=9"])
def test_a_branch_does_not_take_its_origins_models_for_recent_ones(change, capsys):
    line = f"{uneven()} algo=fedpa algo.burn_in_rounds=0 eval.samples=3"
    assert cli(f"{line} rounds=3 name=origin") == 0
    assert cli(f"{line} {change} rounds=5 start_from=outputs/origin name=branch") == 0
    assert "posterior/loss" not in metrics_of("outputs/branch")[-1]
    np.save("new.npy", np.eye(6))
    assert "holds no posterior" in refused("predict outputs/branch new.npy --samples 3", capsys)


class Doubled(Regression):
    def loss(self, outputs, targets):
        return 2 * super().loss(outputs, targets)


def test_a_regression_loss_of_unknown_scale_gets_no_spread(capsys):
    line = f"{least_squares()[0]} algo=laplace eval.samples=3 task=custom"
    assert "scale of the loss" in refused(
        f"{line} task._target_=engine.test_posterior.Doubled", capsys
    )


def test_python_gives_each_draws_outputs_for_a_module_that_was_passed_as_an_object():
    _, x, y = least_squares(noise=3)
    x, y = torch.tensor(x[:, :3]), torch.tensor(y)[:, None]
    settings = {"data": torch.utils.data.TensorDataset(x, y), "data.test_fraction": 0}
    settings |= {"model": torch.nn.Linear(3, 1), "task": "regression", "algo": "laplace"}
    settings |= {"partition": "iid", "partition.clients": 3, "rounds": 1, "precision": "fp64"}
    result = fedrun.run(settings)
    outputs = result.posterior(400)(x[:4])
    rows = torch.cat([x, torch.ones_like(y)], 1)
    variance = (rows[:4] @ (rows.T @ rows).inverse() @ rows[:4].T).diagonal()
    std = result.metrics[-1]["posterior/noise"] * variance.sqrt()
    np.testing.assert_allclose(outputs.std(0)[:, 0], std, rtol=0.12)
    assert_close(outputs.mean(0), result.model()(x[:4]), 0.2 * std.max().item())
