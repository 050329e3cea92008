"""Jobs in a launcher's processes, perhaps on other machines.

Files in the sweep's .launch folder are all that passes between them and the sweep: each job's
outcome, the order to stop, and the locks by which jobs side by side take a share of the machine.
"""

import json
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from fedrun.config.compose import ComposedSweep
from fedrun.engine.machine import hardware
from fedrun.errors import Interrupted
from fedrun.runs.folder import Job
from fedrun.runs.storage import write_atomically, writing
from fedrun.support import console, signals
from fedrun.sweeps.jobs import Outcome, attempt


def launched(composed: ComposedSweep, folder: Path, jobs: Sequence[Job]) -> list[Outcome]:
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

    slots = composed.side_by_side(hardware.cores())
    console.say(f"Launching {len(jobs)} jobs with {composed.launcher}.")
    lost = Outcome("failed", 1)
    with signals.interruptible(stop), _repeatedly(collect):
        try:
            composed.launch(partial(_run, jobs, mailbox, slots), folder)
        except Exception as error:  # The launcher lost a process, or could not submit.
            if not _stop_signal(mailbox):
                console.warn(f"{composed.launcher}: {error}", "error")
    collect()
    if number := _stop_signal(mailbox):
        lost = Outcome("not started", 128 + number)
    return [outcomes.get(number, lost) for number in range(len(jobs))]


def _run(jobs: Sequence[Job], mailbox: Path, slots: int, number: int) -> None:
    def pass_on_stop() -> None:
        if _stop_signal(mailbox):
            os.kill(os.getpid(), signal.SIGINT)

    if _stop_signal(mailbox):
        return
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
