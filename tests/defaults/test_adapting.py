"""What fedrun chooses where the user has not, and that the choice is shown, stored and kept."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import ordinary_data
import pytest
import torch
from ordinary_data import write_arrays, write_csv
from sklearn.datasets import dump_svmlight_file, load_diabetes, load_digits, load_wine
from support import assert_close, assert_same_run, cli, metrics_of, record_of, refused, simulate

import fedrun
from fedrun.config.compose import Composer
from fedrun.data.prepare.scaling import FeatureScaling, TargetScaling


def predicted(line, capsys):
    capsys.readouterr()
    assert cli(f"predict {line}") == 0
    return [row["prediction"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))]


def held_out_rows(folder):
    return np.load(f"{folder}/partition.npz")["test_rows"]


def test_scores_and_predictions_of_standardised_targets_are_in_their_unit(capsys):
    line, x, y, _ = ordinary_data.large_targets()
    assert cli(f"{line} rounds=5 precision=fp64 client.lr=1e-9 eval.train=true name=still") == 0
    still = metrics_of("outputs/still")[-1]
    trained_on = np.delete(y, held_out_rows("outputs/still"))
    assert still["train/loss"] == pytest.approx(trained_on.var() / 2)
    assert still["train/global_loss"] == pytest.approx(trained_on.var() / 2)

    assert cli(f"{line} rounds=5 precision=fp64 name=run") == 0
    assert "data.scale_targets=true, since" in capsys.readouterr().out
    errors = (np.array(predicted("outputs/run houses.csv", capsys), float) - y)[
        held_out_rows("outputs/run")
    ]
    last = metrics_of("outputs/run")[-1]
    assert last["test/rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert last["test/loss"] == pytest.approx(np.mean(errors**2) / 2)
    middle = torch.zeros(1, x.shape[1], dtype=torch.float64)
    assert fedrun.load("outputs/run").model()(middle).item() == pytest.approx(2e5, rel=0.05)


def test_scale_none_leaves_features_and_targets_as_they_are():
    line, x, y, _ = ordinary_data.large_targets()
    data = simulate(f"{line} data.scale=none data.test_fraction=0 rounds=0").experiment.data
    assert np.array_equal(data.train.x, x) and np.array_equal(data.train.y[:, 0], y)


def test_an_unstable_rate_is_halved_shown_stored_and_kept(capsys):
    line = ordinary_data.correlated_features()[0]
    assert cli(f"{line} rounds=4 name=whole") == 0
    assert "client.lr=0.025, since a larger one is unstable" in capsys.readouterr().out
    assert fedrun.load("outputs/whole").settings["client.lr"] == 0.025
    assert "lr: 0.025" in Path("outputs/whole/config.yaml").read_text()

    assert cli(f"{line} rounds=1 name=parts") == cli("resume outputs/parts rounds=2") == 0
    assert cli(f"{line} rounds=4 name=parts") == 0
    assert cli(f"{line} rounds=4 client.lr=0.025 name=typed") == 0
    for name in ("parts", "typed"):
        assert_same_run("outputs/whole", f"outputs/{name}")
    assert record_of("outputs/parts")["asked"]["client.lr"] == 0.05
    assert "0.025 -> 0.05" in refused(f"{line} rounds=4 client.lr=0.05 name=whole", capsys)
    assert "0.025 -> 0.05" in refused(f"{line} rounds=4 name=typed", capsys)


def test_a_typed_rate_stays_and_a_run_that_blows_up_has_diverged(capsys):
    line = ordinary_data.correlated_features()[0]
    assert cli(f"{line} client.lr=0.05 precision=fp64 rounds=10 name=run") == 3
    assert "the untrained model's loss" in capsys.readouterr().err
    assert record_of("outputs/run")["status"] == "diverged"


def test_a_rate_in_a_users_file_counts_as_typed_and_benchmarks_keep_theirs():
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/x.yaml").write_text("# @package _global_\nclient: {lr: 0.05}")

    def is_open(*overrides):
        return "client.lr" in Composer("mine").run(overrides).settings.adaptable

    assert is_open("data=table") and is_open("data=text", "algo=fedadam")
    assert not is_open("data=table", "experiment=x")
    assert not any(is_open(f"data={name}") for name in ("cifar100", "stackoverflow", "digits"))


@pytest.mark.parametrize(("tags", "is_adapted"), [(4, True), (100, False)])
def test_the_text_recipes_rate_changes_only_for_few_tags(tags, is_adapted):
    ids = np.random.default_rng(0).integers(500, size=(1500, 10))
    words = [" ".join(f"w{word}" for word in row) for row in ids]
    rows = (f"{words[row]},t{row % tags}|t{(row + 1) % tags}" for row in range(1500))
    Path("texts.csv").write_text("\n".join(["text,tags", *rows]))
    line = "data=text data.path=texts.csv data.text=text data.label=tags partition=iid rounds=0"
    assert ("client.lr" in simulate(line).experiment.choices.reasons) == is_adapted


@pytest.mark.parametrize("kind", ordinary_data.KINDS)
def test_finding_the_rate_changes_no_bit_of_the_run(kind):
    line = f"{kind()[0]} rounds=4"
    found = simulate(line)
    typed = simulate(f"{line} client.lr={found.experiment.settings.client.lr}")
    assert_close(found.model, typed.model)


def test_seeds_with_different_adapted_rates_share_a_row_and_a_typed_rate_does_not(capsys):
    line = f"{ordinary_data.correlated_features()[0]} rounds=1"
    assert cli(f"-m {line} seed=0,1,2 name=all/open") == 0
    assert cli(f"{line} client.lr=0.025 name=all/typed") == 0
    for seed, lr in [(1, 0.0125), (2, 0.05)]:  # as if their clients had been other ones
        path = Path(f"outputs/all/open/seed={seed}/run.json")
        record = json.loads(path.read_text())
        record["settings"]["client"]["lr"] = lr
        if lr == 0.05:
            del record["adapted"]["client.lr"], record["asked"]["client.lr"]
        path.write_text(json.dumps(record))
    capsys.readouterr()
    assert cli("report outputs/all --format csv") == 0
    rows = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert {(row["client.lr"], row["runs"]) for row in rows} == {("auto", "3"), ("0.025", "1")}


@pytest.mark.parametrize("form", ["arrays", "libsvm"])
def test_raw_features_train_and_predict_as_in_a_table(form, capsys):
    x, y = load_wine(return_X_y=True)
    write_csv("wine.csv", [*"abcdefghijklm", "label"], np.c_[x, y].tolist())
    np.savez("wine.arrays", x_train=x, y_train=y)
    Path("wine.arrays.npz").rename("wine.npz")
    np.save("new.npy", x)
    dump_svmlight_file(x, y, "wine.svm")
    path, new = {"arrays": ("wine.npz", "new.npy"), "libsvm": ("wine.svm", "wine.svm")}[form]
    assert cli("data=table data.path=wine.csv rounds=3 precision=fp64 name=table") == 0
    assert cli(f"data={form} data.path={path} rounds=3 precision=fp64 name=other") == 0
    assert_same_run("outputs/table", "outputs/other", 1e-9)
    assert predicted(f"outputs/other {new}", capsys) == predicted("outputs/table wine.csv", capsys)
    branch = f"data={form} data.path={path} precision=fp64 start_from=outputs/other"
    assert "another data.scale" in refused(f"{branch} data.scale=none", capsys)


@pytest.mark.slow
def test_features_of_order_one_are_left_alone_and_so_are_those_that_a_model_scales_itself():
    x, y = load_digits(return_X_y=True)
    assert not simulate(f"{write_arrays('a.npz', x / 16, y)} rounds=0").experiment.choices.reasons
    line = f"{write_arrays('b.npz', 15.5 * x, y)} rounds=0 model=custom model._target_="
    assert "data.scale" in simulate(f"{line}nets.Tiny").experiment.choices.reasons
    for name in ("Dividing", "LookingUp", "Skipping"):
        data = simulate(f"{line}declaring_parts.{name}").experiment.data
        assert not data.preparation.find(FeatureScaling)


def test_a_model_that_fits_the_raw_rows_and_the_ntk_theorem_get_them_as_they_are():
    x = 50 * np.random.default_rng(0).normal(size=(100, 3))
    warm = "rounds=0 model=custom model._target_=declaring_parts.trained_before"
    assert simulate(f"{write_arrays('a.npz', x, x.sum(1))} {warm}").metrics[0]["test/rmse"] < 1e-3
    run = simulate(f"{write_arrays('b.npz', x, x.argmax(1))} {warm}")
    assert run.metrics[0]["test/accuracy"] == 1
    assert not run.experiment.data.preparation.find(FeatureScaling)
    theorem = "experiment=ntk_theorem data.train_size=40 data.binary=false model.width=8 rounds=0"
    data = simulate(f"{theorem} {write_arrays('a.npz', x, x.sum(1))} partition=iid").experiment.data
    assert not data.preparation.find(TargetScaling)


def test_the_loaded_model_takes_the_files_rows_and_a_loaders_raw_rows_are_asked_about():
    line, x, y, _ = ordinary_data.raw_features()
    run = fedrun.run([*line.split(), "rounds=3", "device=cpu"])
    rows = np.load(run.folder / "partition.npz")["test_rows"]
    outputs = run.model()(torch.tensor(x[rows], dtype=torch.float32))
    loss = torch.nn.functional.cross_entropy(outputs, torch.tensor(y[rows]))
    assert loss.item() == pytest.approx(run.metrics[-1]["test/loss"], rel=1e-4)
    with pytest.raises(fedrun.UsageError, match="Standardise them there"):
        fedrun.run({"data": {"x_train": x, "y_train": y}, "device": "cpu"})


@pytest.mark.parametrize("name", ["softmax", "sigmoid"])
def test_a_model_that_gives_probabilities_trains_and_predicts_as_one_that_gives_logits(name):
    line = "rounds=2 precision=fp64 model=custom model._target_=declaring_parts.ending_in"
    assert cli(f"{line} +model.step={name} name=ours") == cli(f"{line} name=plain") == 0
    assert_same_run("outputs/ours", "outputs/plain", 1e-9)
    x = torch.ones(1, 64, dtype=torch.float64)
    ours, plain = (fedrun.load(f"outputs/{run}").model()(x).softmax(1) for run in ("ours", "plain"))
    assert_close(ours, plain, 1e-9)


@pytest.mark.parametrize("form", ["arrays", "table"])
def test_many_whole_numbers_are_asked_about_unless_they_number_classes(form, capsys):
    x, y = load_diabetes(return_X_y=True)

    def line(y):
        path = write_csv("rows.csv", [*"abcdefghij", "label"], np.c_[x, y].tolist())
        return (
            write_arrays("rows.npz", x, y) if form == "arrays" else f"data=table data.path={path}"
        )

    for quantity in (y, np.random.default_rng(0).geometric(0.2, len(y))):
        assert "data.task=regression" in refused(line(quantity), capsys)
    assert simulate(f"{line(y)} data.task=regression rounds=20").metrics[-1]["test/rmse"] < 62
    assert simulate(f"{line(np.arange(len(y)) % 62)} rounds=0").experiment.data.outputs == 62


def test_a_column_that_looks_like_an_id_is_asked_about(capsys):
    noise = np.random.default_rng(0).normal(size=200)
    rows = [[1000 + n, noise[n], int(n >= 100)] for n in range(200)]
    line = f"data=table data.path={write_csv('ids.csv', ['patient_no', 'a', 'label'], rows)}"
    assert "data.exclude=[patient_no]" in refused(line, capsys)
    kept = simulate(f"{line} data.features=[patient_no,a] rounds=0")
    assert kept.experiment.data.input_shape == (2,)


def leaf(users):
    content = {f"u{n}": {"x": x, "y": y} for n, (x, y) in enumerate(users)}
    Path("leaf.json").write_text(json.dumps({"user_data": content}))
    return "data=leaf data.path=leaf.json"


def test_leafs_short_posts_are_learnt_and_predicted(capsys):
    rng = np.random.default_rng(0)
    posts = [
        " ".join([*(f"w{word}" for word in rng.integers(300, size=12)), ["woe", "joy"][n % 2]])
        for n in range(400)
    ]
    line = leaf(([["1", "d", "q", "u", post]], [n % 2]) for n, post in enumerate(posts))
    assert cli(f"{line} eval.every=100 name=run") == 0
    assert metrics_of("outputs/run")[-1]["test/accuracy"] > 0.95
    assert np.mean(np.array(predicted("outputs/run leaf.json", capsys), int)) == pytest.approx(
        0.5, abs=0.05
    )


def test_runs_of_letters_are_read_by_letter_also_on_resuming(capsys):
    rng = np.random.default_rng(0)
    texts = ["".join(letters) for letters in rng.choice(list("abcdefgh"), (400, 6))]
    line = leaf((part, [text[-1] for text in part]) for part in (texts[:200], texts[200:]))
    assert "data.tokenizer=chars" in refused(line, capsys)
    assert cli(f"{line} model=lstm model.width=32 model.depth=1 rounds=1 name=run") == 0
    assert cli("resume outputs/run rounds=8") == 0
    assert metrics_of("outputs/run")[-1]["test/accuracy"] > 0.95


@pytest.mark.parametrize(
    "data",
    ["table data.features=[town,income]", "text data.text=town", "text data.text=town model=lstm"],
)
def test_a_private_run_predicts_its_own_test_score(data, capsys):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=200)
    rows = [
        [n // 4, ["Bern", "Chur"][y[n] ^ (n % 7 == 0)], 1e3 * rng.random(), y[n]]
        for n in range(200)
    ]
    write_csv("people.csv", ["user", "town", "income", "label"], rows)
    line = f"data={data} data.path=people.csv data.client=user privacy=gaussian privacy.noise=0.01"
    assert cli(f"{line} model.width=16 rounds=20 eval.every=20 name=run") == 0
    is_right = np.array(predicted("outputs/run people.csv", capsys), int) == y
    accuracy = metrics_of("outputs/run")[-1]["test/accuracy"]
    assert accuracy == pytest.approx(is_right[held_out_rows("outputs/run")].mean())
    assert accuracy > 0.7
