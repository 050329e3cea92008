import json
import math
import shlex
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from support import (
    arrays,
    assert_same_run,
    cli,
    exit_status,
    metrics_of,
    record_of,
    refused,
    snapshot,
    start,
)

from fedrun.cli import main
from fedrun.tuning.ranges import split_off_ranges
from fedrun.tuning.search import Trial, propose

RATE = "client.lr=tag(log,interval(1e-4,10))"
SMALL = "rounds=8 client.epochs=2 cohort=3"


def table(folder, capsys):
    capsys.readouterr()
    assert cli(f"report {folder} --best --wide --format csv") == 0
    return capsys.readouterr().out


def tuning(name):
    return json.loads(Path("outputs", name, "tune.json").read_text())


@pytest.mark.slow
def test_each_row_gets_the_same_trials_and_only_fresh_seeds_count(capsys):
    rows = "algo=fedavg,fedprox algo.mu=interval(0,1)"
    assert cli(f"tune {rows} {RATE} {SMALL} --trials 8 --seeds 2 name=t") == 0
    for row, searched in [("algo=fedavg", 1), ("algo=fedprox", 2)]:
        trials = [Path("outputs/t/trials", row, str(number)) for number in range(1, 9)]
        repeats = sorted(trials[0].parent.glob("*_unpruned"))
        assert {*trials[0].parent.iterdir()} == {*trials, *repeats}
        assert len(tuning("t")["rows"][row]["tried"][0]) == searched
        whole = [trial for trial in trials if len(metrics_of(trial)) == 9]
        assert 0 < len(whole) < len(trials)
        best = max(sorted(whole + repeats), key=lambda run: metrics_of(run)[-1]["val/macro_f1"])
        finals = [record_of(run)["settings"] for run in sorted(Path("outputs/t").glob(f"{row},*"))]
        assert [(run["seed"], run["partition"]["seed"]) for run in finals] == [(1, 0), (2, 0)]
        assert all(run["client"] == record_of(best)["settings"]["client"] for run in finals)
        assert not any(run["stop"]["bars"] for run in finals)
    _, *lines = table("outputs/t", capsys).splitlines()
    assert [line.split(",")[-2] for line in lines] == ["2", "2"]


@pytest.mark.slow
def test_a_tuning_killed_three_times_or_extended_ends_as_an_unbroken_one(capsys):
    line = f"tune {RATE} {SMALL} --seeds 2"
    assert cli(f"{line} --trials 9 name=whole") == 0
    for number, begun in enumerate(["trials/run/2", "trials/run/7", "run,trial=*,seed=1"]):
        process = start("resume outputs/killed" if number else f"{line} --trials 9 name=killed")
        while not any(Path("outputs/killed").glob(f"{begun}/metrics.jsonl")):
            assert process.is_alive(), Path("stderr.txt").read_text()
            time.sleep(0.005)
        process.kill()
        assert exit_status(process) == -signal.SIGKILL
    assert cli("resume outputs/killed") == 0
    assert cli(f"{line} --trials 3 name=longer") == cli(f"{line} --trials 9 name=longer") == 0
    for name in ("killed", "longer"):
        assert tuning(name)["rows"] == tuning("whole")["rows"]
        assert table(f"outputs/{name}", capsys) == table("outputs/whole", capsys)


@pytest.mark.slow
def test_a_launcher_gives_the_same_table(capsys):
    line = f"tune {RATE} {SMALL} --trials 3 --seeds 1 threads=1"
    assert cli(f"{line} name=plain") == 0
    assert cli(f"{line} name=spread hydra/launcher=joblib hydra.launcher.n_jobs=2") == 0
    assert table("outputs/spread", capsys) == table("outputs/plain", capsys)


def test_the_test_split_cannot_affect_the_choice():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 5))
    y = (x[:, 0] + rng.normal(size=300) > 0.5).astype(int)
    for name, answers in {"kept": y[200:], "flipped": 1 - y[200:]}.items():
        np.savez(name, x_train=x[:200], y_train=y[:200], x_test=x[200:], y_test=answers)
        data = f"data=arrays data.path={name}.npz"
        assert cli(f"tune {data} {RATE} {SMALL} --trials 8 --seeds 1 name={name}") == 0
    assert tuning("kept")["rows"] == tuning("flipped")["rows"]
    assert tuning("kept")["final"] == tuning("flipped")["final"]
    [final] = tuning("kept")["final"]
    kept, flipped = (metrics_of(f"outputs/{name}/{final}")[-1] for name in ("kept", "flipped"))
    assert kept["test/accuracy"] == pytest.approx(1 - flipped["test/accuracy"])


@pytest.mark.slow
def test_diverged_trials_are_results_and_a_loss_is_minimised(capsys):
    line = "tune data=least_squares client.lr=tag(log,interval(1e-3,1e6)) rounds=16"
    assert cli(f"{line} precision=fp32 --trials 6 --seeds 1 name=t") == 0
    assert "diverged" in capsys.readouterr().out
    trials = [
        run for run in Path("outputs/t/trials/run").iterdir() if record_of(run)["round"] == 16
    ]
    best = min(trials, key=lambda run: sum(row["val/loss"] for row in metrics_of(run)[-2:]))
    assert list(tuning("t")["final"]) == [f"run,trial={best.name},seed=1"]


@pytest.mark.slow
def test_a_winner_at_the_edge_gets_a_warning_and_a_command_that_repeats_it(capsys):
    rate = "client.lr=tag(log,interval(1e-4,1e-2))"
    assert cli(f"tune {rate} {SMALL} stop.metric=val/loss --trials 8 --seeds 1 name=t") == 0
    assert "at the edge of its range, 0.0001 to 0.01" in capsys.readouterr().err
    assert cli("report outputs/t") == 0
    shown = capsys.readouterr()
    assert "at the edge" in shown.err
    command = shlex.split(shown.out.splitlines()[-1].partition("): fedrun ")[2])
    assert main([*command, "name=again"]) == 0
    assert_same_run("outputs/again", Path("outputs/t", *tuning("t")["final"]))


def test_the_search_finds_a_smooth_peak():
    trials = []
    while len(trials) < 18:
        for x, y in propose(trials, 2, 2, seed=0):
            trials.append(Trial([x, y], {1: -math.hypot(x - 0.3, y - 0.8)}, "finished"))
    assert max(trial.score for trial in trials) > -0.05


def test_a_best_corner_is_tried_only_once():
    trials = []
    while len(trials) < 14:
        trials += [Trial([x, y], {1: x - y}, "finished") for x, y in propose(trials, 2, 2, seed=0)]
    assert [trial.score > 0.999 for trial in trials].count(True) == 1


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("client.lr=tag(log,interval(0.01,100))", [0.01, 1, 100]),
        ("client.epochs=interval(1,9)", [1, 5, 9]),
        ("server.beta2=interval(0.999,0.9999)", [0.999, 0.99945, 0.9999]),
        ("+algo.shift=interval(-2,0)", [-2, -1, 0]),
    ],
)
def test_ranges(line, values):
    [interval], _ = split_off_ranges([line])
    assert [interval.value_at(position) for position in (0, 0.5, 1)] == values
    assert [interval.position_of(value) for value in values] == pytest.approx([0, 0.5, 1])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tune algo=fedavg,fedpa", "needs a range"),
        ("tune client.lr=tag(log,interval(0,1))", "from above 0"),
        ("tune client.momentum=interval(0,2)", "client.momentum=2"),
        ("tune algo.mu=interval(0,1)", "algo.mu is unused"),
        ("tune attack=noise attack.share=interval(0.0,0.4)", "attack.share is part of the problem"),
        ("tune privacy=gaussian privacy.noise=1 cohort=interval(2,9)", "Give privacy.epsilon"),
        (f"tune {RATE} seed=0,1", "--seeds"),
        (f"tune {RATE} stop.metric=test/loss", "val/"),
        (f"tune {RATE} --trials 0", "--trials"),
        (f"-m {RATE}", "fedrun tune"),
        (RATE, "fedrun tune"),
        (f"-m hydra/sweeper=optuna {RATE}", "fedrun tune"),
    ],
)
def test_refusals(line, cause, capsys):
    assert cause in refused(line, capsys)
    assert not Path("outputs").exists() or not any(Path("outputs").iterdir())


def test_a_folder_keeps_its_search(capsys):
    assert cli(f"tune {RATE} rounds=1 --trials 1 --seeds 1 name=t") == 0
    assert "another search" in refused("tune client.lr=interval(1,2) rounds=1 name=t", capsys)
    assert "other settings" in refused(f"tune {RATE} rounds=1 cohort=2 name=t", capsys)
    assert "holds a tuning" in refused("-m seed=0,1 name=t", capsys)


def test_the_task_decides_how_the_data_is_read(capsys):
    data = arrays(np.random.default_rng(0).normal(size=(3000, 2)), np.arange(3000))
    line = f"{data} task=regression rounds=1 client.epochs=1 client.lr=interval(1e-4,1e-3)"
    assert cli(f"tune {line} --trials 1 --seeds 1") == 0
    assert "300 val; regression" in capsys.readouterr().out


@pytest.mark.slow
def test_without_pruning_every_trial_runs_to_its_end_and_a_resume_keeps_to_that(capsys):
    line = f"tune {RATE} {SMALL} --trials 6 --seeds 1 name=t"
    assert cli(f"{line} --no-pruning") == cli("resume outputs/t") == 0
    assert [len(metrics_of(run)) for run in Path("outputs/t/trials/run").iterdir()] == [9] * 6
    assert "another search" in refused(line, capsys)


@pytest.mark.parametrize(
    ("curve", "status", "might"),
    [
        ({0: 0, 1: 0.22, 2: 0.27}, "pruned", True),
        ({0: 0, 1: 0.26, 2: 0.27}, "pruned", False),
        ({0: 0, 1: 0.35, 2: 0.30}, "pruned", True),
        ({0: 0, 1: 0.22, 2: 0.27}, "finished", False),
    ],
)
def test_a_pruned_trial_that_is_still_rising_might_overtake(curve, status, might):
    assert Trial([], curve, status).might_overtake(Trial([], {8: 0.29}, "finished")) == might


MINE = """import fedrun
class Mine(fedrun.Algorithm):
    def client_update(self, clients):
        return {"delta": 1.0 * (clients.start - clients.train())}
"""


@pytest.mark.parametrize("edit", ["data", "code", "code of a row without ranges"])
@pytest.mark.slow
def test_typing_it_again_after_an_edit_is_refused(edit, capsys):
    x = np.random.default_rng(0).normal(size=(60, 2))
    data = arrays(x, (x[:, 0] > 0).astype(int))
    Path("mine.py").write_text(MINE)
    search = "algo=custom client.lr=interval(0.1,1.0)"
    if "row" in edit:
        search = "algo=fedprox,custom algo.mu=interval(0.1,1.0)"
    line = f"tune {data} {search} algo._target_=mine.Mine rounds=1 --trials 1 --seeds 1 name=t"
    assert cli(line) == cli(line) == 0
    before = snapshot("outputs/t")
    if edit == "data":
        arrays(x, (x[:, 1] > 0).astype(int))
    else:
        Path("mine.py").write_text(MINE.replace("1.0", "0.25"))
    for command in (line, "resume outputs/t"):
        assert f"other {edit.split()[0]}" in refused(command, capsys)
    assert snapshot("outputs/t") == before


LATE = """import fedrun
class Late(fedrun.Algorithm):
    def __init__(self, haste): self.haste = haste
    def client_update(self, clients):
        first, later = (0.12, 0) if self.haste > 0.5 else (0.1, 0.1)
        step = first if clients.round == 1 else later
        return {"delta": step * (clients.start - clients.train())}
"""


def test_a_pruned_trial_that_is_still_rising_runs_to_its_end_and_can_win():
    Path("late.py").write_text(LATE)
    line = "tune algo=custom algo._target_=late.Late +algo.haste=interval(0.0,1.0) rounds=4"
    options = "client.epochs=1 stop.metric=val/loss --trials 2 --batch 1 --seeds 1"
    assert cli(f"{line} {options} name=t") == 0
    [hasty], [patient] = tuning("t")["rows"]["run"]["tried"]
    assert hasty > 0.5 > patient
    assert record_of("outputs/t/trials/run/2")["round"] == 1
    assert list(tuning("t")["final"]) == ["run,trial=2,seed=1"]
