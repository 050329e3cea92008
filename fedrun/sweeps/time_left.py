"""Estimate the time that a sweep still needs, from the pace of its jobs so far."""

import json
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from fedrun.config import values
from fedrun.runs.folder import REPEAT_KEYS, Job, last_round, read_record
from fedrun.support import console

_SECONDS_BETWEEN_ESTIMATES = 1.0
_Kind = tuple[str, ...]  # a job's data and model, then its algorithm, and then all its settings


@dataclass
class _Timing:
    began_at: float
    first: tuple[float, float] | None = None  # the time and the rounds of the first report
    latest: tuple[float, float] | None = None

    @property
    def pace(self) -> float | None:
        """The seconds for a round, once they are known."""
        if not (self.first and self.latest) or self.latest[1] <= self.first[1]:
            return None
        return (self.latest[0] - self.first[0]) / (self.latest[1] - self.first[1])


class TimeLeft:
    """A job that has no pace of its own yet gets that of the most similar jobs."""

    def __init__(self, jobs: Sequence[Job], slots: int) -> None:
        self._jobs, self._slots, self._kinds = jobs, slots, list(map(_kind, jobs))
        self._rounds_left = {number: _rounds_to_train(job) for number, job in enumerate(jobs)}
        self._timings: dict[int, _Timing] = {}
        self._overheads: list[float] = []  # each ended job's seconds outside its rounds
        self._text, self._due_at = "", 0.0

    def begin(self, number: int) -> None:
        self._timings[number] = _Timing(time.monotonic())

    def reach(self, number: int, rounds: float) -> None:
        timing = self._timings[number]
        timing.latest = time.monotonic(), rounds
        timing.first = timing.first or timing.latest
        self._rounds_left[number] = self._jobs[number].settings.rounds - rounds

    def end(self, number: int) -> None:
        timing = self._timings[number]
        if timing.first and timing.latest:
            in_rounds = timing.latest[0] - timing.first[0] + (timing.pace or 0)
            self._overheads.append(max(time.monotonic() - timing.began_at - in_rounds, 0))
        del self._rounds_left[number]
        self._due_at = 0.0

    def seconds(self) -> float | None:
        paces: dict[_Kind, list[float]] = {}  # by each beginning of a kind
        for number, timing in self._timings.items():
            if (pace := timing.pace) is not None:
                for start in _beginnings(self._kinds[number]):
                    paces.setdefault(start, []).append(pace)
        if not (paces or self._overheads):
            return None
        means = {kind: statistics.fmean(sample) for kind, sample in paces.items()}
        # The first job of each slot also imports libraries and reads the data.
        overhead = statistics.median(self._overheads[self._slots :] or [0])
        by_job = []
        for number, rounds in self._rounds_left.items():
            similar = _beginnings(self._kinds[number])
            pace = next((means[start] for start in similar if start in means), 0)
            by_job.append(rounds * pace + (0 if number in self._timings else overhead))
        return max([sum(by_job) / self._slots, *by_job])

    def text(self) -> str:
        if time.monotonic() >= self._due_at:
            seconds = self.seconds()
            self._text = f"sweep: about {console.duration(seconds)} left" if seconds else ""
            self._due_at = time.monotonic() + (_SECONDS_BETWEEN_ESTIMATES if seconds else 0)
        return self._text


def _kind(job: Job) -> _Kind:
    used = {key: x for key, x in values.used(job.settings).items() if key not in REPEAT_KEYS}
    groups = [("data.", "model."), ("algo.",), ("",)]
    return tuple(json.dumps({k: x for k, x in used.items() if k.startswith(of)}) for of in groups)


def _beginnings(kind: _Kind) -> list[_Kind]:
    """Return the kind and ever shorter beginnings of it, which ever more jobs share."""
    return [kind[:length] for length in range(len(kind), -1, -1)]


def _rounds_to_train(job: Job) -> float:
    record = read_record(job.folder)
    return max(last_round(job, record) - record["round"], 0) if record else job.settings.rounds
