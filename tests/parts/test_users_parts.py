"""A user's part gets what the built-in one gets, or the safe answer."""

import numpy as np
import pytest
import torch
from support import (
    arrays,
    assert_same_results,
    assert_same_run,
    cli,
    refused,
    settings_of,
    simulate,
    uneven,
)

from fedrun.tuning import search


def custom(group, name):
    return f"{group}=custom {group}._target_=declaring_parts.{name}"


@pytest.mark.parametrize("hook", ["gradient", "correction", "loss"])
@pytest.mark.parametrize("more", ["", "participation.stragglers=0.5"])
def test_a_function_that_counts_its_calls_is_the_same_batched(hook, more):
    line = (
        f"{uneven((90, 47, 45, 45, 16, 5))} {custom('algo', 'Counting')} +algo.hook={hook} {more}"
    )
    line += " rounds=2 precision=fp64 client.batch_size=10"
    assert_same_results(simulate(line), simulate(f"{line} engine.batch_clients=1"), 1e-10)


def cox(risks, times):
    """Each row's term of the partial likelihood, with every event observed."""
    return np.array([np.log(np.exp(risks[times >= t]).sum()) for t in times]) - risks


@pytest.mark.parametrize("model", ["lr", "mlp model.width=8"])
def test_a_loss_that_couples_rows_is_of_a_clients_batch_and_of_the_whole_test_split(model):
    rng, client = np.random.default_rng(0), np.repeat(range(3), [30, 30, 17])
    x = rng.normal(size=(77, 3))
    times = np.exp(-x[:, 0] + rng.normal(size=77))
    line = f"{arrays(x, times, client, x_test=x, y_test=times)} {custom('task', 'Cox')}"
    line += f" model={model} precision=fp64 rounds=1 client.epochs=1 client.batch_size=full"
    assert cli(f"{line} name=one") == 0
    run = simulate(line)
    network = run.experiment.network

    def risks(state):
        network.bind_copy(state.weights, {})
        return network(torch.tensor(x)).detach().numpy()[:, 0]

    by_client = [cox(risks(run.states[0])[client == c], times[client == c]) for c in range(3)]
    assert run.metrics[1]["train/loss"] == pytest.approx(np.concatenate(by_client).mean())
    assert run.metrics[1]["test/loss"] == pytest.approx(cox(risks(run.states[1]), times).mean())
    if model == "lr":
        assert cli(f"{line} workers=2 name=two") == 0
        assert_same_run("outputs/one", "outputs/two", 1e-10)


def test_a_loss_made_by_expand_trains():
    line = f"{uneven()} {custom('task', 'BatchMean')} rounds=2 precision=fp64"
    assert_same_results(simulate(line), simulate(f"{uneven()} rounds=2 precision=fp64"), 1e-10)


def test_a_part_that_may_read_rounds_is_neither_extended_nor_shared(capsys):
    line = f"{uneven()} {custom('compress', 'Fading')} algo.burn_in_rounds=2"
    assert cli(f"-m {line} rounds=3,4 algo=fedavg,fedpa name=all") == 0
    for algo in ("fedavg", "fedpa"):
        assert cli(f"{line} rounds=4 algo={algo} name={algo}") == 0
        assert_same_run(f"outputs/{algo}", f"outputs/all/rounds=4,algo={algo}")
    assert "depends_on" in refused("resume outputs/fedavg rounds=5", capsys)

    assert cli(f"{uneven()} {custom('compress', 'Declared')} rounds=1 name=declared") == 0
    assert cli("resume outputs/declared rounds=2") == 0


@pytest.mark.parametrize("how", ["stars", "copy", "union"])
def test_the_servers_state_is_traffic_however_it_is_read_and_values_keep_their_type(how):
    run = simulate(f"{uneven()} {custom('algo', 'Reading')} +algo.how={how} rounds=1")
    assert run.metrics[1]["comm/down_bytes"] == 5 * 2 * 21 * 4
    assert run.metrics[1]["types/float32"] == 1


def test_a_subclass_of_fedpa_is_not_pruned_in_its_burn_in():
    earlier = [search.Trial([0.5], dict.fromkeys(range(101), 1.0), "finished")]
    for more in ("", "algo.burn_in_rounds=60"):
        bars = search.bars(earlier, settings_of(f"{custom('algo', 'MyFedPA')} {more}"))
        assert bars == search.bars(earlier, settings_of(f"algo=fedpa {more}"))
        assert bars != search.bars(earlier, settings_of(more))
