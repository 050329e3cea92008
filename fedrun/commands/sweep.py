"""fedrun -m: the jobs one after another, or through one of Hydra's launchers."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fedrun.config.compose import ComposedSweep, Composer
from fedrun.config.values import key_of
from fedrun.errors import UsageError
from fedrun.report.outcomes import conclude
from fedrun.runs import folder as run_folder
from fedrun.runs.entry import with_ranks
from fedrun.runs.folder import Job, shown
from fedrun.runs.storage import locked
from fedrun.runs.upgrades import as_it_began
from fedrun.sweeps.jobs import check_jobs, one_by_one
from fedrun.sweeps.manifest import add_jobs, job_name

if TYPE_CHECKING:
    from fedrun.engine.machine.ranks import Ranks


def sweep(composer: Composer, overrides: Sequence[str]) -> int:
    composed = composer.sweep(overrides)
    if "name" in composed.varied:
        raise UsageError("name is the whole sweep's folder, so it cannot be swept.")
    names = _names(composed)

    def command(ranks: "Ranks | None") -> int:
        folder = run_folder.new_folder(composed.jobs[0].settings, composed.folder, "sweep")
        folders = tuple(folder / name for name in names)
        jobs = [
            as_it_began(Job(own, job.settings, job.overrides, Path.cwd(), siblings=folders))
            for own, job in zip(folders, composed.jobs, strict=True)
        ]
        if (folder / run_folder.RECORD).exists():
            raise UsageError(f"{shown(folder)} holds a single run. Choose another name.")
        with locked(folder):
            check_jobs(jobs)
            add_jobs(folder, jobs, together=True)
            if composed.launcher == "basic":
                return conclude(folder, jobs, one_by_one(jobs, ranks))
            if ranks:
                raise UsageError("Under torchrun the jobs run in turn. Drop hydra/launcher.")
            from fedrun.sweeps.launch import launched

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
