"""MLflow and Weights & Biases get every round once, also after a kill and a resume."""

import json
import socket
from pathlib import Path

import pytest
from support import cli, exit_status, metrics_of, record_of, start, wait_for_round

STORE = "sqlite:///{}/mlflow.db"


@pytest.fixture(autouse=True)
def nothing_leaves_the_machine(monkeypatch, tmp_path):
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        **{f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")},
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def losses(folder):
    return [(row["round"], row["test/loss"]) for row in metrics_of(folder)]


@pytest.mark.slow
def test_mlflow_has_one_run_for_each_with_every_round_once(capsys):
    from mlflow import MlflowClient

    uri = STORE.format(Path.cwd())
    assert cli(f"-m logger=mlflow logger.uri={uri} seed=0,1 rounds=2 name=s") == 0
    # As after a kill, the tracker is ahead of the checkpoint.
    Path("outputs/s/seed=0/checkpoint.previous.pt").replace("outputs/s/seed=0/checkpoint.pt")
    assert cli("resume outputs/s rounds=4") == 0
    assert "without that logger" not in capsys.readouterr().err
    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("s").experiment_id])
    assert sorted(run.data.params["seed"] for run in runs) == ["0", "1"]
    for run in runs:
        points = client.get_metric_history(run.info.run_id, "test/loss")
        expected = losses(f"outputs/s/{run.info.run_name}")
        assert sorted((point.step, point.value) for point in points) == expected
        assert run.info.status == "FINISHED"
        assert "partition.png" in [file.path for file in client.list_artifacts(run.info.run_id)]


def test_mlflow_gets_every_score_whatever_the_clients_are_called(capsys):
    from mlflow import MlflowClient

    names = ["north/", "north", "north/east", "/a//b", ".", "..", "x/../y", "Köln (Süd)"]
    names += ["long" * 70 + end for end in "ab"]
    rows = [
        f"{name},{row % 7 + number},{row % 2}"
        for number, name in enumerate(names)
        for row in range(50)
    ]
    Path("t.csv").write_text("\n".join(["site,x,label", *rows]), encoding="utf-8")
    uri = STORE.format(Path.cwd())
    data = "data=table data.path=t.csv data.client=site"
    assert cli(f"{data} logger=mlflow logger.uri={uri} rounds=1 name=r") == 0
    assert "without that logger" not in capsys.readouterr().err
    sent = MlflowClient(uri).get_run(json.loads(Path("outputs/r/mlflow.json").read_text())["id"])
    logged = metrics_of("outputs/r")[-1]
    logged_losses, sent_losses = (
        sorted(value for tag, value in metrics.items() if tag.startswith("clients/loss/"))
        for metrics in (logged, sent.data.metrics)
    )
    assert len(logged_losses) == len(names) and sent_losses == logged_losses
    assert sent.data.metrics["clients/loss/north"] == logged["clients/loss/north"]


@pytest.mark.slow
def test_wandb_has_one_run_with_every_round_once_after_a_kill():
    from wandb.proto.wandb_internal_pb2 import Record

    process = start("-m logger=wandb seed=0 rounds=100000 checkpoint.every=3 name=s")
    wait_for_round("outputs/s/run", 5)
    process.kill()
    exit_status(process)
    folder = Path("outputs/s/run")
    last, first_id = record_of(folder)["round"] + 4, (folder / "wandb.json").read_text()
    assert exit_status(start(f"resume {folder} rounds={last}")) == 0
    assert "without that logger" not in Path("stderr.txt").read_text()

    [path] = folder.glob("wandb/offline-run-*/*.wandb")
    records = [Record.FromString(raw) for raw in log_records(path.read_bytes())]
    [run] = [record.run for record in records if record.HasField("run")]
    assert (run.run_id, run.run_group) == (json.loads(first_id)["id"], "s")
    points = [
        (record.history.step.num, json.loads(item.value_json))
        for record in records
        for item in record.history.item
        if "test/loss" in (item.key, *item.nested_key)
    ]
    assert points == losses(folder)


def log_records(content):
    """Yield the records of a LevelDB log. It has a 7-byte header, and blocks of 32 kB."""
    at, record = 7, b""
    while at + 7 <= len(content):
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record += content[at + 7 : at + 7 + size]
        at += 7 + size
        left_in_block = -at % 2**15
        if left_in_block < 7:  # No record's header fits there.
            at += left_in_block
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield record
            record = b""


def test_a_tracker_that_is_down_costs_a_warning(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert cli(f"logger=mlflow logger.uri={uri} rounds=2 name=r") == 0
    assert capsys.readouterr().err.count("without that logger") == 1
    assert len(metrics_of("outputs/r")) == 3
