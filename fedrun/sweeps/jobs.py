"""Run a sweep's jobs in this process, so that a job that fails does not stop the others."""

import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from fedrun.errors import Diverged, FedrunError, Interrupted, UsageError
from fedrun.runs.entry import OptionalRanks
from fedrun.runs.folder import RECORD, Job, read_record
from fedrun.runs.storage import locked, read_json, write_json
from fedrun.runs.stored_settings import check_settings, with_stored_values
from fedrun.support import console, round_progress, startup
from fedrun.sweeps.time_left import TimeLeft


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
    time_left = TimeLeft(jobs, slots=1)

    def watch(rounds: float, _activity: str) -> str:
        time_left.reach(len(outcomes), rounds)
        return time_left.text() if len(jobs) > 1 else ""

    try:
        with console.header_differences(), round_progress.watched(watch):
            for number, job in enumerate(jobs):
                title = f"[{number + 1}/{len(jobs)}] {job.folder.name}"
                console.say(f"\n{title}  {time_left.text()}".rstrip())
                time_left.begin(number)
                outcomes.append(try_job(job, ranks))
                time_left.end(number)
                if outcomes[-1].message:
                    console.warn(f"{job.folder.name}: {outcomes[-1].message}", "error")
    except Interrupted as signal:
        outcomes.append(Outcome("interrupted", signal.exit_status))
    outcomes += [Outcome("not started") for _ in jobs[len(outcomes) :]]
    return outcomes[: len(jobs)]  # The signal may have come after the last job had ended.


def try_job(
    job: Job, ranks: OptionalRanks = None, slot: int = 0, slots: int | None = None
) -> Outcome:
    with startup.importing_torch():  # A launcher's process has not imported torch yet.
        from fedrun.runs.job import train

    try:
        return Outcome(train(job, ranks, slot, slots).status)
    except FedrunError as error:
        status = "diverged" if isinstance(error, Diverged) else "failed"
        return Outcome(status, error.exit_status, str(error))
    except Exception as error:  # An error in the user's code is shown with its traceback.
        traceback.print_exc()
        return Outcome("failed", 1, repr(error))


def mark_killed(job: Job) -> str | None:
    """Mark a job as failed if its process has died while it ran. Return its status before that."""
    with suppress(UsageError), locked(job.folder):
        record = read_json(job.folder / RECORD)  # It is written back, so it is not upgraded.
        if record["status"] == "running":
            write_json(job.folder / RECORD, record | {"status": "failed", "message": "killed"})
        return str(record["status"])
    return None
