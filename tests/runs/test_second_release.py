"""Resume runs that the second release left in round 3 of 4, and compare with its unbroken runs.

Today their data would be refused or prepared differently, and their stages have other defaults.
"""

import csv
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import TESTS, cli, metrics_of, record_of, settings_of, write_table

from fedrun.config import values
from fedrun.data.load import load_data
from fedrun.runs import corrections, migrations

STORED = TESTS / "runs/format2"


@pytest.mark.parametrize(
    ("name", "file", "faults"),
    [
        ("private", "t.csv", ["its ε does not hold", "'patient_no', which looks like an id"]),
        ("raw", "new.npy", ["taken as 22 classes", "QSGD", "features were not scaled"]),
    ],
)
def test_it_resumes_as_that_release_would_have_and_names_its_faults(name, file, faults, capsys):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    np.save("new.npy", np.ones((1, 2)))
    assert cli(f"report {name}") == 0
    assert faults[0] in capsys.readouterr().out

    assert cli(f"resume {name}") == 0
    warnings = capsys.readouterr().err
    assert [fault for fault in faults if fault not in warnings] == []
    unbroken = json.loads(Path(f"{name}_unbroken.jsonl").read_text().splitlines()[-1])
    last = metrics_of(name)[-1]
    del last["comm/up_bytes"]  # QSGD's count of bytes has been corrected since.
    del last["test/ece"], last["test/brier"]  # That release did not log these.
    assert last == pytest.approx({tag: unbroken[tag] for tag in last}, rel=1e-9)
    assert record_of(name)["adapted"] == {}
    assert cli(f"predict {name} {file}") == 0


@pytest.mark.parametrize("name", ["private", "raw"])
def test_its_first_command_continues_it_too(name):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    shutil.copytree(name, "resumed")
    line = " ".join(record_of(name)["overrides"])
    assert cli(f"{line} hydra.run.dir={name}") == cli("resume resumed") == 0
    assert metrics_of(name) == metrics_of("resumed")


def test_a_private_run_keeps_its_noise():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    assert cli("resume private") == 0
    before, after = (Path(root, "private/privacy.json").read_text() for root in (STORED, "."))
    assert json.loads(after)["noise"] == json.loads(before)["noise"]


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("algo=fedavg", None),
        ("algo=fedpa", None),
        ("aggregate=krum", None),
        ("algo=feddyn", None),
        ("aggregate=krum cohort=4", "guarded against no update"),
        ("algo=fedep participation.dropout=0.1", "missed the optimum"),
        ("algo=fedsep client.reduction=sum", "summed loss"),
        ("algo=fedpa participation.stragglers=0.1", "stragglers"),
        ("algo=feddyn server.momentum=0.9", "the recipe's server"),
        ("algo=fedadagrad model=mlp", "hidden layers"),
        ("participation=fedbuff", "staleness"),
    ],
)
def test_only_an_affected_run_of_an_earlier_release_is_marked(line, fault):
    record = {"settings": values.nested(settings_of(line)), "overrides": [], "round": 100}
    record = migrations.upgrade_record(record)
    faults = corrections.find_faults(Path(), record | {"began_in_revision": 2})
    assert any(fault in text for text in faults) if fault else not faults
    assert not corrections.find_faults(Path(), record | {"began_in_revision": 3})


@pytest.mark.parametrize("data", ["data=digits", "data=custom data._target_=toys.tagged"])
def test_a_seed_stored_without_the_newer_settings_shares_a_row_with_a_new_one(data, capsys):
    for seed in (0, 1):
        assert cli(f"{data} rounds=1 seed={seed} name=all/{seed}") == 0
    record = record_of("outputs/all/0")
    for key in ("data.read_whole", "model.weights", "task.metrics", "engine.loaders"):
        group, name = key.split(".")
        record["settings"][group].pop(name, None)
        record["asked"].pop(key, None)
    Path("outputs/all/0/run.json").write_text(json.dumps(record))
    capsys.readouterr()
    assert cli("report outputs/all --format csv") == 0
    rows = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert [row["runs"] for row in rows] == ["2"]


def test_a_stored_run_keeps_the_files_and_rows_that_today_are_split_otherwise():
    x = np.lib.stride_tricks.sliding_window_view(np.random.default_rng(0).normal(size=45), 6)
    for name in ("a", "a_test"):
        columns = {f"lag{n}": x[:, n] for n in range(6)}
        write_table(f"d/{name}.csv", **columns, patient=np.arange(40) // 4, label=[0, 1] * 20)
    today = settings_of("data=table data.path=d")
    former = today.data.with_options(**migrations.former_reading(today.data))
    data = load_data(replace(today, data=former))
    assert (data.client_names, len(data.train), data.input_shape) == (["a", "a_test"], 64, (7,))
