"""Check that settings give the same result batched, one by one, on two ranks and resumed.

Under torchrun, this module runs the pickled settings that it is given.
"""

import io
import pickle
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import assert_close, settings_of, torchrun

from fedrun.engine.loop import run_rounds
from fedrun.engine.machine import hardware
from fedrun.engine.machine.ranks import Ranks, join_ranks, leave_ranks
from fedrun.engine.setup.engine import start_engine
from fedrun.engine.setup.experiment import Experiment


def outcome(settings, ranks=None, stored=None):
    """Return each round's stored state and metrics."""
    experiment, by_round = Experiment(settings), {}
    with start_engine(
        experiment, hardware.find_resources(settings), ranks or Ranks(), stored
    ) as engine:
        for state, metrics in run_rounds(experiment, engine):
            file = io.BytesIO()
            torch.save(state.to_checkpoint(experiment.network.layout), file)
            file.seek(0)
            untimed = {k: v for k, v in metrics.items() if not k.startswith("time/")}
            by_round[state.round] = torch.load(file, weights_only=True), untimed
    return by_round


def assert_same_end(expected, actual, tolerance, line):
    (state, metrics), (other_state, other_metrics) = expected[max(expected)], actual[max(expected)]
    assert metrics == pytest.approx(other_metrics, rel=tolerance, abs=tolerance), line
    for key in ("weights", "buffers"):
        assert_close(state[key], other_state[key], tolerance)


def assert_same_on_every_path(lines):
    jobs = [settings_of(line) for line in lines]
    Path("jobs").write_bytes(pickle.dumps(jobs))
    ranks = torchrun(2, "jobs", module="every_path")
    plain = [outcome(settings) for settings in jobs]
    for line, settings, batched in zip(lines, jobs, plain, strict=True):
        alone = replace(settings, engine=replace(settings.engine, batch_clients=1))
        assert_same_end(batched, outcome(alone), 1e-8, line)
        assert_same_end(batched, outcome(settings, stored=batched[2][0]), 0, line)
    output = ranks.communicate(timeout=300)[0]
    assert ranks.returncode == 0, output
    for line, expected, actual in zip(lines, plain, torch.load("outcomes"), strict=True):
        assert_same_end(expected, actual, 1e-8, line)


if __name__ == "__main__":
    team = join_ranks()
    outcomes = [
        outcome(settings, team) for settings in pickle.loads(Path(sys.argv[1]).read_bytes())
    ]
    if team.rank == 0:
        torch.save(outcomes, "outcomes")
    leave_ranks()
