"""A user's module gives plain PyTorch's result on every path, or gets a message."""

import warnings

import numpy as np
import odd_models
import pytest
import torch
from support import arrays, assert_close, cli, model_of, refused, simulate, slow, uneven


def model(name):
    return f"model=custom model._target_=odd_models.{name}"


@pytest.mark.parametrize(
    ("option", "path"),
    [
        ("padding_idx=0", "10 clients batched"),
        ("padding_idx=-1", "10 clients batched"),
        ("scale_grad_by_freq=true", "one client at a time"),
        ("max_norm=2.5", "one client at a time"),
    ],
)
def test_embeddings_batch_rightly_or_not_at_all(option, path):
    line = f"{arrays(*odd_models.token_rows())} {model('Tokens')} +model.{option} rounds=2"
    chosen, alone = (
        simulate(f"{line} precision=fp64 engine.batch_clients={most}") for most in ("auto", 1)
    )
    assert_close(chosen.model, alone.model, 1e-12)
    assert path in chosen.path


def test_a_rare_id_past_the_table_does_not_read_the_next_clients_table():
    x, y, client = odd_models.token_rows()
    x[45, 0] = 20
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        simulate(f"{arrays(x, y, client)} {model('Tokens')} rounds=1 client.batch_size=2")


@pytest.mark.parametrize("precision", ["fp32", "fp64"])
def test_a_complex_buffer_is_kept(precision):
    line = f"{uneven()} {model('Rotary')} precision={precision} name=run"
    assert cli(f"{line} rounds=1") == cli(f"{line} rounds=2") == 0
    assert_close(model_of("outputs/run")["turn"], odd_models.Rotary([6], 3).turn)


def test_large_empty_and_sparse_buffers_are_kept():
    assert simulate(f"{uneven()} {model('Constants')} rounds=2").model["large"] == 2**62 + 1


def test_a_buffer_that_changes_its_size_is_refused(capsys):
    assert "keep its size" in refused(f"{uneven()} {model('Grows')}", capsys)


@pytest.mark.parametrize(
    ("y", "task", "loss"),
    [([0, 0, 0, 1, 2], "multiclass", 0.3133), (np.eye(3)[[0, 0, 0, 1, 2]], "multilabel", 0.3355)],
)
def test_a_logit_of_minus_infinity_rules_a_label_out(y, task, loss):
    x, y = np.ones((5, 2)), np.array(y)
    data = arrays(x, y, [0, 0, 0, 1, 2], x_test=x[:1], y_test=y[:1])
    line = f"{data} {model('RulesOut')} data.task={task} data.min_client_size=3 rounds=1"
    row = simulate(line).metrics[1]
    assert [row["train/loss"], row["test/loss"]] == pytest.approx([loss] * 2, abs=1e-4)


@pytest.mark.parametrize("option", [slow("calls=200"), "calls=3", "inplace=true"])
def test_every_call_of_dropout_has_a_fresh_mask(option):
    simulate(
        f"{uneven()} {model('Dropping')} +model.{option} rounds=0"
    ).experiment.network.module.train()(torch.ones(1, 6))
    masks = odd_models.Dropping.masks
    assert len(set(masks)) == len(masks)
    assert all(0.3 < np.mean(np.array(mask) == 0) < 0.7 for mask in masks)


def test_draws_in_python_are_not_shared_by_batched_clients():
    assert "one client at a time" in simulate(f"{uneven()} {model('RarelySkips')} rounds=0").path


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("CountsCalls", "changes calls as it runs"),
        ("Carries", "changes a tensor as it runs"),
        ("Ending +model.last=log_softmax", ""),
        ("Dropping", ""),
    ],
)
def test_a_model_that_would_mislead_gets_a_warning_before_training(name, warning, capsys):
    assert cli(f"{uneven()} {model(name)} rounds=0 engine.batch_clients=1") == 0
    message = capsys.readouterr().err
    assert warning in message and bool(message) == bool(warning)


def test_batched_attention_shows_no_warning_of_torchs():
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert "batched" in simulate(f"{uneven()} {model('Attends')} rounds=1").path
    assert not caught


@pytest.mark.parametrize("name", ["Median", "OneMedian"])
@pytest.mark.parametrize(
    "more", ["", "engine.batch_clients=1", "model=custom model._target_=toys.Branching"]
)
def test_an_aggregator_inside_client_update_gets_a_warning(name, more, capsys):
    assert cli(f"{uneven()} algo=custom algo._target_=toys.{name} rounds=0 {more}") == 0
    assert "aggregate=custom" in capsys.readouterr().err
