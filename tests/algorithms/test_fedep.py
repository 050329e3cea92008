import numpy as np
import pytest
from support import arrays, every_third, settings_of, simulate

from fedrun.errors import Diverged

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
    more = f"algo.precision={PRECISION} algo.burn_in_rounds=2 server.lr=0.5"
    run = simulate(f"{line} algo={algo} {more} client.epochs=3 rounds=6")
    total = PRECISION * sum(SIZES)
    eta, factors = np.zeros(3), None
    for round in range(1, 7):
        theta, deltas = eta / total, []
        if round == 3:
            factors = np.outer(SIZES, PRECISION * theta)
        for i, (x, y) in enumerate(zip(xs, ys, strict=True)):
            w, ends = theta, []
            for _ in range(3):
                summed = x.T @ (x @ w - y)
                if round > 2:
                    factor = factors[i] if algo == "fedep" else eta * len(x) / sum(SIZES)
                    summed += (total - PRECISION * len(x)) * w - (eta - factor)
                ends.append(w := w - 0.1 * summed / len(x))
            deltas.append((total * (np.mean(ends, 0) if round > 2 else w) - eta) / 3)
        eta = eta + 0.5 * sum(deltas)
        if round > 2:
            factors += 0.5 * np.array(deltas)
    assert run.model["weight"][0].numpy() == pytest.approx(eta / total, abs=1e-10)


FEDEP = "algo=fedep algo.precision=0.5 algo.burn_in_rounds=3"
FEDBUFF = "participation=fedbuff cohort=1 participation.concurrency=2"
FEDBUFF_OF_TWO = f"{FEDBUFF} cohort=2 participation.concurrency=3 server.lr=0.3"


@pytest.mark.parametrize(
    "more",
    every_third(
        [
            FEDEP,
            f"{FEDEP} server.lr=0.5 server.momentum=0.9",
            f"{FEDEP} server.optimizer=adagrad server.lr=0.3",
            f"{FEDEP} participation.dropout=0.3",
            f"{FEDEP} participation.stragglers=0.5",
            f"{FEDEP} participation=poisson cohort=2",
            f"{FEDEP} client.reduction=sum client.lr=0.01",
            f"{FEDEP} {FEDBUFF} server.lr=0.3 rounds=450",
            "algo=scaffold participation=by_size cohort=2",
            f"algo=scaffold {FEDBUFF_OF_TWO}",
            f"algo=feddyn algo.alpha=1 {FEDBUFF_OF_TWO}",
        ]
    ),
)
def test_the_fixed_point_is_the_pooled_optimum(clients, more):
    xs, ys, line = clients
    run = simulate(f"{line} client.epochs=8 rounds=200 eval.every=200 {more}")
    optimum = np.linalg.lstsq(np.vstack(xs), np.concatenate(ys), rcond=None)[0]
    assert run.model["weight"][0].numpy() == pytest.approx(optimum, abs=1e-5)


def test_a_recipes_server_momentum_does_not_carry_sampled_clients_away():
    rng = np.random.default_rng(0)
    x = 0.05 * rng.normal(size=(200, 2))  # a loss that is flatter than the precision
    data = arrays(x, x @ [1.0, -1.0], np.arange(200) // 5)
    line = "algo=fedep algo.precision=0.2 algo.burn_in_rounds=0 model.bias=false cohort=4"
    more = "client.batch_size=full client.lr=0.1 client.epochs=2 rounds=200 eval.every=200"
    run = simulate(f"{data} {line} {more} data.scale=none server.momentum=0.9 server.lr=0.5")
    norms = [row["update/norm"] for row in run.metrics[1:]]
    assert max(norms[100:]) < 2 * max(norms[:100])


def test_it_downloads_what_fedavg_does(clients):
    line = f"{clients[2]} rounds=3 algo.burn_in_rounds=1"
    fedep, fedavg = (simulate(f"{line} algo={algo}").metrics[-1] for algo in ("fedep", "fedavg"))
    assert fedep["comm/down_bytes"] == fedavg["comm/down_bytes"] == 3 * 3 * 3 * 8


@pytest.mark.parametrize("algo", ["fedep", "fedsep"])
def test_the_precision_suits_a_client_with_one_row_in_thousands(algo):
    rng, client = np.random.default_rng(0), np.repeat([0, 1, 2], [4000, 30, 1])
    x = rng.normal(size=(len(client), 2))
    line = f"{arrays(x, x @ [1.0, -1.0], client)} algo={algo} algo.burn_in_rounds=15 rounds=30"
    line += " client.batch_size=full client.epochs=20 model.bias=false"
    assert simulate(line).model["weight"][0].numpy() == pytest.approx([1, -1], abs=0.01)
    with pytest.raises(Diverged):
        simulate(f"{line} algo.precision=0.05")


def test_feddyn_brings_its_own_server():
    for data in ("cifar100", "femnist", "text", "least_squares"):
        server = settings_of(f"data={data} algo=feddyn").server
        assert (server.optimizer, server.lr, server.momentum) == ("sgd", 1, 0)
