"""Train the rounds that several jobs of a sweep have in common, such as a burn-in, only once.

The first job that reaches the end of the common rounds saves a checkpoint in the sweep's .shared
folder. Later jobs continue from that checkpoint as they would from one of their own.
"""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedrun.config import values
from fedrun.config.schema import Settings
from fedrun.data.io.cache import fingerprint
from fedrun.engine.network.network import Network
from fedrun.engine.state import State
from fedrun.errors import UsageError
from fedrun.runs import checkpoint
from fedrun.runs.folder import Job
from fedrun.support.tags import History

_NOT_COMPARED = ("algo.", "logger.", "label", "adaptable")  # They do not change a FedAvg round.


class CommonRounds:
    """Tells how many of their first rounds some jobs have in common. Jobs go by their index."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._keys = [_round_settings(job.settings) for job in jobs]
        self._lengths = [_count_fedavg_rounds(job.settings) for job in jobs]
        self._by_key: dict[str, list[int]] = {}
        for job, key in enumerate(self._keys):
            self._by_key.setdefault(key, []).append(job)

    def of(self, job: int, other: int) -> int:
        is_alike = self._keys[job] == self._keys[other]
        return min(self._lengths[job], self._lengths[other]) if is_alike else 0

    def with_others(self, job: int) -> set[int]:
        return {self.of(job, other) for other in self._by_key[self._keys[job]] if other != job}

    def with_earlier(self, job: int) -> int:
        earlier = (other for other in self._by_key[self._keys[job]] if other < job)
        return max((self.of(job, other) for other in earlier), default=0)


@contextmanager
def sharing_rounds(folder: Path, jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Yield the jobs, each with folders for the checkpoints that it can share with other jobs."""
    common, sharing = CommonRounds(jobs), []
    for number, job in enumerate(jobs):
        rounds = sorted(common.with_others(number) - {0}, reverse=True)
        folders = tuple(folder / ".shared" / str(round) for round in rounds)
        sharing.append(replace(job, shared_folders=folders))
    try:
        yield sharing
    finally:
        shutil.rmtree(folder / ".shared", ignore_errors=True)


class SharedRounds:
    """Loads and saves the checkpoints that one job shares with the other jobs of its sweep.

    Jobs share one only if they have equal `inputs`, which are all that results depend on besides
    the settings, and equal values of the settings in `depends_on`, which their parts read.
    """

    def __init__(self, job: Job, inputs: list[Any], depends_on: set[str]) -> None:
        read = [getattr(job.settings, key) for key in sorted(depends_on)]
        name = fingerprint(_round_settings(job.settings), json.dumps([inputs, read], default=repr))
        self._folders = {int(folder.name): folder / name for folder in job.shared_folders}
        self._tags = job.settings.algo.traits.burn_in_tags  # Other algorithms do not log these.

    def load_latest(self) -> checkpoint.Checkpoint | None:
        for folder in self._folders.values():
            with suppress(UsageError):  # If a checkpoint is damaged, its rounds are trained again.
                if stored := checkpoint.load(folder)[0]:
                    for row in stored.history:
                        if "train/loss" in row:
                            row |= self._tags
                    return stored._replace(client_files={})
        return None

    def save_if_shared(self, network: Network, state: State, history: History) -> None:
        if state.round in self._folders and not state.has_stopped:
            rows = [{tag: row[tag] for tag in row if tag not in self._tags} for row in history]
            with suppress(OSError, UsageError):
                self._folders[state.round].mkdir(parents=True)  # This succeeds for one job only.
                checkpoint.Saver(self._folders[state.round], network, {}).save(state, rows)


def _count_fedavg_rounds(settings: Settings) -> int:
    """Count the initial FedAvg rounds. Exclude the run's last round, which is evaluated in full."""
    lengths = {"all": settings.rounds, "burn_in": settings.burn_in_rounds, "none": 0}
    rounds = lengths[settings.algo.traits.fedavg_rounds]
    return 0 if settings.start_from else max(0, min(rounds or 0, settings.rounds - 1))


def _round_settings(settings: Settings) -> str:
    """Return a text that is equal for jobs whose FedAvg rounds give equal results."""
    used = {key: value for key, value in values.used(settings).items() if key != "rounds"}
    used |= values.affecting_results(settings)  # This has `rounds` if every round depends on it.
    return repr({key: value for key, value in used.items() if not key.startswith(_NOT_COMPARED)})
