import numpy as np
import pytest
from support import arrays, cli, metrics_of, simulate

SIZES, PRECISION = [12, 5, 8], 0.3


@pytest.fixture
def clients():
    rng = np.random.default_rng(0)
    xs = [rng.normal(size=(size, 3)) * rng.uniform(0.5, 1.5, 3) for size in SIZES]
    ys = [x @ rng.normal(size=3) + rng.normal(size=len(x)) for x in xs]
    data = arrays(np.vstack(xs), np.concatenate(ys), np.repeat(range(3), SIZES))
    return xs, ys, f"{data} model.bias=false precision=fp64 client.batch_size=full client.lr=0.1"


@pytest.mark.parametrize("algo", ["fedep", "fedsep"])
def test_it_equals_a_plain_loop_in_natural_parameters(clients, algo):
    xs, ys, line = clients
    more = f"algo.precision={PRECISION} algo.burn_in_rounds=2 server.lr=0.5 server.momentum=0.6"
    run = simulate(f"{line} algo={algo} {more} client.epochs=3 rounds=6")
    total = PRECISION * sum(SIZES)
    eta, velocity, factors, velocities = np.zeros(3), 0, None, np.zeros((3, 3))
    for round in range(1, 7):
        theta, deltas = eta / total, []
        if round == 3:
            factors = np.outer(SIZES, PRECISION * theta)
        for i, (x, y) in enumerate(zip(xs, ys, strict=True)):
            w, ends = theta, []
            for _ in range(3):
                summed = x.T @ (x @ w - y)
                if round > 2:
                    own = factors[i] if algo == "fedep" else eta * len(x) / sum(SIZES)
                    summed += (total - PRECISION * len(x)) * w - (eta - own)
                ends.append(w := w - 0.1 * summed / len(x))
            deltas.append((total * (np.mean(ends, 0) if round > 2 else w) - eta) / 3)
        eta = eta + 0.5 * (velocity := 0.6 * velocity + sum(deltas))
        if round > 2:
            factors += 0.5 * (velocities := 0.6 * velocities + deltas)
    assert run.model["weight"][0].numpy() == pytest.approx(eta / total, abs=1e-10)


def test_its_fixed_point_is_the_pooled_optimum(clients):
    xs, ys, line = clients
    run = simulate(f"{line} algo=fedep algo.precision=0.5 algo.burn_in_rounds=3 client.epochs=20")
    optimum = np.linalg.lstsq(np.vstack(xs), np.concatenate(ys), rcond=None)[0]
    assert run.model["weight"][0].numpy() == pytest.approx(optimum, abs=1e-6)


@pytest.mark.parametrize(
    ("server", "drifts"), [("0.9 server.lr=0.5", True), ("0 server.lr=5", False)]
)
def test_it_warns_where_lagging_factors_drift_away(server, drifts, capsys):
    rng = np.random.default_rng(0)
    x = 0.05 * rng.normal(size=(200, 2))  # a loss that is flatter than the precision
    data = arrays(x, x @ [1.0, -1.0], np.arange(200) // 5)
    line = "algo=fedep algo.precision=0.2 algo.burn_in_rounds=0 model.bias=false cohort=4"
    more = "client.batch_size=full client.lr=0.1 client.epochs=2 rounds=200 eval.every=200"
    assert cli(f"{data} {line} {more} server.momentum={server} name=run") == 0
    norms = [row["update/norm"] for row in metrics_of("outputs/run")[1:]]
    assert (norms[-1] > 100 * norms[0]) == drifts
    assert ("drift away" in capsys.readouterr().err) == drifts
