"""fedrun resume"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from fedrun.config import values
from fedrun.config.overrides import amended
from fedrun.config.values import key_of
from fedrun.errors import UsageError
from fedrun.report.outcomes import conclude
from fedrun.runs import corrections
from fedrun.runs import folder as run_folder
from fedrun.runs.entry import run_job, with_ranks
from fedrun.runs.folder import Job, shown
from fedrun.runs.shared import sharing
from fedrun.runs.storage import locked
from fedrun.sweeps.jobs import Outcome, check_jobs, one_by_one
from fedrun.sweeps.manifest import MANIFEST, add_jobs, find_jobs
from fedrun.tuning import tuning

if TYPE_CHECKING:
    from fedrun.engine.machine.ranks import Ranks


def resume(folder: Path, overrides: Sequence[str]) -> int:
    folder = folder.expanduser().resolve()
    if (folder / run_folder.TUNING).exists():
        return tuning.resume(folder, overrides)

    def command(ranks: "Ranks | None") -> int:
        from fedrun.runs.checkpoint import is_complete  # which imports torch

        jobs = [_amended(job, overrides) for job in find_jobs(folder)]
        check_jobs(jobs)
        waiting = [job for job in jobs if not is_complete(job)]
        if not waiting:
            corrections.announce(corrections.of_run(folder, run_folder.read_record(folder) or {}))
            run_folder.say_finished(folder)
            return 0
        if [job.folder for job in jobs] == [folder]:
            return run_job(jobs[0], ranks).exit_status
        is_sweep = (folder / MANIFEST).exists()
        with locked(folder) if is_sweep else nullcontext(), sharing(folder, waiting) as waiting:
            if is_sweep:
                add_jobs(folder, jobs)
            outcomes = dict(
                zip((job.folder for job in waiting), one_by_one(waiting, ranks), strict=True)
            )
            return conclude(
                folder, jobs, [outcomes.get(job.folder, Outcome("finished")) for job in jobs]
            )

    return with_ranks(command)


def _amended(job: Job, overrides: Sequence[str]) -> Job:
    """Starts from config.yaml, so that an edit to it is checked like any other change."""
    plain, path = values.nested(job.settings), job.folder / run_folder.CONFIG
    if path.exists():
        try:
            plain = values.nested(values.parse(yaml.safe_load(path.read_bytes())))
        except (yaml.YAMLError, UsageError) as error:
            raise UsageError(
                f"{shown(path)} is damaged; delete it to have it restored. {error}"
            ) from None
    plain["rounds"] = max(plain["rounds"], job.settings.rounds)
    kept = [line for line in job.overrides if key_of(line) not in map(key_of, overrides)]
    return replace(job, settings=amended(plain, overrides), overrides=[*kept, *overrides])
