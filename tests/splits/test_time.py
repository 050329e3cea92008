"""Splits by time, forecasts, and rows that are overlapping windows already."""

import csv
import json
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from support import arrays, cli, data_of, offered, refused, simulate, write_table

import fedrun
from fedrun.data.clients.overlap import find_overlap
from fedrun.data.examples import Examples

MOMENTS = [datetime(2023, 11, 20) + timedelta(hours=61 * n) for n in range(50)]
SHUFFLED = np.random.default_rng(0).permutation(50)


def by_time(cells, more=""):
    """Return the numbers of the test rows, when row n has the time cells[n] in a shuffled file."""
    when = [cells[n] for n in SHUFFLED]
    line = write_table("t.csv", when=when, u=SHUFFLED % 7 / 7, label=SHUFFLED + 0.5)
    return sorted(data_of(f"{line} data.time=when {more}").held_out["test"].y[:, 0] - 0.5)


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y %H:%M", "%-m/%-d/%Y %-I:%M %p", "%-d/%-m/%y"),
        *("%d-%b-%y", "%B %d, %Y", "%Y%m%d", "%s"),
    ],
)
def test_a_time_is_read_however_it_is_written(form):
    assert by_time([moment.strftime(form) for moment in MOMENTS]) == list(range(40, 50))


def test_numbers_months_and_time_zones_are_ordered_by_their_meaning():
    months = [f"{2000 + n // 12}-{n % 12 + 1}" for n in range(50)]
    zones = [f"2024-01-01T{12 - n % 2 * 5:02}:{n:02}-0{n % 2 * 5}:00" for n in range(50)]
    for cells in ([f"{n * 25:,}" for n in range(50)], months, zones):
        assert by_time(cells, "data.decimal=point") == list(range(40, 50))


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "json"])
def test_a_time_is_read_from_other_formats(suffix):
    frame = pd.DataFrame({"when": MOMENTS, "u": SHUFFLED / 7, "label": np.arange(50) + 0.5})
    writers = {"xlsx": "to_excel", "parquet": "to_parquet", "json": "to_json"}
    options = {"orient": "records"} if suffix == "json" else {"index": False}
    getattr(frame.iloc[SHUFFLED], writers[suffix])(f"t.{suffix}", **options)
    test = data_of(f"data=table data.path=t.{suffix} data.time=when").held_out["test"]
    assert sorted(test.y[:, 0] - 0.5) == list(range(40, 50))


@pytest.mark.parametrize(
    ("cells", "form"),
    [
        ([f"{n % 10 + 1}/{n // 10 + 1}/2024" for n in range(50)], "%d/%m/%Y"),
        ([moment.strftime("%d%m%Y") for moment in MOMENTS], "%d%m%Y"),
        ([moment.strftime("%-m%d%Y") for moment in MOMENTS], "%m%d%Y"),
        ([moment.strftime("%-d%m%y") for moment in MOMENTS], "%d%m%y"),
        ([moment.strftime("%d%m%Y%H%M") for moment in MOMENTS], "%d%m%Y%H%M"),
        ([f"{2000 + n // 12}.{n % 12 + 1}" for n in range(50)], "%Y.%m"),
        ([moment.strftime("%j-%Y") for moment in MOMENTS], "%j-%Y"),
    ],
)
def test_a_time_whose_order_is_unclear_needs_its_format(cells, form):
    with pytest.raises(fedrun.UsageError, match=r"data\.date_format"):
        by_time(cells)
    assert by_time(cells, f"data.date_format={form}") == list(range(40, 50))


def test_a_time_column_in_two_formats_is_refused_with_both():
    cells = [x.strftime("%d/%m/%Y" if x.day > 12 else "%Y-%d-%m") for x in MOMENTS]
    with pytest.raises(fedrun.UsageError, match=r"holds both '.*' and '.*'"):
        by_time(cells)


def test_each_client_gives_its_last_rows_and_validation_comes_before_them():
    number = np.arange(150)
    site, day = np.where(number < 100, "a", "b"), number % 100
    columns = {"site": site, "month": day // 30, "day": day % 30, "u": number % 7 / 7}
    line = write_table("t.csv", **columns, label=number + 0.5)
    data = data_of(f"{line} data.client=site data.time=[month,day] data.val_fraction=0.25")
    test, val = ((data.held_out[name].y[:, 0] - 0.5).tolist() for name in ("test", "val"))
    assert test == [*range(80, 100), *range(140, 150)]
    assert val == [*range(60, 80), *range(130, 140)]
    assert data.input_shape == (1,)


def stations(gaps=()):
    """Two noisy oscillations in a shuffled file. Return the settings, and the table in order."""
    rng, hour = np.random.default_rng(0), np.tile(np.arange(200), 2)
    frame = pd.DataFrame({"site": np.repeat(["a", "b"], 200), "hour": hour})
    frame["wind"] = rng.normal(size=400)
    frame["label"] = 50 + 10 * np.sin(np.arange(400) * 0.7) + rng.normal(0, 0.1, 400)
    frame.loc[list(gaps), "label"] = None
    frame.sample(frac=1, random_state=0).to_csv("air.csv", index=False)
    return "data=table data.path=air.csv data.client=site data.time=hour data.missing=drop", frame


@pytest.mark.parametrize(("window", "horizon"), [(1, 1), (4, 1), (3, 5)])
def test_windows_equal_shifted_columns_and_never_span_a_gap_or_two_clients(window, horizon):
    line, frame = stations(gaps=[30, 250, 251])
    data = data_of(f"{line} data.window={window} data.horizon={horizon} data.scale=none")
    by_site = frame.groupby("site")[["wind", "label"]]
    lags = [by_site.shift(horizon + lag) for lag in reversed(range(window))]
    expected = pd.concat([frame["label"], *lags], axis=1).dropna().to_numpy()
    splits = data.train, data.held_out["test"]
    found = np.vstack([np.c_[rows.y, rows.x.reshape(len(rows), -1)] for rows in splits])
    np.testing.assert_allclose(np.unique(found, axis=0), np.unique(expected, axis=0))
    train, test = splits
    assert not np.isin(test.y, train.x).any()
    repeated = np.sqrt(np.mean((test.x[:, -1, 1] - test.y[:, 0]) ** 2))
    assert data.last_value_errors == {"test/rmse": pytest.approx(repeated)}


def test_a_forecast_beats_the_last_value_and_predicts_what_it_was_scored_on(capsys):
    line, frame = stations()
    assert cli(f"{line} data.window=4 data.horizon=2 rounds=10 name=air") == 0
    assert "repeating the last value gives 9." in capsys.readouterr().out
    assert cli("predict outputs/air air.csv --output p.csv") == 0
    predicted = pd.read_csv("p.csv").sort_values(["site", "hour"]).groupby("site")["prediction"]
    assert predicted.apply(lambda rows: rows.isna().tolist()).tolist() == [[1] * 3 + [0] * 197] * 2
    errors = (predicted.shift(2).to_numpy() - frame["label"])[frame["hour"] > 160]
    scored = fedrun.load("outputs/air").metrics[-1]["test/rmse"]
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(scored, rel=1e-3)
    assert scored < 0.5


def test_the_next_class_is_learnt_from_the_classes_before():
    line = write_table("t.csv", step=range(300), label=[*"xyz"] * 100)
    run = simulate(f"{line} data.time=step data.window=2 rounds=3 partition=iid")
    assert run.metrics[-1]["test/accuracy"] == 1


def test_a_rare_burst_does_not_make_the_default_rate_diverge():
    rng, snow = np.random.default_rng(0), np.zeros(20_000)
    snow[5000:5012] = np.arange(12)
    line = write_table("t.csv", step=range(20_000), snow=snow, label=rng.normal(size=20_000))
    run = simulate(f"{line} data.time=step data.window=12 rounds=1 partition.clients=1")
    assert run.metrics[-1]["train/loss"] < 0.6


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("data.client=null data.window=2", "as an earlier row of its series does"),
        ("data.window=500", "needs a series of 501"),
        ("data.time=null data.window=2", "needs data.time"),
        ("data.horizon=2", "needs data.window"),
        ("data.group=site", "data.split_by=group"),
    ],
)
def test_a_forecast_without_a_sound_meaning_is_refused(more, cause, capsys):
    assert cause in refused(f"{stations()[0]} {more}", capsys)


@pytest.mark.parametrize("kind", ["leaf", "text"])
def test_overlapping_texts_are_split_in_order_with_a_gap(kind):
    users, rng = {}, np.random.default_rng(0)
    for user in "pq":
        letters = "".join(rng.choice(list("abcdefgh"), 170))
        users[user] = {"x": [letters[n : n + 20] for n in range(150)], "y": list(letters[20:])}
    Path("leaf.json").write_text(json.dumps({"user_data": users}))
    line = "data=leaf data.path=leaf.json model=lstm"
    if kind == "text":
        rows = [(user, *row) for user in users for row in zip(*users[user].values(), strict=True)]
        with Path("t.csv").open("w") as file:
            csv.writer(file).writerows([("user", "text", "label"), *rows])
        line = "data=text data.path=t.csv data.client=user data.split_by=row data.tokenizer=bag"
    rows = data_of(f"{line} data.test_fraction=0.2 data.val_fraction=0.2").source_rows
    first = {name: numbers[numbers < 150].tolist() for name, numbers in rows.items()}
    assert first == {"train": [*range(60)], "val": [*range(80, 100)], "test": [*range(120, 150)]}
    assert len(data_of(f"{line} data.test_fraction=0.2 data.time=false").train) == 240


@pytest.mark.parametrize("channels_first", [False, True])
def test_overlapping_arrays_share_no_value_across_the_split(channels_first):
    x = sliding_window_view(np.random.default_rng(0).normal(size=(4000, 3)), 16, axis=0)[::8]
    x, y = x if channels_first else x.transpose(0, 2, 1), np.arange(499) // 250
    data = data_of(f"{arrays(x, y)} data.test_fraction=0.2")
    test = data.held_out["test"]
    assert not np.isin(test.x, data.train.x).any()
    assert np.bincount(test.y).tolist() == [50, 50] and len(data.train) > 390


def test_a_dataset_of_sliding_windows_is_split_in_order():
    series = torch.randn(110, generator=torch.Generator().manual_seed(0))
    items = [(series[n : n + 10], series[n + 10 : n + 11]) for n in range(100)]
    result = fedrun.run({"data": {"train": items}, "rounds": 0, "partition.clients": 2})
    rows = np.load(result.folder / "partition.npz")
    assert (rows["train_rows"].max(), rows["test_rows"].min()) == (69, 80)


def test_under_privacy_overlapping_windows_need_whole_clients_held_out(capsys):
    x = sliding_window_view(np.random.default_rng(0).normal(size=109), 10)
    line = f"{arrays(x, np.arange(100) % 2, np.arange(100) // 20)} data.test_fraction=0.2"
    answered = offered(f"{line} data.protect=true data.split_by=row", capsys)[1]
    assert len(data_of(answered).train) == 80


@pytest.mark.parametrize("seed", range(20))
def test_rows_that_only_resemble_each_other_are_no_windows(seed):
    rng = np.random.default_rng(seed)
    rows, width = int(rng.integers(20, 400)), int(rng.integers(2, 40))
    kinds = [
        (rng.random((rows, width)) < rng.random()) * 1.0,
        np.eye(width)[np.sort(rng.integers(width, size=rows))],
        np.repeat(rng.normal(size=(rows, width)), 5, axis=0),
        np.tile(np.sort(rng.integers(30, size=(rows, 1)), axis=0), width) * 1.0,
        np.pad(rng.normal(size=(rows, width)), ((0, 0), (6, 6))),
        rng.normal(size=(rows, width)).cumsum(0).round(),
    ]
    assert [find_overlap(Examples(x, None), None) for x in kinds] == [0] * len(kinds)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ([f"{n * 25:,}".replace(",", ".") for n in range(50)], "data.decimal"),
        ([f"2023.{n + 1}" for n in range(50)], "two columns"),
        ([f"6/30/{n + 40}" for n in range(50)], "with four"),
    ],
)
def test_other_times_that_would_be_put_in_the_wrong_order_are_refused(cells, cause):
    with pytest.raises(fedrun.UsageError, match=cause):
        by_time(cells)
