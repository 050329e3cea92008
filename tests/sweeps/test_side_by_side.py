"""A sweep runs its jobs side by side, and each job equals itself run alone."""

import multiprocessing
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import (
    assert_same_run,
    cli,
    exit_status,
    processes_in,
    record_of,
    settings_of,
    slow,
    start,
    wait_for_round,
)

import fedrun
from fedrun.engine.round.run import RoundRunner
from fedrun.support import limits
from fedrun.sweeps.slots import Footprint, count_slots

pytestmark = pytest.mark.side_by_side


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(limits, "cores", lambda: 4)
    monkeypatch.setattr(limits, "memory", lambda: 64e9)


def test_jobs_equal_themselves_alone_and_common_rounds_are_trained_once(monkeypatch, capsys):
    train = RoundRunner.run

    def noted(runner, state, cohort):
        with Path("rounds").open("a") as file:
            print(os.getpid(), file=file)
        return train(runner, state, cohort)

    monkeypatch.setattr(RoundRunner, "run", noted)
    common = "rounds=6 client.epochs=2 algo.burn_in_rounds=4"
    assert cli(f"-m {common} algo=fedpa,fedavg seed=0,1 name=all") == 0
    output, trainers = capsys.readouterr().out, Path("rounds").read_text().split()
    assert len(trainers) == 2 * (4 + 2 + 2) and len(set(trainers) - {str(os.getpid())}) > 1
    assert output.count("\ndata  ") == 1 and "[4/4] algo=fedavg,seed=1  round 6/6" in output
    for algo in ("fedpa", "fedavg"):
        assert cli(f"{common} algo={algo} seed=1 name={algo}") == 0
        assert_same_run(f"outputs/all/algo={algo},seed=1", f"outputs/{algo}")


def test_a_job_keeps_its_share_of_the_cores_when_it_resumes_alone(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(limits, "cores", lambda: 2)
    line = "model=mlp model.width=400 client.epochs=1 rounds=1"
    assert cli(f"{line} name=alone") == 0  # This process has now used OpenMP's threads.
    assert cli(f"-m {line} seed=0,1 name=two") == cli("resume outputs/two/seed=0 rounds=2") == 0
    assert cli(f"-m {line} seed=0,1 threads=2 engine.jobs=2 name=wide") == 0
    folders = "alone", "two/seed=0", "wide/seed=0"
    assert [record_of(f"outputs/{name}")["threads"] for name in folders] == [2, 1, 2]


def test_a_job_that_fails_or_is_killed_fails_alone(monkeypatch, capsys):
    train = RoundRunner.run

    def deadly(runner, state, cohort):
        if runner.trainer.plan.settings.seed < 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return train(runner, state, cohort)

    monkeypatch.setattr(RoundRunner, "run", deadly)
    assert cli("-m rounds=1 seed=0,1,2 partition.clients=20,99999 engine.jobs=2 name=some") == 1
    errors = capsys.readouterr().err
    assert errors.count("was killed by signal 9") == 2 and errors.count("clients=99999: ") == 3
    statuses = [
        record_of(f"outputs/some/seed={seed},partition.clients=20")["status"] for seed in range(3)
    ]
    assert statuses == ["failed", "failed", "finished"]


@pytest.mark.parametrize("number", [signal.SIGTERM, slow(signal.SIGKILL)])
def test_a_signal_stops_every_job_and_resume_finishes_them(number):
    line = "-m seed=range(3) client.epochs=1 engine.jobs=2 eval.every=50 checkpoint.every=5"
    process = start(f"{line} rounds=100000 name=cut")
    for seed in (0, 1):
        wait_for_round(f"outputs/cut/seed={seed}", 2)
    os.kill(process.pid, number)
    assert exit_status(process) == (-number if number == signal.SIGKILL else 128 + number)
    folders = [f"outputs/cut/seed={seed}" for seed in (0, 1)]
    time.sleep(0.3)
    sizes = [Path(folder, "metrics.jsonl").stat().st_size for folder in folders]
    time.sleep(0.3)
    assert sizes == [Path(folder, "metrics.jsonl").stat().st_size for folder in folders]
    assert not processes_in(".") and not Path("outputs/cut/seed=2").exists()
    rounds = max(record_of(folder)["round"] for folder in folders) + 1
    assert cli(f"{line} rounds={rounds} name=cut") == 0
    assert cli(f"client.epochs=1 eval.every=50 seed=1 rounds={rounds} name=whole") == 0
    assert_same_run(folders[1], "outputs/whole")


def test_objects_from_python_stay_in_the_callers_process():
    seen = []

    class Collector(fedrun.Logger):
        def log(self, row):
            seen.append(row["round"])

    fedrun.sweep({"logger": Collector(), "seed": [0, 1], "rounds": 1, "client.epochs": 1})
    assert seen == [0, 1, 0, 1]


def test_a_process_that_may_have_no_children_runs_its_jobs_in_turn(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    results = fedrun.sweep({"seed": [0, 1], "rounds": 0})
    assert [result.status for result in results] == ["finished"] * 2


def test_jobs_save_their_rounds_and_close_if_the_sweep_itself_fails(monkeypatch):
    def describe(schedule):
        if len(schedule._rounds) == 2 and min(schedule._rounds.values()) > 1:
            raise BrokenPipeError
        return ""

    def close(tensorboard):
        time.sleep(0.5)  # The sweep repeats its signal meanwhile.
        Path(f"closed {os.getpid()}").touch()

    monkeypatch.setattr("fedrun.sweeps.side_by_side._Schedule._describe", describe)
    monkeypatch.setattr("fedrun.runs.loggers.tensorboard.TensorBoard.close", close)
    with pytest.raises(BrokenPipeError):
        fedrun.sweep({"seed": [0, 1], "rounds": 10**5, "name": "cut"})
    records = [record_of(f"outputs/cut/seed={seed}") for seed in (0, 1)]
    assert all(record["status"] == "interrupted" and record["round"] > 1 for record in records)
    assert len(list(Path().glob("closed *"))) == 2


@pytest.mark.parametrize(
    ("lines", "footprint", "slots"),
    [
        ([f"seed={seed}" for seed in range(12)], {}, 4),
        ([f"seed={seed}" for seed in range(3)], {}, 3),
        ([f"seed={seed}" for seed in range(12)], {"memory": 30e9}, 2),
        ([f"seed={seed}" for seed in range(12)], {"memory": 90e9}, 1),
        ([f"seed={seed}" for seed in range(12)], {"least_units": 2, "useful_units": 2}, 2),
        ([f"seed={seed}" for seed in range(8)], {"useful_units": 4}, 4),
        ([f"seed={seed}" for seed in range(3)], {"useful_units": 2, "units": 2}, 1),
        ([f"seed={seed}" for seed in range(4)], {"units": 2}, 2),  # as on two GPUs
        (["algo=fedavg", "algo=fedpa algo.burn_in_rounds=90"], {"useful_units": 4}, 1),
        (["rounds=1000", "seed=1", "seed=2"], {"useful_units": 4}, 1),
    ],
)
def test_the_number_of_jobs_at_a_time(lines, footprint, slots):
    jobs = [SimpleNamespace(settings=settings_of(f"rounds=100 {line}")) for line in lines]
    size = Footprint(1e9, 1e9, units=4, useful_units=1, least_units=1)._replace(**footprint)
    assert count_slots(jobs, [size] * len(jobs)) == slots
