from unittest.mock import patch

import numpy as np
import pytest
from support import cli, metrics_of, refused, simulate

import fedrun
from fedrun.analysis.least_squares import LeastSquares

PRESET = "experiment=least_squares precision=fp64"


def distance(line):
    run = simulate(f"{PRESET} eval.every=1000 {line}")
    optimum = LeastSquares(run.experiment.settings, run.experiment.data).optimum
    return np.linalg.norm(run.model["weight"][0].numpy() - optimum), run


def test_fedavg_settles_at_its_closed_form_ever_further_from_the_optimum():
    distances = []
    for steps, rounds in [(1, 200), (10, 40), (100, 5)]:
        full = f"client.batch_size=full client.epochs=1 client.steps_per_epoch={steps} server.lr=1"
        found, run = distance(f"{full} rounds={rounds}")
        pulls, targets = [], []
        for client in range(2):
            rows = run.experiment.data.examples_of([client])
            pulls.append(
                np.eye(2)
                - np.linalg.matrix_power(np.eye(2) - 0.2 * rows.x.T @ rows.x / 1000, steps)
            )
            targets.append(pulls[-1] @ np.linalg.lstsq(rows.x, rows.y[:, 0], rcond=None)[0])
        np.testing.assert_allclose(
            run.model["weight"][0], np.linalg.solve(sum(pulls), sum(targets)), atol=1e-8
        )
        distances.append(found)
    assert distances[0] < 1e-8 and 1 < distances[1] < distances[2]


@pytest.mark.slow
def test_fedpa_ends_nearer_with_more_samples():
    lines = ["client.epochs=1 client.steps_per_epoch=100", "algo=fedpa client.epochs=11"]
    fedavg, few, many = (
        np.mean([distance(f"{line} seed={seed}")[0] for seed in range(3)])
        for line in [*lines, "algo=fedpa rounds=20"]
    )
    assert many < few < fedavg and many < fedavg / 3


def test_the_logged_distance_is_to_the_pooled_solution_in_any_dimension():
    line = f"{PRESET} data.dimensions=5 data.clients=4 client.epochs=1 rounds=2"
    rows, result = simulate(line), fedrun.run(line.split())
    train = rows.experiment.data.train
    expected = np.linalg.norm(
        rows.model["weight"].numpy().T - np.linalg.lstsq(train.x, train.y, rcond=None)[0]
    )
    assert result.metrics[2]["optimum/distance"] == pytest.approx(expected)


def test_the_report_draws_the_paths_of_one_seed_on_the_same_contours(capsys, undrawn):
    line = f"{PRESET} client.epochs=3 client.steps_per_epoch=5 rounds=3"
    assert cli(f"-m {line} algo=fedavg,fedpa seed=1,2 name=both") == 0
    assert cli(f"{line} seed=1 data.noise=1 name=other") == 0
    with patch("fedrun.support.drawing.save") as save:
        assert cli("report outputs --paths --plot paths.png") == 0
    assert "leaves out" in capsys.readouterr().err
    _, optimum, *paths = save.call_args.args[0].axes[-1].lines
    train = simulate(f"{line} seed=1 rounds=0").experiment.data.train
    np.testing.assert_allclose(optimum.get_xydata().T, np.linalg.lstsq(train.x, train.y)[0])
    for path, algo in zip(paths, ["fedavg", "fedpa"], strict=True):
        rows = metrics_of(f"outputs/both/algo={algo},seed=1")
        assert path.get_xydata().tolist() == [[r["optimum/w1"], r["optimum/w2"]] for r in rows]
    assert "--plot FILE" in refused("report outputs --paths", capsys)
