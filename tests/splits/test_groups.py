"""Repeating ids, groups, and clients that never train."""

import csv
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import sparse
from support import (
    arrays,
    assert_same_results,
    cli,
    data_of,
    metrics_of,
    offered,
    refused,
    simulate,
    write_table,
)

import fedrun


def visits(name="patient_id", spell=str):
    """120 patients with 8 visits each. The features identify a patient, and the label is chance."""
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(120), 8)
    x = rng.normal(size=(120, 100))[patient] + rng.normal(0, 0.1, (960, 100))
    columns = {name: [spell(1000 + number) for number in patient], "site": patient % 4}
    columns |= {f"f{n}": x[:, n].round(3) for n in range(100)}
    return write_table("visits.csv", **columns, label=rng.integers(2, size=120)[patient])


def test_a_repeating_id_is_asked_about_and_its_answer_gives_chance(capsys):
    line = f"{visits()} data.client=site rounds=3"
    message, answered = offered(line, capsys)
    assert all(word in message for word in ("data.group", "data.categorical", "quantity"))
    assert answered.endswith("data.group=patient_id")
    # With 24 test patients, one split's AUROC has a standard deviation of 0.12.
    scores = [simulate(f"{answered} seed={seed}").metrics[-1]["test/auroc"] for seed in range(6)]
    assert np.mean(scores) == pytest.approx(0.5, abs=0.15)
    assert simulate(f"{line} data.group=false").metrics[-1]["test/auroc"] > 0.95


@pytest.mark.parametrize(
    ("name", "spell", "more"),
    [
        ("subject#", str, ""),
        ("PatientID", "P-{}".format, ""),
        ("case", str, ""),
        ("patient_id", "{:,}".format, ""),
        ("patient_id", "{}.0".format, "data.exclude=patient_id"),
        ("patient_id", str, "data.features=[f0,f1]"),
        ("case", str, "data.client=case"),
        ("patient_id", str, "data=text data.text=f0"),
    ],
)
def test_the_question_is_asked_however_the_id_is_named_written_or_used(name, spell, more, capsys):
    line = visits(name, spell).removeprefix("data=table" if "data=" in more else "")
    answered = offered(f"{line} {more}", capsys)[1]
    assert "data.group=" in answered


def test_ordinary_columns_are_asked_nothing():
    rng = np.random.default_rng(0)
    age = rng.integers(18, 80, 600)
    columns = {"age": age, "LIPID": rng.integers(100, size=600), "type_id": age % 5}
    line = write_table("t.csv", **columns, student=age % 2, label=(age > 50) * 1)
    assert data_of(line).input_shape == (4,)


def test_one_id_that_is_written_in_several_ways_is_one_group():
    spellings = ["{}", "{}.0", "00{}", " {} ", "'{}"]
    ids = [form.format(number) for number in range(1, 41) for form in spellings]
    line = write_table("t.csv", who=ids, u=np.arange(200) * 0.37 % 1, label=np.arange(200) + 0.5)
    data = data_of(f"{line} data.group=who")
    assert np.unique(data.held_out["test"].y // 5, return_counts=True)[1].tolist() == [5] * 8


def test_groups_are_drawn_from_every_client_and_class():
    data = data_of(f"{visits()} data.client=site data.group=patient_id")
    test = data.held_out["test"]
    assert np.abs(np.bincount(test.client) / 8 - 6).max() < 2  # Each class may round by a patient.
    assert abs(test.y.mean() - data.train.y.mean()) < 0.05


def test_seeds_draw_many_different_splits_where_each_group_is_a_client():
    line = f"{visits()} data.client=patient_id data.group=patient_id"
    assert len({data_of(f"{line} seed={seed}").fingerprints["split"] for seed in range(8)}) == 8


def test_a_row_without_a_group_is_refused(capsys):
    line = write_table("t.csv", who=["", *"aabbccd"], u=np.arange(8) / 7, label=[0, 1] * 4)
    assert "row 2, column 'who' is empty" in refused(f"{line} data.group=who", capsys)


def ratings(items):
    rng = np.random.default_rng(0)
    item, user = rng.integers(items, size=3000), rng.integers(4, size=3000)
    rating = (rng.normal(size=items)[item] + rng.normal(0, 0.1, 3000)).round(2)
    age = np.where(rng.random(3000) < 0.1, "", rng.integers(90, size=3000).astype(str))
    columns = {"userId": user, "itemId": item * 7, "age": age, "label": rating}
    return f"{write_table('ratings.csv', **columns)} data.client=userId data.missing=fill"


def test_an_items_code_is_offered_as_a_category_and_is_then_learnt(capsys):
    answered = offered(f"{ratings(40)} rounds=10", capsys)[1]
    assert answered.endswith("data.categorical=[itemId]")
    assert simulate(answered).metrics[-1]["test/rmse"] < 0.2


@pytest.mark.parametrize("more", ["", "model=mlp data.scale=log", "data.test_clients=1"])
def test_many_categories_stay_sparse_and_equal_the_dense_result(more):
    line = f"{ratings(600)} data.categorical=itemId precision=fp64 rounds=2 client.epochs=1 {more}"
    fast, plain = simulate(line), simulate(f"{line} data.sparse=false")
    assert sparse.issparse(fast.experiment.data.train.x)
    assert_same_results(fast, plain, 1e-10)


def test_sparse_categories_predict_as_dense_ones_do():
    line = f"{ratings(600)} data.categorical=itemId precision=fp64 rounds=1 client.epochs=1"
    for form in ("true", "false"):
        assert cli(f"{line} data.sparse={form} name={form}_") == 0
        assert cli(f"predict outputs/{form}_ ratings.csv --output {form}.npz") == 0
    np.testing.assert_allclose(*(np.load(f"{x}.npz")["prediction"] for x in ("true", "false")))


def test_groups_and_times_of_arrays(capsys):
    rng, number = np.random.default_rng(0), np.arange(100)
    x = np.c_[number, rng.normal(size=100)]
    line = arrays(x, number % 2, patient_train=number // 5, day_train=-number)
    line += " data.test_fraction=0.2"
    test = data_of(offered(line, capsys)[1]).held_out["test"]
    assert np.unique(test.x[:, 0] // 5, return_counts=True)[1].tolist() == [5] * 4
    test = data_of(f"{line} data.group=false data.time=day").held_out["test"]
    assert test.x[:, 0].tolist() == list(range(20))


@pytest.mark.parametrize("setting", ["group=a", "time=a", "split=a", "test_path=a", "window=2"])
def test_a_split_setting_that_the_data_cannot_follow_is_refused(setting, capsys):
    assert f"cannot split by data.{setting.split('=')[0]}" in refused(f"data.{setting}", capsys)


def test_a_loaders_own_argument_wins_over_the_setting_of_that_name():
    def load(time, label_noise, window):
        assert (time, label_noise, window) == (5, 7, "hann")
        return {"x_train": np.eye(20), "y_train": np.arange(20) % 2}

    arguments = {"data.time": 5, "data.label_noise": 7, "data.window": "hann"}
    assert fedrun.run({"data": load, "rounds": 0, **arguments}).status == "finished"


def test_under_privacy_a_clients_split_ignores_the_other_clients():
    def test_rows_of_a(rows_of_b):
        number = np.arange(100 + rows_of_b)
        site = np.where(number < 100, "a", "b")
        columns = {"site": site, "who": number // 5, "u": number % 7 / 7, "label": number + 0.5}
        line = f"{write_table('t.csv', **columns)} data.client=site data.group=who data.scale=log"
        y = data_of(f"{line} data.protect=true data.split_by=row").held_out["test"].y
        return y[y < 100].tolist()

    assert len(test_rows_of_a(40)) == 20 and test_rows_of_a(40) == test_rows_of_a(75)


def sites():
    rng, site = np.random.default_rng(0), np.repeat(list("abcd"), 30)
    x = rng.normal(size=(120, 3))
    y = (x[:, 0] > 0) * 1
    given = {"x_test": x[::3] + 0.1, "y_test": y[::3], "client_test": site[::3]}
    return (
        arrays(x, y, site, **given),
        np.r_[x[30:60], x[30:60:3] + 0.1],
        np.r_[y[30:60], y[30:60:3]],
    )


@pytest.mark.parametrize("more", ["", "algo=centralized", "partition=iid", "algo=ditto"])
def test_a_test_client_is_scored_on_all_its_rows_and_never_trains(more):
    line, x, y = sites()
    run = simulate(f"{line} data.test_clients=b rounds=2 precision=fp64 {more}")
    data = run.experiment.data
    assert (len(data.train), len(data.held_out["test"])) == (90, 30)
    assert not np.isin(data.train.x, x).any()
    weight, bias = (tensor.numpy() for tensor in run.model.values())
    logits = x @ weight.T + bias
    loss = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(40), y])
    assert run.metrics[-1]["unseen/loss"] == pytest.approx(loss)


def test_leave_one_site_out_is_one_sweep_and_one_report(capsys):
    assert cli(f"-m {sites()[0]} data.test_clients=a,b rounds=1 name=out") == 0
    capsys.readouterr()
    assert cli("report outputs/out --format csv") == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))[:2]
    folders = sorted(path.parent for path in Path("outputs/out").glob("*/run.json"))
    for row, name, folder in zip(rows, "ab", folders, strict=True):
        assert (row["data.test_clients"], row["metric"]) == (name, "unseen/macro_f1")
        assert float(row["mean"]) == pytest.approx(metrics_of(folder)[-1]["unseen/macro_f1"])
    assert cli("report outputs/out --by client") == 0
    assert capsys.readouterr().out.count(" unseen") == 3  # two cells, and the note on them


@pytest.mark.parametrize(("names", "cause"), [("bb", "Did you mean b"), ("[a,b,c,d]", "every")])
def test_test_clients_must_exist_and_leave_some(names, cause, capsys):
    assert cause in refused(f"{sites()[0]} data.test_clients={names}", capsys)


def test_clients_that_are_drawn_to_be_held_out_are_named(capsys):
    line = arrays(np.eye(40), np.arange(40) % 2, np.repeat(["ash", "box", "elm", "fir"], 10))
    line += " data.test_fraction=0.25 data.split_by=client rounds=0"
    [held] = {"ash", "box", "elm", "fir"} - set(data_of(line).client_names)
    assert cli(line) == 0
    assert f"test: all rows of the client {held}" in capsys.readouterr().out


@pytest.mark.parametrize("more", ["", "data.sparse=true"])
def test_inspect_counts_the_held_out_rows_that_occur_in_training(more, capsys):
    u = [0.5, 1.5, 2.5, 3.5, 0.5, 1.5, 2.5, 9.5]
    columns = {"u": u, "part": ["train"] * 4 + ["test"] * 4, "label": [0, 1, 0, 1, 0, 1, 1, 1]}
    line = f"{write_table('t.csv', **columns)} data.split=part partition.clients=2 {more}"
    assert cli(f"inspect {line}") == 0
    assert "3 of 4 test rows also occur in training, 2 of them with" in capsys.readouterr().out


def test_ids_that_start_again_at_each_site_are_told_apart_by_a_second_column(capsys):
    number = np.arange(120)
    columns = {"site": number // 40, "who": number // 4 % 10, "u": number % 7 / 7}
    line = f"{write_table('t.csv', **columns, label=number % 2)} data.client=site"
    line += " data.test_clients=0 data.test_fraction=0"
    assert "data.group=[site,patient]" in refused(f"{line} data.group=who", capsys)
    assert len(data_of(f"{line} data.group=[site,who]").train) == 80


def test_a_cached_sparse_table_is_not_used_for_a_scale_that_needs_dense_rows():
    line = f"{ratings(600)} data.categorical=itemId"
    assert data_of(line).is_sparse and not data_of(f"{line} data.scale=client").is_sparse


def test_the_offer_for_arrays_runs_if_the_test_rows_have_no_ids(capsys):
    x, y = np.eye(40), np.arange(40) % 2
    line = arrays(x, y, patient_train=np.arange(40) // 4, x_test=x[:4], y_test=y[:4])
    assert len(data_of(offered(line, capsys)[1]).sizes) == 10


def test_keys_of_a_datasets_items_give_groups_and_times_and_are_no_inputs():
    x = torch.randn(60, 3, generator=torch.Generator().manual_seed(0))
    items = [
        {"x": x[n], "who": f"p{n // 6}", "day": date(2024, 3, 1) - timedelta(n), "label": n % 2}
        for n in range(60)
    ]
    data = {"train": items, "group": "who", "time": "day"}
    result = fedrun.run({"data": data, "rounds": 0, "partition.clients": 2})
    assert np.load(result.folder / "partition.npz")["test_rows"].tolist() == [*range(12)]


@pytest.mark.slow
def test_tuning_validates_on_whole_groups():
    line = f"{visits()} data.client=site data.group=patient_id rounds=1"
    assert cli(f"tune {line} client.lr=interval(0.01,0.1) --trials 2 --seeds 1 name=t") == 0
    splits = [np.load(path) for path in Path("outputs/t").rglob("partition.npz")]
    assert splits
    for rows in splits:
        patients = [set(rows[f"{name}_rows"] // 8) for name in ("train", "val", "test")]
        assert sum(map(len, patients)) == len(set().union(*patients)) == 120
