"""Running a sweep's jobs, so that one that fails does not stop the others."""

import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from fedrun.errors import Diverged, FedrunError, Interrupted
from fedrun.runs import folder as run_folder
from fedrun.runs.adapted import with_stored_values
from fedrun.runs.folder import Job
from fedrun.support import console, startup

if TYPE_CHECKING:
    from fedrun.engine.machine.ranks import Ranks


class Outcome(NamedTuple):
    status: str
    exit_status: int = 0
    message: str = ""


def check_jobs(jobs: Sequence[Job]) -> None:
    """Refuse now what would be refused hours into the sweep."""
    for job in jobs:
        if record := run_folder.read_record(job.folder):
            run_folder.check_settings(job.folder, record, with_stored_values(job).settings)


def one_by_one(jobs: Sequence[Job], ranks: "Ranks | None") -> list[Outcome]:
    outcomes: list[Outcome] = []
    try:
        for number, job in enumerate(jobs, 1):
            console.say(f"\n[{number}/{len(jobs)}] {job.folder.name}")
            outcomes.append(attempt(job, ranks))
            if outcomes[-1].message:
                console.warn(f"{job.folder.name}: {outcomes[-1].message}", "error")
    except Interrupted as signal:
        outcomes.append(Outcome("interrupted", signal.exit_status))
    return (outcomes + [Outcome("not started")] * len(jobs))[: len(jobs)]


def attempt(job: Job, ranks: "Ranks | None" = None, slot: int = 0, slots: int = 1) -> Outcome:
    with startup.importing_torch():  # In a launcher's process, this is the first time.
        from fedrun.runs.job import train

    try:
        return Outcome(train(job, ranks, slot, slots).status)
    except FedrunError as error:
        status = "diverged" if isinstance(error, Diverged) else "failed"
        return Outcome(status, error.exit_status, str(error))
    except Exception as error:  # The user's own code keeps its traceback, and the sweep goes on.
        traceback.print_exc()
        return Outcome("failed", 1, repr(error))
