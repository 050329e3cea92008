"""A run that is killed, interrupted, extended or branched gives an unbroken run's results."""

import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from support import (
    TESTS,
    assert_close,
    assert_same_run,
    cli,
    exit_status,
    metrics_of,
    model_of,
    record_of,
    refused,
    snapshot,
    start,
    uneven,
    wait_for_round,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedrun
from fedrun.runs import checkpoint
from fedrun.runs.folder import read_record
from fedrun.runs.storage import locked

FEDPA = "algo.burn_in_rounds=6 server.momentum=0.9 device=cpu"
DOOMED = f"algo=custom algo._target_=toys.Doomed {FEDPA} model=mlp model.width=8 rounds=10"


def test_kills_around_the_burn_in_and_inside_a_save_change_no_bit():
    line = f"{DOOMED} checkpoint.every=1 client.schedule=exponential client.lr_decay=0.5"
    for moment, round, saved in [
        ("IN", 4, 3),
        ("IN", 6, 5),
        ("IN", 7, 6),
        ("SAVING", 8, 7),
        ("IN", 9, 8),
    ]:
        process = start(f"{line} name=killed", **{f"KILL_{moment}": str(round)})
        assert exit_status(process) == -signal.SIGKILL
        assert torch.load("outputs/killed/checkpoint.pt", weights_only=True)["round"] == saved
    assert cli(f"{line} name=killed") == cli(f"{line} name=unbroken") == 0
    assert_same_run("outputs/killed", "outputs/unbroken")
    assert [row["train/lr"] for row in metrics_of("outputs/killed")[1:]] == [
        0.3 / 2**n for n in range(10)
    ]


def test_rounds_that_are_repeated_have_one_point_in_both_logs(capsys):
    assert (
        exit_status(start(f"{DOOMED} checkpoint.every=5 name=run", KILL_IN="8")) == -signal.SIGKILL
    )
    assert len(metrics_of("outputs/run")) == 8
    watching = EventAccumulator("outputs/run").Reload()
    with Path("outputs/run/metrics.jsonl").open("a") as file:
        file.write('{"round": 8, "tra')
    assert cli("resume outputs/run") == 0
    assert "damaged lines" in capsys.readouterr().err
    rows = metrics_of("outputs/run")
    assert [row["round"] for row in rows] == list(range(11))
    for reader in (watching, EventAccumulator("outputs/run")):
        points = reader.Reload().Scalars("test/loss")
        assert [point.step for point in points] == list(range(11))
        assert [point.value for point in points] == pytest.approx(
            [row["test/loss"] for row in rows]
        )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_the_last_whole_round(number):
    line = f"{uneven()} algo=scaffold server.momentum=0.5 device=cpu"
    process = start(f"{line} name=run rounds=1000000")
    wait_for_round("outputs/run", 5)
    os.kill(process.pid, number)
    assert exit_status(process) == 128 + number
    record, last = record_of("outputs/run"), metrics_of("outputs/run")[-1]["round"]
    assert (record["status"], record["round"]) == ("interrupted", last)
    assert (
        cli(f"resume outputs/run rounds={last + 2}")
        == cli(f"{line} name=unbroken rounds={last + 2}")
        == 0
    )
    assert_same_run("outputs/run", "outputs/unbroken")


def test_a_signal_that_arrives_while_an_object_is_freed_is_not_lost():
    line = f"{uneven()} algo=custom algo._target_=declaring_parts.SignalledInAFinalizer"
    assert cli(f"{line} rounds=50 name=run") == 128 + signal.SIGTERM
    assert (record_of("outputs/run")["status"], record_of("outputs/run")["round"]) == (
        "interrupted",
        3,
    )


def test_a_signal_does_not_wait_for_a_long_round():
    process = start(f"{uneven()} client.epochs=1000000 name=run")
    wait_for_round("outputs/run", 0)
    process.terminate()
    assert exit_status(process) == 143
    assert record_of("outputs/run")["status"] == "interrupted"


def test_a_branch_after_the_burn_in_equals_the_straight_run(capsys, monkeypatch):
    line = f"{FEDPA} model=cnn data.train_size=100 client.epochs=3"
    assert (
        cli(f"{line} rounds=6 name=burn") == cli(f"{line} algo=fedpa rounds=8 name=straight") == 0
    )
    branch = f"{line} algo=fedpa rounds=7 name=branch start_from=outputs/burn"
    with monkeypatch.context() as patch:  # Stop the branch before its first checkpoint.
        patch.setattr(
            "fedrun.runs.checkpoint.Saver.save", lambda *_: signal.raise_signal(signal.SIGINT)
        )
        assert cli(branch) == 130
    assert cli(branch) == 0
    assert "partition.seed=0" in refused(f"{line} seed=1 start_from=outputs/burn", capsys)
    assert "another model" in refused(f"{line} model=mlp start_from=outputs/burn", capsys)
    assert "past rounds=3" in refused(f"{line} rounds=3 start_from=outputs/burn", capsys)
    shared = metrics_of("outputs/burn")
    shutil.rmtree("outputs/burn")
    assert cli("resume outputs/branch rounds=8") == 0
    assert_close(model_of("outputs/branch"), model_of("outputs/straight"))
    assert metrics_of("outputs/branch") == shared + metrics_of("outputs/straight")[7:]


def test_a_branch_onto_other_generated_data_is_warned_about(capsys):
    line = "data=least_squares data.rows=8 rounds=0"
    assert cli(f"{line} name=first") == 0
    for seed in (0, 1):
        assert cli(f"{line} partition.seed={seed} start_from=outputs/first") == 0
        assert ("generated its data" in capsys.readouterr().err) == (seed == 1)


def test_a_change_that_alters_results_is_refused_and_nothing_is_touched(capsys, monkeypatch):
    Path("helper.py").write_text("SCALE = 1\n")
    Path("own.py").write_text(
        "import fedrun\nfrom helper import SCALE\nclass Own(fedrun.Algorithm):\n"
        "    def server_gradient(self, mean, server):\n        return SCALE * mean['delta']\n"
    )
    line = f"{uneven()} algo=custom algo._target_=own.Own name=run rounds=2"
    assert cli(line) == 0
    before = snapshot("outputs")
    assert cli(f"{line} server.beta2=0.5") == 0
    assert "already finished" in capsys.readouterr().out
    assert "client.lr: 0.05 -> 0.2" in refused(f"{line} client.lr=0.2", capsys)
    assert "seed: 0 -> 1" in refused("resume outputs/run seed=1", capsys)
    assert "past rounds=1" in refused(f"{line} rounds=1", capsys)
    Path("helper.py").write_text("SCALE = 2\n")
    assert "-SCALE = 1\n  +SCALE = 2" in refused(line, capsys)
    doubled = fedrun.run([*line.split(), "hydra.run.dir=doubled", "rounds=1", "server.lr=0.5"])
    assert doubled.metrics[1]["test/loss"] == metrics_of("outputs/run")[1]["test/loss"]
    Path("helper.py").write_text("SCALE = 1\n")
    uneven(sizes=(23, 9, 16, 1, 6))
    assert "other data" in refused(line, capsys)
    assert snapshot("outputs") == before

    uneven()
    folder = Path("outputs/run").resolve()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert cli(f"resume {folder} rounds=4 eval.every=2 engine.batch_clients=1") == 0
    assert "Rounding will differ" in capsys.readouterr().err
    assert record_of(folder)["round"] == 4


def test_a_run_resumed_from_elsewhere_gives_paths_that_work_there(monkeypatch, capsys):
    assert cli(f"{uneven()} rounds=2 name=run") == 0
    monkeypatch.chdir("outputs")
    for path in Path("run").glob("checkpoint*"):
        path.write_bytes(b"torn")
    assert "error: run/checkpoint.pt is damaged" in refused("resume run rounds=3", capsys)


def test_a_cosine_run_cannot_be_extended(capsys):
    assert cli(f"{uneven()} client.schedule=cosine rounds=2 name=run") == 0
    assert "depend on rounds" in refused("resume outputs/run rounds=3", capsys)


def test_runs_get_separate_folders_and_a_folder_in_use_is_refused(capsys):
    line = f"{uneven()} rounds=0"
    assert [exit_status(process) for process in [start(line), start(line)]] == [0, 0]
    assert len(list(Path("outputs").glob("*/model.pt"))) == 2
    with locked(Path("outputs/busy")):
        assert "Another process" in refused(f"{line} name=busy", capsys)
    Path("config.yaml").write_text("mine")
    assert "not a run's folder" in refused(f"{line} hydra.run.dir=.", capsys)


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_checkpoint_gives_way_to_the_previous_one(damage, capsys):
    line = f"{uneven()} model=mlp checkpoint.every=2 device=cpu"
    assert cli(f"{line} rounds=4 name=run") == cli(f"{line} rounds=6 name=unbroken") == 0

    def damage_file(name):
        content = bytearray(Path("outputs/run", name).read_bytes())
        content[len(content) // 2] ^= 1
        Path("outputs/run", name).write_bytes(content[:999] if damage == "cut" else content)

    damage_file("checkpoint.pt")
    assert cli("resume outputs/run rounds=6") == 0
    assert "using the one of round 2" in capsys.readouterr().err
    assert Path("outputs/run/checkpoint.damaged").exists()
    assert_same_run("outputs/run", "outputs/unbroken")
    damage_file("checkpoint.pt")
    damage_file("checkpoint.previous.pt")
    before = snapshot("outputs")
    assert "no intact earlier checkpoint" in refused("resume outputs/run rounds=8", capsys)
    assert snapshot("outputs") == before


def test_a_disk_that_takes_no_more_destroys_nothing(capsys):
    line = f"{uneven()} model=mlp device=cpu"
    assert cli(f"{line} rounds=2 name=run") == cli(f"{line} rounds=4 name=unbroken") == 0
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        message = refused("resume outputs/run rounds=4", capsys)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write" in message and "checkpoint.pt" in message
    assert cli("resume outputs/run") == 0
    assert_same_run("outputs/run", "outputs/unbroken")
    Path("file").touch()
    assert "Cannot write" in refused(f"{line} hydra.run.dir=file/run", capsys)


def test_a_folder_of_format_1_resumes_and_a_later_format_is_refused(capsys):
    shutil.copytree(TESTS / "runs/format1", "old")
    stored = metrics_of("old")
    assert cli("resume old rounds=6") == cli("report old") == 0
    assert cli(" ".join([*record_of("old")["overrides"], "name=unbroken"])) == 0
    assert metrics_of("old")[:4] == stored
    assert_close(model_of("old"), model_of("outputs/unbroken"), 1e-9)
    for resumed, unbroken in zip(metrics_of("old"), metrics_of("outputs/unbroken"), strict=True):
        assert resumed == pytest.approx({tag: unbroken[tag] for tag in resumed}, abs=1e-9)
    assert unbroken.keys() - resumed.keys() == {"async/clock"}  # Format 1 kept no clock.
    Path("old/run.json").write_text('{"format": 3}')
    assert "Upgrade fedrun" in refused("resume old", capsys)


@pytest.mark.parametrize("name", ["format1", "format2/raw"])
def test_an_old_record_and_checkpoint_are_loaded_with_every_key_of_a_new_one(name):
    assert cli(f"{uneven()} rounds=0 name=run") == 0
    old, new = TESTS / "runs" / name, Path("outputs/run")
    assert read_record(old).keys() == record_of(new).keys()
    assert checkpoint.load(old)[0].state.keys() == checkpoint.load(new)[0].state.keys()


def test_an_empty_config_file_is_called_damaged(capsys):
    shutil.copytree(TESTS / "runs/format1", "old")
    Path("old/config.yaml").write_text("")
    assert "config.yaml is damaged" in refused("resume old", capsys)


def test_metrics_that_were_cut_after_the_end_are_restored():
    assert cli(f"{uneven()} rounds=3 name=run") == 0
    whole, path = metrics_of("outputs/run"), Path("outputs/run/metrics.jsonl")
    path.write_bytes(path.read_bytes()[:-400])
    assert cli("resume outputs/run") == 0
    assert metrics_of("outputs/run") == whole


def test_a_released_run_on_a_table_goes_on_with_the_features_that_it_began_with():
    """The first release read the dates as one-hot features, and "?" as a category."""
    shutil.copytree(TESTS / "runs/format1_table", ".", dirs_exist_ok=True)
    stored = metrics_of("run")
    assert cli("resume run rounds=4") == 0
    assert metrics_of("run")[:3] == stored and len(metrics_of("run")) == 5
    assert model_of("run")["weight"].shape == (2, 1 + 25 + 3)
