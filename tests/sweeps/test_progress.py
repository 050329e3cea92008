"""What is shown while the user waits. The clocks are made up."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import cli, settings_of, uneven

from fedrun.runs.folder import Job
from fedrun.sweeps.time_left import TimeLeft


@pytest.fixture
def every_update(monkeypatch):
    monkeypatch.setattr("fedrun.support.console._SECONDS_BETWEEN_LINES", -1)
    monkeypatch.setattr("fedrun.support.round_progress._SECONDS_BETWEEN_UPDATES", -1)


def test_only_a_slow_round_shows_how_far_it_is(every_update, monkeypatch, capsys):
    line = f"{uneven(sizes=(20, 20))} rounds=2 client.epochs=1 client.batch_size=4"
    for seconds, expected in {float("inf"): [], -1: [*range(10, 100, 10), 99]}.items():
        monkeypatch.setattr("fedrun.support.round_progress._SLOW_ROUND_SECONDS", seconds)
        assert cli(f"{line} engine.batch_clients=1") == 0
        output = capsys.readouterr().out
        assert list(map(int, re.findall(r"round 2 is (\d+)% trained", output))) == expected
        assert ("evaluating 100%" in output) == bool(expected)


def test_a_sweep_tells_its_time_left(every_update, capsys):
    assert cli("-m seed=0,1 rounds=3") == 0
    assert re.search(r"\[2/2\] seed=1  sweep: about .* left", capsys.readouterr().out)


@pytest.mark.parametrize(("slots", "expected"), [(1, 5 + 10 + 100 + 10), (2, 100)])
def test_a_job_gets_the_pace_of_the_most_similar_ones(slots, expected, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("fedrun.sweeps.time_left.time", clock)
    lines = [
        "model=mlp",
        "model=lr",
        "model=lr seed=1",
        "model=mlp seed=1",
        "model=lr algo=fedprox",
    ]
    jobs = [Job(Path(line), settings_of(f"{line} rounds=10"), [], Path()) for line in lines]
    time_left = TimeLeft(jobs, slots)
    assert time_left.seconds() is None
    for number, (pace, rounds) in enumerate([(10, 10), (1, 5)]):
        time_left.begin(number)
        for round in range(rounds + 1):
            clock.now += pace
            time_left.reach(number, round)
    time_left.end(0)
    assert time_left.seconds() == expected
