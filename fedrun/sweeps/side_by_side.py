"""Run a sweep's jobs on this machine: side by side where that pays, and otherwise in turn."""

import multiprocessing
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from typing import Any, Self, TypeVar

from fedrun.errors import Interrupted
from fedrun.parts import objects
from fedrun.runs.entry import OptionalRanks
from fedrun.runs.folder import Job, is_finished, stored_slots
from fedrun.runs.shared import CommonRounds
from fedrun.support import console, limits, signals
from fedrun.sweeps import slots
from fedrun.sweeps.jobs import Outcome, mark_killed, run_in_turn, try_job
from fedrun.sweeps.time_left import TimeLeft
from fedrun.sweeps.workers import LOST, RESULT, Stopped, Worker

T = TypeVar("T")
_SECONDS_BETWEEN_SIGNALS = 0.3
_MOST_SHOWN = 4  # running jobs, in the line of progress


class Machine:
    """Keeps its processes until its `with` block ends, since a tuning runs many small sweeps."""

    def __init__(self, ranks: OptionalRanks) -> None:
        self.ranks = ranks
        self._workers: list[Worker] = []
        self._footprints: dict[str, slots.Footprint] = {}  # by the kind of job

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        for worker in self._workers:  # So they all end at the same time.
            worker.ask_to_end()
        self._keep_workers(0)

    def run(self, jobs: Sequence[Job], planned: Sequence[Job]) -> list[Outcome]:
        """Run the jobs. `planned` has the ended ones too, so that a resume chooses the same."""
        try:
            count = self._count_slots(planned)
        except Interrupted as signal:
            return [Outcome("not started", signal.exit_status) for _ in jobs]
        begun = [stored_slots(job) for job in jobs if not is_finished(job)]
        count = min([count, *filter(None, begun)])
        if count == 1:
            self._keep_workers(0)
            return run_in_turn(jobs, self.ranks)
        console.say(f"Running {min(count, len(jobs))} jobs at a time. engine.jobs=N sets how many.")
        schedule = _Schedule(jobs, count)
        with signals.interruptible(schedule.receive_signal), console.header_differences():
            while schedule.has_work:  # This repeats if a worker must be replaced.
                schedule.run(self._keep_workers(min(count, len(jobs))))
        return schedule.outcomes()

    def _count_slots(self, jobs: Sequence[Job]) -> int:
        wanted = jobs[0].settings.engine.jobs
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        if self.ranks or not can_fork or len(jobs) == 1 or wanted == 1:
            return 1
        if wanted == "auto" and (limits.cores() == 1 or any(map(_needs_this_process, jobs))):
            return 1
        by_device = {job.settings.device: job for job in jobs}
        if not all(self._ask(slots.can_run_here, job) for job in by_device.values()):
            return 1
        if wanted != "auto":
            return min(wanted, len(jobs))
        footprints = []
        for job in jobs:
            kind = slots.kind_of(job)
            footprint = self._footprints.get(kind) or self._ask(slots.measure, job)
            if footprint is None:  # The worker was killed, perhaps for the memory that it took.
                return 1
            if footprint.memory:  # Otherwise the job has failed, and says nothing of the others.
                self._footprints[kind] = footprint
            footprints.append(footprint)
        return slots.count_slots(jobs, footprints)

    def _ask(self, question: Callable[[Job], T], job: Job) -> T | None:
        """Let a worker answer, so that this process keeps clear of the data and of CUDA."""
        worker = self._keep_workers(max(len(self._workers), 1))[0]
        worker.call(question, job)
        with signals.interruptible():
            while (message := worker.receive())[0] not in (RESULT, LOST):
                if message[0] == "say":  # Warnings wait for the job itself.
                    console.say(*message[1])
        kind, [result] = message
        if isinstance(result, Stopped):
            raise Interrupted(result - 128)
        return None if kind == LOST else result

    def _keep_workers(self, count: int) -> list[Worker]:
        """Start or stop workers until `count` are alive. A worker's index is its slot."""
        while len(self._workers) > count:
            self._workers.pop().stop()
        for slot, worker in enumerate(self._workers):
            if worker.is_lost:
                worker.stop()
                self._workers[slot] = Worker()
        while len(self._workers) < count:
            self._workers.append(Worker())
        return self._workers


def _needs_this_process(job: Job) -> bool:
    """A caller may read its objects afterwards, and a user's logger may serve all jobs as one."""
    targets = job.settings.targets
    has_objects = any(target.startswith(("__main__.", objects.PREFIX)) for target in targets)
    return has_objects or not job.settings.logger.is_built_in


class _Schedule:
    """Hands each job to a free worker, and prints what the workers report under the jobs' names."""

    def __init__(self, jobs: Sequence[Job], slot_count: int) -> None:
        self._jobs, self._slot_count, self._common = jobs, slot_count, CommonRounds(jobs)
        self._waiting = list(range(len(jobs)))
        self.signal = 0  # the one that has stopped the sweep
        self._signalled_at = 0.0
        self._running: dict[Worker, int] = {}  # each one's job
        self._rounds: dict[int, int] = {}  # that each started job has reached
        self._activities: dict[int, str] = {}  # of each job that is in a slow round
        self._outcomes: dict[int, Outcome] = {}
        self._time_left = TimeLeft(jobs, slot_count)

    def receive_signal(self, signal: int) -> None:
        if self.signal:  # A second one does not wait long for the jobs.
            signals.raise_or_defer(Interrupted(signal))
        self._stop(signal)

    def _stop(self, signal: int) -> None:
        if not self.signal:
            self.signal, self._signalled_at = signal, time.monotonic()

    @property
    def has_work(self) -> bool:
        return bool(self._running or (self._waiting and not self.signal))

    def outcomes(self) -> list[Outcome]:
        not_started = Outcome("not started", 128 + self.signal)
        return [self._outcomes.get(number, not_started) for number in range(len(self._jobs))]

    def run(self, workers: list[Worker]) -> None:
        """Run jobs until none is left, a signal has stopped them, or a worker has died.

        A new worker is forked only after that, since the bar's thread must not be running then.
        """
        with console.progress(
            "jobs", len(self._jobs), len(self._outcomes), tells_time=False
        ) as show:
            while self.has_work and not any(worker.is_lost for worker in workers):
                self._start_jobs(workers)
                connections = {worker.connection: worker for worker in self._running}
                for connection in wait(list(connections), _SECONDS_BETWEEN_SIGNALS):
                    worker = connections[connection]  # type: ignore[index]
                    self._handle(worker, *worker.receive())
                # A terminal has sent its signal to the jobs too, so they get a moment to stop.
                if self.signal and time.monotonic() > self._signalled_at + _SECONDS_BETWEEN_SIGNALS:
                    self._signalled_at = time.monotonic()
                    for worker in self._running:
                        worker.interrupt(self.signal)
                show(len(self._outcomes), self._describe())

    def _start_jobs(self, workers: list[Worker]) -> None:
        for slot, worker in enumerate(workers):
            if worker in self._running or self.signal:
                continue
            if (number := next(filter(self._can_start, self._waiting), None)) is None:
                break
            self._waiting.remove(number)
            self._running[worker], self._rounds[number] = number, 0
            self._time_left.begin(number)
            job = self._jobs[number]
            worker.call(try_job, job, None, slot, stored_slots(job) or self._slot_count)

    def _can_start(self, number: int) -> bool:
        """A job waits while a running one trains rounds that they have in common."""
        running = self._running.values()
        return all(self._rounds[other] >= self._common.of(number, other) for other in running)

    def _handle(self, worker: Worker, kind: str, arguments: tuple[Any, ...]) -> None:
        number = self._running[worker]
        job = self._jobs[number]
        title = f"[{number + 1}/{len(self._jobs)}] {job.folder.name}"
        if kind == "header":
            console.say(f"{title}  started")
            console.header(*arguments)
        elif kind == "say":
            console.say(f"{title}  {arguments[0]}")
        elif kind == "notify":
            console.notify(arguments[0], arguments[1], source=job.folder.name)
        elif kind == "progress":
            rounds, self._activities[number] = arguments
            self._rounds[number] = int(rounds)
            self._time_left.reach(number, rounds)
        elif kind in (RESULT, LOST):
            [outcome] = arguments
            if kind == LOST:
                mark_killed(job)
                how = "was killed by signal" if outcome < 0 else "ended with status"
                outcome = Outcome("failed", 1, f"Its process {how} {abs(outcome)}.")
            elif isinstance(outcome, Stopped):
                self._stop(outcome - 128)
                outcome = Outcome("interrupted", int(outcome))
            if outcome.message:
                console.warn(f"{job.folder.name}: {outcome.message}", "error")
            self._outcomes[self._running.pop(worker)] = outcome
            self._time_left.end(number)

    def _describe(self) -> str:
        texts = []
        for number in self._running.values():
            job, activity = self._jobs[number], self._activities.get(number)
            text = f"{job.folder.name} {self._rounds[number]:,}/{job.settings.rounds:,}"
            texts.append(f"{text} ({activity})" if activity else text)
        more = [f"and {len(texts) - _MOST_SHOWN} more"] if len(texts) > _MOST_SHOWN else []
        return "  ".join([self._time_left.text(), *texts[:_MOST_SHOWN], *more]).lstrip()
