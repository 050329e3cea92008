"""Run a sweep's jobs in this process, so that a job that fails does not stop the others."""

import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from fedrun.errors import Diverged, FedrunError, Interrupted
from fedrun.runs.entry import OptionalRanks
from fedrun.runs.folder import Job, read_record
from fedrun.runs.stored_settings import check_settings, with_stored_values
from fedrun.support import console, startup


class Outcome(NamedTuple):
    status: str
    exit_status: int = 0
    message: str = ""


def check_jobs(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if record := read_record(job.folder):
            check_settings(job.folder, record, with_stored_values(job).settings)


def run_in_turn(jobs: Sequence[Job], ranks: OptionalRanks) -> list[Outcome]:
    outcomes: list[Outcome] = []
    last_header: dict[str, str] = {}
    try:
        for number, job in enumerate(jobs, 1):
            console.say(f"\n[{number}/{len(jobs)}] {job.folder.name}")
            outcomes.append(try_job(job, ranks, last_header=last_header))
            if outcomes[-1].message:
                console.warn(f"{job.folder.name}: {outcomes[-1].message}", "error")
    except Interrupted as signal:
        outcomes.append(Outcome("interrupted", signal.exit_status))
    outcomes += [Outcome("not started") for _ in jobs[len(outcomes) :]]
    return outcomes[: len(jobs)]  # The signal may have come after the last job had ended.


def try_job(job: Job, ranks: OptionalRanks = None, **options: Any) -> Outcome:
    with startup.importing_torch():  # A launcher's process has not imported torch yet.
        from fedrun.runs.job import train

    try:
        return Outcome(train(job, ranks, **options).status)
    except FedrunError as error:
        status = "diverged" if isinstance(error, Diverged) else "failed"
        return Outcome(status, error.exit_status, str(error))
    except Exception as error:  # An error in the user's code is shown with its traceback.
        traceback.print_exc()
        return Outcome("failed", 1, repr(error))
