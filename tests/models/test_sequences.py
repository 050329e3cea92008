import csv
import io
import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from every_path import assert_same_on_every_path
from plain import Loop, assert_equals_a_plain_loop
from support import (
    arrays,
    assert_close,
    assert_same_results,
    cli,
    data_of,
    metrics_of,
    refused,
    settings_of,
    simulate,
    speeches,
)

import fedrun

MODELS = ["model=lstm model.width=8", "model=transformer model.width=8"]
RNG = np.random.default_rng(0)
LENGTHS = RNG.integers(2, 8, 30)
IDS = RNG.integers(1, 9, (30, 7)) * (np.arange(7) < LENGTHS[:, None])


def of_ids(x, name="data.npz"):
    np.savez(name, x_train=x, x_test=x[::2], client_train=np.arange(30) % 4)
    return f"data=arrays data.path={name} data.task=next_token precision=fp64 client.batch_size=3"


class TokenLoop(Loop):
    def backward(self, model, x, y, client):
        F.cross_entropy(model(x.long()).mT, y.long(), ignore_index=-1).backward()

    def weights(self):
        return np.array([(self.data.targets_of(c) >= 0).sum() for c in range(len(self.data.sizes))])


@pytest.mark.parametrize("model", MODELS)
def test_no_position_sees_a_later_one(model):
    module = simulate(f"{of_ids(IDS)} {model} rounds=1").experiment.network.module
    x = torch.tensor([[1, 2, 3, 4, 5, 6]])
    for place in range(6):
        changed = (module(x) - module(x.index_fill(1, torch.tensor(place), 8))).abs().amax(2)[0]
        assert (changed[:place] == 0).all() and (changed[place:] > 0).all()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("task", ["next_token", "multiclass"])
def test_padding_on_either_side_changes_no_loss_or_metric(model, task):
    def run(x):
        line = f"{of_ids(x)} {model} rounds=2"
        if task == "multiclass":
            line += " data.task=auto " + arrays(x, LENGTHS % 2, x_test=x, y_test=LENGTHS % 2)
        return simulate(line)

    plain = run(IDS)
    on_the_left = np.array([np.roll(row, 7 - n) for row, n in zip(IDS, LENGTHS, strict=True)])
    for other in map(run, [np.pad(IDS, [(0, 0), (0, 4)]), on_the_left]):
        assert_close(other.model, plain.model, 1e-8)
        for tag in [tag for tag in plain.metrics[2] if tag.startswith(("train/", "test/"))]:
            assert other.metrics[2][tag] == pytest.approx(plain.metrics[2][tag])


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("batched", [1, 4])
def test_a_round_and_its_scores_equal_a_plain_loop(model, batched):
    line = f"{of_ids(IDS)} {model} cohort=all engine.batch_clients={batched}"
    run, loop = assert_equals_a_plain_loop(line, TokenLoop, tolerance=1e-8)
    x, y = torch.tensor(IDS[::2, :-1]), torch.tensor(IDS[::2, 1:])
    outputs = loop.model(x)[y > 0]
    loss = F.cross_entropy(outputs, y[y > 0])
    assert run.metrics[1]["test/loss"] == pytest.approx(loss.item())
    assert run.metrics[1]["test/perplexity"] == pytest.approx(loss.exp().item())
    accuracy = (outputs.argmax(1) == y[y > 0]).double().mean().item()
    assert run.metrics[1]["test/accuracy"] == pytest.approx(accuracy)


def test_a_wide_layer_over_positions_equals_a_plain_loop():
    line = f"{of_ids(IDS)} model=transformer model.width=192 model.depth=1 cohort=all"
    sgd = "client.optimizer=sgd engine.batch_clients=1"
    assert_equals_a_plain_loop(f"{line} {sgd}", TokenLoop, tolerance=1e-10)


@pytest.mark.slow
def test_sequences_are_the_same_on_every_path():
    line = f"data=shakespeare data.path={speeches()} data.max_length=9 precision=fp64 rounds=3"
    algos = ["algo=fedpa algo.burn_in_rounds=1", "algo=fedper", "algo=adjusted", "algo=moon"]
    assert_same_on_every_path(
        [f"{line} {model} {algo}" for model, algo in zip(MODELS * 2, algos, strict=True)]
    )


@pytest.mark.parametrize("model", MODELS)
def test_floats_are_read_position_by_position(model):
    line = f"{model} precision=fp64 rounds=1 data.train_size=100"
    assert_same_results(simulate(line), simulate(f"{line} engine.batch_clients=1"), 1e-8)


@pytest.mark.parametrize("length", [2, 5, 80])
def test_windows_hold_every_character_once_and_the_vocabulary_is_the_training_rows(length):
    data = data_of(f"data=shakespeare data.path={speeches()} data.max_length={length}")
    with Path("speeches.csv").open() as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    trained_on = [texts[row] for row in data.source_rows["train"]]
    tokens = data.preparation.tokenizer.tokens
    spelled = "".join(tokens[token] for token in data.train.y[data.train.y >= 0])
    assert spelled == "<end>".join([*trained_on, ""])
    assert set(tokens[4:]) == set("".join(trained_on))
    assert (data.train.x[:, 1:] == data.train.y[:, :-1])[data.train.y[:, 1:] >= 0].all()


def test_tensorflow_federateds_shakespeare():
    for split, roles in {
        "train": {"B": ["to be", "or"], "A": ["no"]},
        "test": {"B": ["be"]},
    }.items():
        with h5py.File(f"shakespeare_{split}.h5", "w") as file:
            for role, snippets in roles.items():
                file[f"examples/{role}/snippets"] = [text.encode() for text in snippets]
    run = simulate("data=shakespeare data.path=. model.width=4 rounds=1")
    assert run.experiment.sampler.sizes.tolist() == [3, 9]
    assert run.experiment.data.client_names == ["A", "B"]


def test_whole_numbers_are_ids_only_for_a_model_that_fails_on_floats(capsys):
    line = arrays(IDS, LENGTHS % 2, x_test=IDS, y_test=LENGTHS % 2)
    assert not simulate(f"{line} model=mlp rounds=1").experiment.network.inputs.tokens
    result = fedrun.run(f"{line} model=custom model._target_=toys.Embedded rounds=2".split())
    np.save("new.npy", IDS)
    capsys.readouterr()
    assert cli(f"predict {result.folder} new.npy") == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    hits = [int(row["prediction"]) for row in rows] == LENGTHS % 2
    assert hits.mean() == pytest.approx(result.metrics[-1]["test/accuracy"])
    np.save("new.npy", IDS + 1)
    assert "ids from 0 to 8" in refused(f"predict {result.folder} new.npy", capsys)


@pytest.mark.parametrize("model", ["model=lr client.lr=1", "model=transformer model.width=16"])
def test_leaf_with_text_trains_and_predicts(model, capsys):
    x = [[str(n), "date", "query", "user", f"a {['bad', 'good'][n % 2]} day"] for n in range(40)]
    Path("l.json").write_text(json.dumps({"user_data": {"u": {"x": x, "y": [0, 1] * 20}}}))
    assert cli(f"data=leaf data.path=l.json {model} rounds=15 name=run") == 0
    assert metrics_of("outputs/run")[-1]["test/accuracy"] == 1
    Path("new.csv").write_text("text\nA good day!\na bad day\n")
    capsys.readouterr()
    assert cli("predict outputs/run new.csv") == 0
    assert [line[0] for line in capsys.readouterr().out.splitlines()[1:]] == ["1", "0"]


def test_predict_continues_a_text(capsys):
    Path("t.csv").write_text("text\n" + "abcabcabc\n" * 20)
    line = "data=text data.path=t.csv task=next_token model=transformer model.width=16"
    assert cli(f"{line} partition.clients=2 client.lr=0.03 rounds=15 name=run") == 0
    Path("new.csv").write_text("text\nab\nabca\n")
    capsys.readouterr()
    assert cli("predict outputs/run new.csv") == 0
    assert [line[0] for line in capsys.readouterr().out.splitlines()[1:]] == ["c", "b"]


def test_a_models_recipe_replaces_the_datas_and_gives_way_to_what_is_typed():
    settings = settings_of("data=text model=lstm algo=fedadam client.epochs=7")
    assert (settings.client.optimizer, settings.client.lr) == ("adamw", 0.003)
    assert (settings.server.optimizer, settings.client.epochs) == ("adam", 7)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model=mlp", "model=lstm"),
        ("model=lstm partition=shards", "has none"),
        ("model=transformer model.width=6", "multiple"),
        ("model=lstm attack=label_flip", "needs classes"),
        ("data=digits model=lstm", "no sequences"),
    ],
)
def test_what_does_not_fit_sequences_is_refused(line, message, capsys):
    assert message in refused(f"{of_ids(IDS)} {line}", capsys)
