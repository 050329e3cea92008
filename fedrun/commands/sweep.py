"""fedrun -m: the jobs one after another, or through one of Hydra's launchers."""

import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fedrun import console
from fedrun.commands.report import report
from fedrun.commands.train import say_how_to_resume, say_where, with_ranks
from fedrun.config.compose import ComposedSweep, Composer
from fedrun.config.values import key_of
from fedrun.errors import Diverged, FedrunError, Interrupted, UsageError
from fedrun.runs import folder as files
from fedrun.runs.files import locked
from fedrun.runs.folder import Job, shown
from fedrun.runs.sweep import MANIFEST, add_jobs, job_name

if TYPE_CHECKING:
    from fedrun.engine.ranks import Ranks


class Outcome(NamedTuple):
    status: str
    exit_status: int = 0
    message: str = ""


def sweep(composer: Composer, overrides: Sequence[str]) -> int:
    composed = composer.sweep(overrides)
    if "name" in composed.varied:
        raise UsageError("name is the whole sweep's folder, so it cannot be swept.")
    names = _names(composed)

    def command(ranks: "Ranks | None") -> int:
        folder = files.new_folder(composed.jobs[0].settings, composed.folder, "sweep")
        jobs = [
            Job(folder / name, job.settings, job.overrides, Path.cwd())
            for name, job in zip(names, composed.jobs, strict=True)
        ]
        if (folder / files.RECORD).exists():
            raise UsageError(f"{shown(folder)} holds a single run. Choose another name.")
        with locked(folder):
            check_jobs(jobs)
            add_jobs(folder, jobs)
            if composed.launcher == "basic":
                return conclude(folder, jobs, one_by_one(jobs, ranks))
            if ranks:
                raise UsageError("Under torchrun the jobs run in turn. Drop hydra/launcher.")
            from fedrun.commands.launch import launched

            return conclude(folder, jobs, launched(composed, folder, jobs))

    return with_ranks(command)


def _names(composed: ComposedSweep) -> list[str]:
    names = []
    for job in composed.jobs:
        typed = {key_of(line): line.partition("=")[2].strip("'\"") for line in job.overrides}
        names.append(job.folder or job_name({key: typed[key] for key in composed.varied}))
    for name, count in Counter(names).items():
        if count > 1 or Path(name).is_absolute() or ".." in Path(name).parts or name == ".":
            raise UsageError(
                f"Each job needs its own folder inside the sweep's, and {name} is not."
            )
    return names


def check_jobs(jobs: Sequence[Job]) -> None:
    """Refuse now what would be refused hours into the sweep."""
    for job in jobs:
        if record := files.read_record(job.folder):
            files.check_settings(job.folder, record, job.settings)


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
    from fedrun.job import train

    try:
        return Outcome(train(job, ranks, slot, slots).status)
    except FedrunError as error:
        status = "diverged" if isinstance(error, Diverged) else "failed"
        return Outcome(status, error.exit_status, str(error))
    except Exception as error:  # The user's own code keeps its traceback, and the sweep goes on.
        traceback.print_exc()
        return Outcome("failed", 1, repr(error))


def conclude(folder: Path, jobs: Sequence[Job], outcomes: Sequence[Outcome]) -> int:
    console.say()
    failed = []
    for job, outcome in zip(jobs, outcomes, strict=True):
        console.say(f"{outcome.status:<13}{job.folder.name}")
        if outcome.status == "failed":
            failed.append(replace(job, failed=True))
    if failed and (folder / MANIFEST).exists():
        add_jobs(folder, failed)
    statuses = {outcome.exit_status for outcome in outcomes} - {0}
    if max(statuses, default=0) > 128:
        say_how_to_resume(folder)
        return max(statuses)
    console.say()
    report([folder])
    say_where(folder)
    return min(statuses, default=0)
