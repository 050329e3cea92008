"""Whether settings give one result batched, alone, on two ranks and resumed.

As a module under torchrun, it runs the pickled settings that it is given.
"""

import io
import pickle
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import assert_close, settings_of, torchrun

from fedrun.engine.loop import rounds
from fedrun.engine.machine import hardware
from fedrun.engine.machine.ranks import Ranks, joined, leave
from fedrun.engine.setup.experiment import Experiment


def outcome(settings, ranks=None, stored=None):
    """Each round's stored state and metrics."""
    experiment, found = Experiment(settings), {}
    with experiment.engine(hardware.allowance(settings), ranks or Ranks(), stored) as engine:
        for state, metrics in rounds(experiment, engine):
            file = io.BytesIO()
            torch.save(state.stored(experiment.network.layout), file)
            file.seek(0)
            untimed = {k: v for k, v in metrics.items() if not k.startswith("time/")}
            found[state.round] = torch.load(file, weights_only=True), untimed
    return found


def assert_same_end(ours, theirs, tolerance, line):
    (state, metrics), (other, others) = ours[max(ours)], theirs[max(ours)]
    assert metrics == pytest.approx(others, rel=tolerance, abs=tolerance), line
    for key in ("weights", "buffers"):
        assert_close(state[key], other[key], tolerance)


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
    for line, ours, theirs in zip(lines, plain, torch.load("outcomes"), strict=True):
        assert_same_end(ours, theirs, 1e-8, line)


if __name__ == "__main__":
    team = joined()
    outcomes = [outcome(own, team) for own in pickle.loads(Path(sys.argv[1]).read_bytes())]
    if team.rank == 0:
        torch.save(outcomes, "outcomes")
    leave()
