"""Sweeps: their folders, their output, launchers, signals and resuming."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import (
    assert_same_run,
    cli,
    exit_status,
    metrics_of,
    record_of,
    refused,
    start,
    uneven,
    wait_for_round,
)

from fedrun.sweeps.manifest import job_name

JOBS = ["algo=fedavg,seed=0", "algo=fedavg,seed=1", "algo=scaffold,seed=0", "algo=scaffold,seed=1"]


def in_a_shell(line):
    return subprocess.Popen(
        [sys.executable, "-m", "fedrun", *line.split()], stdout=subprocess.PIPE, text=True
    )


@pytest.mark.slow
def test_a_sweep_equals_its_jobs_run_alone_under_every_launcher():
    line = (
        f"{uneven()} model=custom model._target_=nets.Tiny rounds=3 workers=1 threads=1 device=cpu"
    )
    sweep = f"{line} algo=fedavg,scaffold -m seed=0,1"
    launchers = {
        "joblib": "joblib hydra.launcher.n_jobs=2 hydra.sweeper.max_batch_size=3",
        "submitit": "submitit_local",
    }
    others = [
        in_a_shell(f"{sweep} name={name} hydra/launcher={how}") for name, how in launchers.items()
    ]
    assert cli(f"{sweep} name=basic") == 0
    for process in others:
        assert (
            process.communicate(timeout=300)[0].count(": finished") == 4 and process.returncode == 0
        )
    for name in ("basic", *launchers):
        assert (
            sorted(path.name for path in Path("outputs", name).glob("[!.]*/") if path.is_dir())
            == JOBS
        )
    for job in reversed(JOBS):
        assert cli(f"{line} {job.replace(',', ' ')} name=alone/{job}") == 0
        for name in ("basic", *launchers):
            assert_same_run(f"outputs/{name}/{job}", f"outputs/alone/{job}")


@pytest.mark.slow
def test_a_job_that_diverges_is_shown_at_once_and_the_others_finish():
    command = [
        sys.executable,
        "-m",
        "fedrun",
        "-m",
        *uneven().split(),
        "model=mlp",
        "rounds=2",
        "client.lr=1e30,0.1",
    ]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 3
    assert done.stdout.index("Diverged in round 1") < done.stdout.index("[2/2]")
    assert "diverged     client.lr=1e+30\nfinished     client.lr=0.1" in done.stdout
    assert "seed 0 diverged after round 0 of 2" in done.stdout


@pytest.mark.slow
def test_a_signal_stops_the_sweep_and_resume_runs_the_jobs_that_had_not_started(
    capsys, monkeypatch
):
    process = start(f"-m {uneven()} rounds=1,1000000,2 name=sweep")
    wait_for_round("outputs/sweep/rounds=1000000", 2)
    process.terminate()
    assert exit_status(process) == 143
    assert not Path("outputs/sweep/rounds=2").exists()
    assert cli("report outputs/sweep") == 0
    assert "seed 0 not started" in capsys.readouterr().out

    folder = Path("outputs/sweep").resolve()
    last = record_of(folder / "rounds=1000000")["round"] + 1
    monkeypatch.chdir("/")
    assert cli(f"resume {folder} rounds={last}") == 0
    assert [
        (record_of(job)["status"], record_of(job)["round"]) for job in folder.glob("rounds=*")
    ] == [("finished", last)] * 3
    capsys.readouterr()
    assert cli(f"resume {folder}") == 0
    assert "already finished" in capsys.readouterr().out


@pytest.mark.slow
def test_a_signal_reaches_the_jobs_of_a_launcher():
    process = in_a_shell(
        f"-m {uneven()} rounds=1000000 seed=0,1,2 name=sweep hydra/launcher=joblib "
        "hydra.launcher.n_jobs=2"
    )
    for seed in (0, 1):
        wait_for_round(f"outputs/sweep/seed={seed}", 2)
    os.kill(process.pid, signal.SIGTERM)
    assert "not started  seed=2" in process.communicate(timeout=120)[0]
    assert process.returncode == 143
    assert [record_of(f"outputs/sweep/seed={seed}")["status"] for seed in (0, 1)] == [
        "interrupted"
    ] * 2


def titles_by_job(output):
    """Return the first word of each line that each job of a sweep printed below its name."""
    jobs = [block.splitlines() for block in output.split("\n\n") if block.lstrip().startswith("[")]
    return [[line.split()[0] for line in lines if line][1:] for lines in jobs]


@pytest.mark.slow
def test_a_later_job_prints_only_the_header_lines_that_differ(capsys, monkeypatch):
    monkeypatch.setattr("fedrun.support.console._SECONDS_BETWEEN_LINES", float("inf"))
    assert cli(f"-m {uneven()} algo=scaffold,fedavg seed=0,1 rounds=1 name=s") == 0
    output = capsys.readouterr().out
    first, *later = titles_by_job(output)
    assert first[:2] == ["data", "clients"] and "state" in first
    assert later == [["round"], ["algorithm", "state", "round"], ["round"]]
    assert "state      (not in this job)" in output and output.count("tensorboard --logdir") == 1

    assert cli("resume outputs/s rounds=2") == 0
    first, second, *_ = titles_by_job(capsys.readouterr().out)
    assert first[:2] == ["data", "clients"] and second == ["Continuing", "round"]


@pytest.mark.parametrize(
    "command", ["-m seed=0,1", "tune client.lr=interval(0.01,0.1) --trials 2 --seeds 2"]
)
def test_a_warning_is_printed_once_and_stored_by_every_job(command, capsys):
    assert cli(f"{command} {uneven()} algo=fedpa rounds=1 name=s") == 0
    output = capsys.readouterr()
    assert output.err.count("never samples") == output.out.count("trained parameters") == 1
    records = [record_of(path.parent) for path in Path("outputs/s").rglob("run.json")]
    assert len(records) >= 2 and all("never samples" in str(job["warnings"]) for job in records)


def test_a_refused_job_is_failed_in_the_report_too(capsys):
    assert cli("-m data=arrays data.path=absent.npz") == 2
    output = capsys.readouterr().out
    assert "failed       run" in output and "seed 0 failed" in output


def test_a_second_sweep_adds_jobs_but_may_not_change_them(capsys):
    line = f"-m {uneven()} rounds=0 name=sweep"
    assert cli(f"{line} seed=0,1") == cli(f"{line} seed=1,2") == 0
    assert len(list(Path("outputs/sweep").glob("seed=*"))) == 3
    assert "client.lr: 0.05 -> 1.0" in refused(f"{line} seed=3,0 client.lr=1", capsys)
    assert not Path("outputs/sweep/seed=3").exists()


@pytest.mark.parametrize("value", ["../../up", "/etc/x.csv", "a b;c", "é" * 300, "a/"])
def test_users_text_stays_inside_one_folder_name(value):
    name = job_name({"data.path": value})
    assert Path(name).name == name and len(name.encode()) <= 255
    assert name != job_name({"data.path": f"other/{value}"})


def test_no_state_in_user_modules_passes_from_job_to_job():
    Path("drawn.py").write_text(
        "import numpy as np\nrng = np.random.default_rng(0)\n"
        "def load(rows=99):\n"
        "    return {'x_train': rng.normal(size=rows), 'y_train': np.arange(rows) % 2}\n"
    )
    assert (
        cli("-m data=custom data._target_=drawn.load data.rows=50 rounds=1 eval.every=1,2 name=s")
        == 0
    )
    assert_same_run("outputs/s/eval.every=1", "outputs/s/eval.every=2")
    assert len(np.load("outputs/s/eval.every=1/partition.npz")["indices"]) == 40


def test_an_extension_that_is_cut_short_goes_on_to_the_new_length(monkeypatch, capsys):
    assert cli(f"-m {uneven()} rounds=1 seed=0,1 name=sweep") == 0
    with monkeypatch.context() as patch:
        patch.setattr("fedrun.runs.job.train", lambda *_, **__: signal.raise_signal(signal.SIGINT))
        assert cli("resume outputs/sweep rounds=3") == 130
    assert cli("report outputs/sweep") == 0
    assert "seed 1 stopped after round 1 of 3" in capsys.readouterr().out
    assert cli("resume outputs/sweep") == 0
    assert [record_of(f"outputs/sweep/seed={seed}")["round"] for seed in (0, 1)] == [3, 3]


def test_each_job_resolves_its_own_interpolations_and_branches_group_by_seed(capsys):
    assert cli("-m seed=0,1 rounds=1 name=burn") == 0
    assert cli("-m seed=0,1 rounds=2 name=after start_from=outputs/burn/seed=${seed}") == 0
    for seed in (0, 1):
        assert record_of(f"outputs/after/seed={seed}")["settings"]["start_from"].endswith(
            f"={seed}"
        )
    capsys.readouterr()
    assert cli("report outputs/after --format csv") == 0
    assert capsys.readouterr().out.splitlines()[1].split(",")[4] == "2"


@pytest.mark.slow
def test_one_killed_job_of_submitit_leaves_the_others_their_own_outcome_and_their_gpus(monkeypatch):
    Path("own.py").write_text(
        "import os, time, fedrun\n"
        "class Own(fedrun.Algorithm):\n"
        "    def __init__(self, dies): self.dies = dies\n"
        "    def server_gradient(self, mean, server):\n"
        "        if self.dies: os.kill(os.getpid(), 9)\n"
        "        time.sleep(20)  # longer than submitit waits for a dead job's result\n"
        "        server.log['gpus/visible'] = len(os.environ['CUDA_VISIBLE_DEVICES'].split(','))\n"
        "        return mean['delta']\n"
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,5")
    algo = "algo=custom algo._target_=own.Own +algo.dies=1,0 device=cpu"
    process = in_a_shell(f"-m {uneven()} {algo} rounds=1 name=s hydra/launcher=submitit_local")
    output = process.communicate(timeout=300)[0]
    assert (
        "failed       algo.dies=1\nfinished     algo.dies=0" in output and process.returncode == 1
    )
    assert record_of("outputs/s/algo.dies=1")["status"] == "failed"
    assert metrics_of("outputs/s/algo.dies=0")[1]["gpus/visible"] == 3


def test_a_sweep_that_scores_its_training_rows_ends_with_their_loss(capsys):
    assert cli(f"-m {uneven()} eval.train=true rounds=2 client.epochs=1,2 name=s") == 0
    loss = metrics_of("outputs/s/client.epochs=2")[-1]["train/global_loss"]
    last_row = capsys.readouterr().out.partition("Mean ±")[0].splitlines()[-1]
    assert last_row.split()[:2] == ["2", "train/global_loss"]
    assert float(last_row.split()[2]) == pytest.approx(loss, rel=1e-3)
