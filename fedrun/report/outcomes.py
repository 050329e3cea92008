"""Print the end of a sweep or a tuning: each job's status, and then the report."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedrun.report.options import Options
from fedrun.report.report import report
from fedrun.runs.entry import say_how_to_resume, say_where
from fedrun.runs.folder import Job
from fedrun.support import console
from fedrun.sweeps.jobs import Outcome
from fedrun.sweeps.manifest import MANIFEST, add_jobs


def conclude_sweep(folder: Path, jobs: Sequence[Job], outcomes: Sequence[Outcome]) -> int:
    console.say()
    failed = []
    for job, outcome in zip(jobs, outcomes, strict=True):
        console.say(f"{outcome.status:<13}{job.folder.name}")
        if outcome.status == "failed":
            failed.append(replace(job, failed=True))
    if failed and (folder / MANIFEST).exists():
        add_jobs(folder, failed)
    statuses = {outcome.exit_status for outcome in outcomes} - {0}
    if max(statuses, default=0) > 128:  # A signal stopped a job.
        say_how_to_resume(folder)
        return max(statuses)
    console.say()
    report(Options([folder], further_tags=["train/global_loss"]))
    say_where(folder)
    return min(statuses, default=0)
