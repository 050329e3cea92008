"""Jobs in a launcher's processes, perhaps on other machines.

Files in the sweep's .launch folder are all that passes between them and the sweep: each job's
start and outcome, the order to stop, and the locks by which jobs side by side share the machine.
"""

import json
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from filelock import FileLock, Timeout

from fedrun.config.composed import ComposedSweep
from fedrun.errors import Interrupted, UsageError
from fedrun.runs.folder import RECORD, Job, read_record
from fedrun.runs.shared import sharing
from fedrun.runs.storage import locked, write_atomically, write_json, writing
from fedrun.support import console, limits, signals
from fedrun.sweeps.jobs import Outcome, attempt, one_by_one

if TYPE_CHECKING:
    from fedrun.engine.machine.ranks import Ranks


def run_jobs(
    composed: ComposedSweep, folder: Path, jobs: Sequence[Job], ranks: "Ranks | None"
) -> list[Outcome]:
    """In turn, unless the sweep has a launcher."""
    if ranks and composed.launcher != "basic":
        raise UsageError("Under torchrun the jobs run in turn. Drop hydra/launcher.")
    with sharing(folder, jobs) as jobs:
        if composed.launcher == "basic":
            return one_by_one(jobs, ranks)
        return _launched(composed, folder, jobs)


def _launched(composed: ComposedSweep, folder: Path, jobs: Sequence[Job]) -> list[Outcome]:
    mailbox = folder / ".launch"
    shutil.rmtree(mailbox, ignore_errors=True)
    with writing(mailbox):
        mailbox.mkdir()
    outcomes: dict[int, Outcome] = {}

    def collect() -> None:
        for path in mailbox.glob("*.outcome"):
            if (number := int(path.stem)) not in outcomes:
                outcome = outcomes[number] = Outcome(*json.loads(path.read_text()))
                console.say(
                    f"[{len(outcomes)}/{len(jobs)}] {jobs[number].folder.name}: {outcome.status}"
                )
                if outcome.message:
                    console.warn(f"{jobs[number].folder.name}: {outcome.message}", "error")

    def stop(number: int) -> None:
        if _stop_signal(mailbox):  # A second signal does not wait for jobs that are still queued.
            raise Interrupted(number)
        write_atomically(mailbox / "stop", str(number))

    slots = composed.side_by_side(limits.cores())
    # submitit_local gives every job the same GPUs, by default none. fedrun shares them out itself.
    gpus = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}
    task = partial(
        _run, jobs, mailbox, slots, gpus if composed.launcher == "submitit_local" else {}
    )
    console.say(f"Launching {len(jobs)} jobs with {composed.launcher}.")
    with signals.interruptible(stop), _repeatedly(collect):
        for numbers in takewhile(lambda _: not _stop_signal(mailbox), composed.batches()):
            try:
                with _waiting_for_all(composed.launcher):
                    composed.launch(task, folder, numbers)
            except Exception as error:  # The launcher lost a process, or could not submit.
                if not _stop_signal(mailbox):
                    console.warn(f"{composed.launcher}: {error}", "error")
    collect()
    return [outcomes.get(number) or _lost(job, mailbox, number) for number, job in enumerate(jobs)]


def _lost(job: Job, mailbox: Path, number: int) -> Outcome:
    """Of a job that has not said how it ended."""
    stop = _stop_signal(mailbox)
    if not (mailbox / f"{number}.started").exists():
        return Outcome("not started", 128 + stop if stop else 1)
    if stop:
        return Outcome("interrupted", 128 + stop)
    with suppress(UsageError), locked(job.folder):
        record = read_record(job.folder) or {}
        if record.get("status") == "running":
            write_json(job.folder / RECORD, record | {"status": "failed", "message": "killed"})
        elif record.get("status") == "interrupted":  # at a time limit, and not requeued again
            return Outcome("interrupted", 1)
    return Outcome("failed", 1)


@contextmanager
def _waiting_for_all(launcher: str) -> Iterator[None]:
    """Hydra's launcher for submitit raises at the first job that dies, while others run on."""
    if not launcher.startswith("submitit"):
        yield
        return
    import submitit

    submit, submitted = submitit.AutoExecutor.map_array, []

    def noting(*arguments: Any) -> list[Any]:
        submitted.extend(submit(*arguments))
        return submitted

    try:
        with patch.object(submitit.AutoExecutor, "map_array", noting):
            yield
    except Exception:
        for job in submitted:
            job.wait()
        raise


def _run(
    jobs: Sequence[Job], mailbox: Path, slots: int, environment: dict[str, str | None], number: int
) -> None:
    def pass_on_stop() -> None:
        if _stop_signal(mailbox):
            os.kill(os.getpid(), signal.SIGINT)

    if _stop_signal(mailbox):
        return
    (mailbox / f"{number}.started").touch()
    for name, value in environment.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    # Outside training, a signal must not kill a process that the launcher still waits for.
    with signals.interruptible(lambda _number: None):
        try:
            with console.quiet(), _slot(mailbox, slots) as slot, _repeatedly(pass_on_stop):
                outcome = attempt(jobs[number], None, slot, slots)
        except Interrupted as error:
            stop = _stop_signal(mailbox)  # It arrived here as SIGINT, whichever it was.
            outcome = Outcome("interrupted", 128 + stop if stop else error.exit_status)
        write_atomically(mailbox / f"{number}.outcome", json.dumps(outcome))


def _stop_signal(mailbox: Path) -> int:
    return int((mailbox / "stop").read_text()) if (mailbox / "stop").exists() else 0


@contextmanager
def _slot(mailbox: Path, slots: int) -> Iterator[int]:
    """The lowest number that no running job holds."""
    for slot in range(slots if slots > 1 else 0):
        lock = FileLock(mailbox / f"{slot}.slot", timeout=0)
        with suppress(Timeout):
            lock.acquire()
        if lock.is_locked:
            try:
                yield slot
            finally:
                lock.release()
            return
    yield 0


@contextmanager
def _repeatedly(action: Callable[[], None]) -> Iterator[None]:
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
