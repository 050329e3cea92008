"""A user's module gets a fast path only if that computes what the module does."""

import own_models
import pytest
from support import assert_same_results, engine_of, simulate, uneven

import fedrun
from fedrun.engine.gradients.perceptron import PerceptronObjective
from fedrun.models.kernels import winograd

STEPS = "precision=fp64 rounds=2 eval.every=2 client.epochs=2 client.batch_size=4 client.lr=0.05"


def own(name):
    return f"model=custom model._target_=own_models.{name}"


def assert_equals_the_module(line, fast=""):
    run = simulate(f"{line} {fast}")
    assert_same_results(run, simulate(f"{line} engine.trace=false"), 1e-10)
    return run


@pytest.mark.parametrize("options", ["client.momentum=0.5", "privacy=dpsgd privacy.noise=0.5"])
def test_a_users_perceptron_gets_the_closed_form(options):
    run = assert_equals_the_module(f"{uneven()} {own('Dense')} {STEPS} {options}")
    assert run.path.endswith("in closed form")


@pytest.mark.parametrize("data", ["data=custom data._target_=toys.tagged", "DENSE"])
def test_a_users_linear_layer_trains_in_its_subspace(data):
    data = data.replace("DENSE", uneven(sizes=(9, 5, 1), shape=(70,)))
    assert "subspace" in assert_equals_the_module(f"{data} {own('OneLayer')} {STEPS}").path


def test_a_network_that_is_no_chain_gets_the_kernels(monkeypatch):
    calls, convolve = [], winograd.convolve_padded
    monkeypatch.setattr(winograd, "convolve_padded", lambda *x: calls.append(1) or convolve(*x))
    data = uneven(sizes=(19, 16), shape=(2, 8, 8))
    line = f"{data} {own('Residual')} {STEPS} client.batch_size=16 client.epochs=1 client.lr=1e-3"
    network = assert_equals_the_module(line).experiment.network
    assert calls and network.has_fast_convolutions and network.wide_layers.count


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("Hooked", "it has hooks"),
        ("Stashing", "forward in own_models.py stores a value"),
        ("Logging", "forward in own_models.py calls append"),
        ("Branching", "it calls bool"),
        ("Reversing", ""),  # The reason depends on the version of PyTorch.
        ("Drawing", "it calls dropout"),
        ("RarelyRandom", "forward in own_models.py draws random numbers"),
    ],
)
def test_a_module_that_does_more_than_compute_runs_as_it_is_written(name, reason):
    with engine_of(f"{uneven()} {own(name)} {STEPS}") as (_, engine):
        assert f"not traced ({reason}" in engine.placement["path"]
        assert engine.runner.trainer.plan.form is None


@pytest.mark.parametrize(
    ("options", "path"),
    [
        (f"{own('Padded')} algo=laplace rounds=1", "up to 2 clients batched"),
        (f"{own('Padded')} +model.is_frozen=true", "up to 2 clients batched"),
        (f"{own('WithEmbedding')} engine.batch_clients=1", "one client at a time"),
    ],
)
def test_the_kernels_suit_layers_that_are_measured_frozen_or_unused(options, path):
    line = f"{uneven(sizes=(8, 8), shape=(2, 8, 8))} {STEPS} {options}"
    assert assert_equals_the_module(line).path == path


def test_a_loss_that_fails_on_the_rows_of_a_trace_still_trains():
    task = "task=custom task._target_=own_models.hardest_three"
    run = simulate(f"{uneven(sizes=(8, 8))} {own('Dense')} {STEPS} {task} client.batch_size=8")
    assert run.path.endswith("not traced (on 2 rows it raises RuntimeError)")


def test_tracing_stops_before_a_side_effect():
    calls = []
    own_models.LENGTHS.clear()
    for trace in ("true", "false"):
        run = simulate(f"{uneven()} {own('Logging')} {STEPS} engine.trace={trace}")
        lengths = run.experiment.network.module.forward.__globals__["LENGTHS"]
        calls.append(list(lengths))
        lengths.clear()
    assert calls[0] == calls[1] != []


@pytest.mark.parametrize("compiles", ["true", "false"])
def test_a_branch_on_the_length_of_a_batch_is_followed(compiles):
    line = f"{uneven(sizes=(8, 7))} {own('OtherForThree')} {STEPS} engine.batch_clients=1"
    run = assert_equals_the_module(line, f"engine.compile={compiles}")
    assert "not traced" not in run.path


@pytest.mark.parametrize("compiles", ["true", "false"])
def test_a_change_that_the_algorithm_makes_to_the_module_is_followed(compiles):
    line = f"{uneven()} {own('Switchable')} {STEPS} algo=custom algo._target_=own_models.Switching"
    run = assert_equals_the_module(line, f"engine.compile={compiles}")
    assert "not traced" not in run.path


def test_a_loss_that_reads_the_weights_rules_out_the_fast_paths():
    task = "task=custom task._target_=own_models.penalised"
    with engine_of(f"{uneven()} {own('Remembered')} {STEPS} {task}") as (_, engine):
        assert engine.placement["path"].endswith("(the loss reads the model's weights)")


def test_a_fast_path_that_disagrees_with_the_module_is_not_taken(monkeypatch):
    gradient = PerceptronObjective.gradient

    def wrong(objective, weights, batch, out, fill):
        result = gradient(objective, weights, batch, out, fill)
        out.mul_(1.01)
        return result

    monkeypatch.setattr(PerceptronObjective, "gradient", wrong)
    run = assert_equals_the_module(f"{uneven()} {own('Dense')} {STEPS}")
    assert run.path.endswith("not traced (a fast path gives other results)")


def test_a_new_loss_does_not_inherit_the_name_of_a_standard_one():
    class Scored(fedrun.tasks.Multiclass):
        def metrics(self, counts):
            return {}

    class Doubled(Scored):
        def loss(self, outputs, targets):
            return 2 * super().loss(outputs, targets)

    class Deeper(Doubled):
        pass

    assert [task.standard_loss for task in (Scored, Doubled, Deeper)] == ["cross_entropy", "", ""]
