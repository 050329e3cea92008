"""Rounds that several jobs of a sweep have in common, such as FedPA's burn-in, are computed once.

The first job to reach the end of such a stretch leaves a checkpoint in the sweep's .shared folder,
and later ones go on from it as they would from their own.
"""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrun.config import values
from fedrun.config.schema import Settings
from fedrun.errors import UsageError
from fedrun.runs.folder import Job
from fedrun.support.tags import History

if TYPE_CHECKING:
    from fedrun.engine.network.network import Network
    from fedrun.engine.state import State
    from fedrun.runs.checkpoint import Checkpoint

_NOT_OF_A_ROUND = ("algo.", "logger.", "label", "adaptable")


@contextmanager
def sharing(folder: Path, jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """The jobs, each knowing the rounds at which it parts from another."""
    keys, ends = [_key(job.settings) for job in jobs], [_as_fedavg(job.settings) for job in jobs]
    alike: dict[str, list[int]] = {}
    for key, end in zip(keys, ends, strict=True):
        alike.setdefault(key, []).append(end)

    def forks(key: str, end: int) -> tuple[Path, ...]:
        others = list(alike[key])
        others.remove(end)
        rounds = sorted({min(end, other) for other in others} - {0}, reverse=True)
        return tuple(folder / ".shared" / str(round) for round in rounds)

    try:
        found = map(forks, keys, ends)
        yield [replace(job, forks=own) for job, own in zip(jobs, found, strict=True)]
    finally:
        shutil.rmtree(folder / ".shared", ignore_errors=True)


class SharedRounds:
    """`inputs` is whatever the results depend on besides the settings, and `depends_on` is what
    the job's parts read of those in which sharing jobs differ."""

    def __init__(self, job: Job, inputs: list[Any], depends_on: set[str]) -> None:
        from fedrun.data.io.cache import fingerprint

        read = [getattr(job.settings, key) for key in sorted(depends_on)]
        name = fingerprint(_key(job.settings), json.dumps([inputs, read], default=repr))
        self._folders = {int(fork.name): fork / name for fork in job.forks}
        self._tags = job.settings.algo.traits.burn_in_tags

    def latest(self) -> "Checkpoint | None":
        from fedrun.runs import checkpoint

        for folder in self._folders.values():
            with suppress(UsageError):  # A damaged one only costs its rounds.
                if found := checkpoint.load(folder)[0]:
                    rows = [
                        row | self._tags if "train/loss" in row else row for row in found.history
                    ]
                    return checkpoint.Checkpoint(found.state, rows, {})
        return None

    def offer(self, network: "Network", state: "State", history: History) -> None:
        from fedrun.runs.checkpoint import Saver

        if state.round in self._folders and not state.has_stopped:
            rows = [{tag: row[tag] for tag in row if tag not in self._tags} for row in history]
            with suppress(OSError, UsageError):
                self._folders[state.round].mkdir(parents=True)  # Only one job can.
                Saver(self._folders[state.round], network, {}).save(state, rows)


def _as_fedavg(settings: Settings) -> int:
    """How many of its rounds are FedAvg's. The last is evaluated in its own way."""
    lengths = {"all": settings.rounds, "burn_in": settings.burn_in_rounds, "none": 0}
    rounds = lengths[settings.algo.traits.fedavg_rounds]
    return 0 if settings.start_from else max(0, min(rounds or 0, settings.rounds - 1))


def _key(settings: Settings) -> str:
    used = {key: own for key, own in values.used(settings).items() if key != "rounds"}
    used |= values.decisive(settings)
    return repr({k: v for k, v in used.items() if not k.startswith(_NOT_OF_A_ROUND)})
