"""Run a sweep's jobs through one of Hydra's launchers, perhaps on other machines.

The sweep and its jobs communicate only through files in the mailbox, the sweep's .launch folder.
NUMBER.started and NUMBER.outcome report on a job, `stop` holds the signal that stops all jobs, and
NUMBER.slot is a lock by which the jobs on one machine share its cores and GPUs.
"""

import json
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from filelock import FileLock, Timeout

from fedrun.config.composed import ComposedSweep
from fedrun.errors import Interrupted, UsageError
from fedrun.runs.folder import Job
from fedrun.runs.storage import write_atomically, writing
from fedrun.support import console, limits, signals
from fedrun.sweeps.jobs import Outcome, mark_killed, try_job

if TYPE_CHECKING:
    from fedrun.sweeps.side_by_side import Machine


def run_jobs(
    composed: ComposedSweep,
    folder: Path,
    jobs: Sequence[Job],
    planned: Sequence[Job],  # these jobs, and those of the same command that have ended
    machine: "Machine",
) -> list[Outcome]:
    from fedrun.runs.shared import sharing_rounds  # This imports torch.

    if machine.ranks and composed.launcher != "basic":
        raise UsageError("Under torchrun the jobs run in turn. Drop hydra/launcher.")
    with sharing_rounds(folder, jobs) as jobs:
        if composed.launcher == "basic":
            return machine.run(jobs, planned)
        return _launch(composed, folder, jobs)


def _launch(composed: ComposedSweep, folder: Path, jobs: Sequence[Job]) -> list[Outcome]:
    mailbox = folder / ".launch"
    shutil.rmtree(mailbox, ignore_errors=True)
    with writing(mailbox):
        mailbox.mkdir()
    outcomes: dict[int, Outcome] = {}

    def collect_outcomes() -> None:
        for path in mailbox.glob("*.outcome"):
            if (number := int(path.stem)) not in outcomes:
                outcome = outcomes[number] = Outcome(*json.loads(path.read_text()))
                name = jobs[number].folder.name
                console.say(f"[{len(outcomes)}/{len(jobs)}] {name}: {outcome.status}")
                if outcome.message:
                    console.warn(f"{name}: {outcome.message}", "error")

    def stop(number: int) -> None:
        if _stop_signal(mailbox):  # A second signal does not wait for jobs that are still queued.
            raise Interrupted(number)
        write_atomically(mailbox / "stop", str(number))

    slots = composed.parallel_jobs(limits.cores())
    # submitit_local gives every job the same GPUs, by default none. fedrun shares them out itself.
    kept = ["CUDA_VISIBLE_DEVICES"] if composed.launcher == "submitit_local" else []
    task = partial(_run_launched, jobs, mailbox, slots, {name: os.getenv(name) for name in kept})
    console.say(f"Launching {len(jobs)} jobs with {composed.launcher}.")
    with signals.interruptible(stop), _polling(collect_outcomes):
        for numbers in composed.batches():
            if _stop_signal(mailbox):
                break
            try:
                with _waiting_for_all(composed.launcher):
                    composed.launch(task, folder, numbers)
            except Exception as error:  # The launcher lost a process, or could not submit.
                if not _stop_signal(mailbox):
                    console.warn(f"{composed.launcher}: {error}", "error")
    collect_outcomes()
    return [outcomes.get(i) or _infer_outcome(job, mailbox, i) for i, job in enumerate(jobs)]


def _infer_outcome(job: Job, mailbox: Path, number: int) -> Outcome:
    """Work out how a job ended that has not reported it. Mark a killed job's record as failed."""
    stop = _stop_signal(mailbox)
    if not (mailbox / f"{number}.started").exists():
        return Outcome("not started", 128 + stop if stop else 1)
    if stop:
        return Outcome("interrupted", 128 + stop)
    if mark_killed(job) == "interrupted":  # It reached a time limit, and was not requeued.
        return Outcome("interrupted", 1)
    return Outcome("failed", 1)


@contextmanager
def _waiting_for_all(launcher: str) -> Iterator[None]:
    """Wait for all jobs after an error. Hydra's submitit launcher raises as soon as one dies."""
    if not launcher.startswith("submitit"):
        yield
        return
    import submitit

    submit = submitit.AutoExecutor.map_array
    submitted: list[Any] = []

    def submit_and_remember(*arguments: Any) -> list[Any]:
        submitted.extend(submit(*arguments))
        return submitted

    try:
        with patch.object(submitit.AutoExecutor, "map_array", submit_and_remember):
            yield
    except Exception:
        for job in submitted:
            job.wait()
        raise


def _run_launched(
    jobs: Sequence[Job], mailbox: Path, slots: int, environment: dict[str, str | None], number: int
) -> None:

    def pass_on_stop() -> None:
        if _stop_signal(mailbox):
            os.kill(os.getpid(), signal.SIGINT)

    if _stop_signal(mailbox):
        return
    (mailbox / f"{number}.started").touch()
    for name, value in environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    # Outside training, a signal must not kill a process that the launcher still waits for.
    with signals.interruptible(lambda _number: None):
        try:
            with console.quiet(), _free_slot(mailbox, slots) as slot, _polling(pass_on_stop):
                outcome = try_job(jobs[number], slot=slot, slots=slots)
        except Interrupted as error:
            stop = _stop_signal(mailbox)  # The sweep's signal was passed on as SIGINT.
            outcome = Outcome("interrupted", 128 + stop if stop else error.exit_status)
        write_atomically(mailbox / f"{number}.outcome", json.dumps(outcome))


def _stop_signal(mailbox: Path) -> int:
    return int((mailbox / "stop").read_text()) if (mailbox / "stop").exists() else 0


@contextmanager
def _free_slot(mailbox: Path, slots: int) -> Iterator[int]:
    for slot in range(slots if slots > 1 else 0):
        try:
            lock = FileLock(mailbox / f"{slot}.slot").acquire(timeout=0)
        except Timeout:
            continue
        with lock:
            yield slot
        return
    yield 0


@contextmanager
def _polling(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` every 0.3 seconds in another thread, while the block runs."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(0.3):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
