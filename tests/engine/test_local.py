"""Local training and aggregation, against a plain PyTorch loop and against sums by hand."""

import numpy as np
import pytest
import torch
import toys
from plain import assert_equals_a_plain_loop
from support import (
    arrays,
    assert_close,
    engine_of,
    first_round,
    simulate,
    slow,
    small_cifar,
    uneven,
)

from fedrun.engine.network.layers import use_keyed_dropout


@pytest.mark.parametrize(
    "model", ["lr", "mlp model.width=5", "mlp model.width=400", "custom model._target_=toys.Odd"]
)
@pytest.mark.parametrize("at_once", [1, "auto"])
@pytest.mark.parametrize(
    "options",
    [
        "client.momentum=0.9 client.weight_decay=0.05",
        "client.reduction=sum client.clip_norm=0.7 client.weight_decay=0.05",
        "client.weight_decay=0.05",
        "client.steps_per_epoch=4 client.momentum=0.5",
        "client.optimizer=adamw client.weight_decay=0.05",
        slow("client.optimizer=adamw client.clip_norm=0.7"),
    ],
)
def test_a_round_equals_a_plain_loop(model, at_once, options):
    common = "precision=fp64 client.batch_size=4 client.epochs=2"
    line = f"{uneven()} {common} model={model} engine.batch_clients={at_once} {options}"
    assert_equals_a_plain_loop(line)


@pytest.mark.parametrize("way", ["twice", "listed", "renorm", "recomputed", "skipped", "spared"])
@pytest.mark.parametrize("step", ["client.momentum=0.5", "client.optimizer=adamw"])
def test_unusual_modules_train_as_in_plain_pytorch(way, step):
    step += " precision=fp64 client.batch_size=4 client.weight_decay=0.1"
    line = f"{uneven()} {step} model=custom model._target_=toys.Unusual +model.way={way}"
    assert_equals_a_plain_loop(line)


def test_odd_modules_keep_their_types_and_their_untouched_weights():
    line = f"{uneven()} model=custom model._target_=toys.Odd client.weight_decay=0.1 server.lr=2"
    before, after = simulate(f"{line} rounds=0").model, simulate(f"{line} rounds=1").model
    for name in ("frozen.weight", "unused.weight", "mask"):
        assert_close(after[name], before[name])
    assert_close(after["first.weight"], after["second.weight"])
    assert not torch.equal(after["first.weight"], before["first.weight"])
    assert_close(after["steps"], torch.tensor(round((23 * 10 + 31 * 5) / 54)))


def test_a_client_smaller_than_the_batch_takes_one_step_per_epoch_and_weighs_its_size():
    data = arrays(np.ones((4, 1)), [1.0, 1, 1, -1], [0, 0, 0, 1])
    line = (
        "data.task=regression model.bias=false client.batch_size=32 client.epochs=2 client.lr=0.5"
    )
    assert simulate(f"{data} {line} rounds=1").model["weight"].item() == pytest.approx(
        0.75 * (3 - 1) / 4
    )


def test_a_task_may_return_expanded_tensors():
    data = arrays(np.ones((4, 1)), [0.5, 1, 2, 3], [0] * 4)
    steps = "client.batch_size=4 client.epochs=2 client.lr=0.25 model.bias=false rounds=1"
    run = simulate(f"{data} {steps} task=custom task._target_=gpu_parts.Expanded")
    assert run.model["weight"].item() == pytest.approx(-0.5)
    assert run.metrics[1]["train/loss"] == pytest.approx((0 - 0.25) / 2)


def test_momentum_does_not_pass_from_one_client_to_the_next():
    with engine_of(f"{uneven()} model=mlp client.momentum=0.9") as (experiment, engine):
        alone = first_round(experiment, engine, [1]).mean["delta"]
        first_round(experiment, engine, [0])
        assert_close(first_round(experiment, engine, [1]).mean["delta"], alone)


def test_the_loss_is_a_mean_over_examples_and_the_drift_a_spread_of_deltas():
    data = arrays(np.ones((32, 1)), [8.0] + [0] * 31, [0] + [1] * 31)
    line = (
        "data.task=regression model.bias=false client.epochs=1 client.batch_size=full client.lr=1"
    )
    for reduction in ("mean", "sum"):
        row = simulate(f"{data} {line} client.reduction={reduction} rounds=1").metrics[1]
        assert row["train/loss"] == pytest.approx(1)
        assert row["update/norm"] == pytest.approx(0.25)
        assert row["update/drift"] == pytest.approx(np.std([8] + [0] * 31))


@pytest.mark.parametrize(
    "options",
    ["server.lr=2", "server.optimizer=adam server.lr=2", "algo=fedpa algo.burn_in_rounds=0"],
)
def test_batch_norm_statistics_are_averaged_directly(options):
    def rows(count, mean):
        return mean + np.resize([1, -1], count) * (0.1 * (count - 1) / count) ** 0.5

    data = arrays(np.r_[rows(10, 0), rows(30, 4)], np.arange(40) % 2, [0] * 10 + [1] * 30)
    line = "model=custom model._target_=toys.Normed client.batch_size=full rounds=1"
    model = simulate(f"{data} {line} {options}").model
    assert model["norm.running_mean"].item() == pytest.approx(3)
    assert model["norm.running_var"].item() == pytest.approx(0.1, rel=1e-5)


def test_one_value_per_channel_uses_the_running_statistics():
    line = "model=resnet18 model.norm=batch client.batch_size=32 client.epochs=1 rounds=1"
    with engine_of(f"{uneven([33, 1], (1, 8, 8))} {line}") as (experiment, engine):
        buffers = first_round(experiment, engine, [0]).buffers
        assert buffers["bn1.num_batches_tracked"] == 2  # a 4×4 map
        assert buffers["layer4.1.bn2.num_batches_tracked"] == 1
        buffers = first_round(experiment, engine, [1]).buffers
        assert_close(buffers["layer4.1.bn2.running_var"], torch.ones(512))
        engine.evaluator.measure(engine.state)
        assert engine.evaluator.test_counts["confusion"].sum() == 17


@pytest.mark.parametrize("augment", [True, False])
def test_a_training_image_varies_by_epoch_and_a_test_image_does_not(augment):
    line = "model=custom model._target_=toys.Recording partition.clients=1 engine.batch_clients=1"
    with engine_of(f"{small_cifar(1)} {line} client.epochs=2 data.augment={augment}") as (
        experiment,
        engine,
    ):
        toys.seen.clear()
        first_round(experiment, engine, [0])
        engine.evaluator.measure(engine.state)
        engine.evaluator.measure(engine.state)
    assert [training for training, _ in toys.seen] == [True, True, False, False]
    first, second, test, test_again = (x for _, x in toys.seen)
    assert torch.equal(first, second) != augment
    assert_close(test, test_again)


def test_dropout_masks_are_fair_and_independent():
    layer = torch.nn.Dropout(0.25)
    key = use_keyed_dropout(layer)

    def mask(value, uses=0):
        key.value, key.uses = torch.tensor(value, dtype=torch.int32), uses
        return layer(torch.ones(200, 500)).flatten()

    first = mask(1)
    assert_close(first, mask(1))
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert first.mean().item() == pytest.approx(1, abs=0.01)
    others = [
        mask(2),
        mask(2**30 + 1),
        *(mask(1, uses) for uses in (1, 63, 64, 128)),
        *(first.roll(lag) for lag in (1, 2, 500, 512)),
    ]
    assert np.abs(np.corrcoef([first, *others])[0, 1:]).max() < 0.015


def test_a_seed_repeats_whatever_is_evaluated_and_algorithms_share_their_draws():
    line = "model=cnn rounds=3 data.train_size=200 client.epochs=2"
    first = simulate(line)
    assert_close(simulate(f"{line} eval.every=3 eval.train=true").model, first.model)
    assert not torch.equal(simulate(f"{line} seed=1").states[0].weights, first.states[0].weights)
    other = simulate(f"{line} algo=scaffold rounds=0")
    assert_close(other.states[0].weights, first.states[0].weights)
    assert other.experiment.data.fingerprints == first.experiment.data.fingerprints
    first_ids, other_ids = (
        run.experiment.sampler.draw(first.states[1]).ids for run in (first, other)
    )
    assert first_ids.tolist() == other_ids.tolist() and len(set(first_ids)) == 10
