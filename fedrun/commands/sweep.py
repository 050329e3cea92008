"""The command `fedrun -m` runs a sweep's jobs on this machine, or through a launcher of Hydra's."""

from collections.abc import Sequence
from pathlib import Path

from fedrun.config.compose import Composer
from fedrun.errors import UsageError
from fedrun.report.outcomes import conclude_sweep
from fedrun.runs.entry import OptionalRanks, run_command
from fedrun.runs.folder import RECORD, TUNING, Job, format_path, new_folder
from fedrun.runs.storage import locked
from fedrun.sweeps.jobs import Outcome, check_jobs
from fedrun.sweeps.launch import run_jobs
from fedrun.sweeps.manifest import add_jobs, job_names


def sweep(composer: Composer, overrides: Sequence[str]) -> tuple[int, dict[Path, Outcome]]:
    """Run the sweep. Return its exit status, and the outcome of the job in each folder."""
    composed = composer.sweep(overrides)
    names = job_names(composed)

    def command(ranks: OptionalRanks) -> tuple[int, dict[Path, Outcome]]:
        from fedrun.sweeps.side_by_side import Machine  # This imports torch.

        folder = new_folder(composed.jobs[0].settings, composed.folder, "sweep")
        folders = tuple(folder / name for name in names)
        jobs = [
            Job(job_folder, job.settings, job.overrides, Path.cwd(), folders, flags=composer.flags)
            for job_folder, job in zip(folders, composed.jobs, strict=True)
        ]
        for marker, content in [(RECORD, "a single run"), (TUNING, "a tuning")]:
            if (folder / marker).exists():
                raise UsageError(f"{format_path(folder)} holds {content}. Choose another name.")
        with locked(folder), Machine(ranks) as machine:
            check_jobs(jobs)
            add_jobs(folder, jobs, together=True)
            outcomes = run_jobs(composed, folder, jobs, jobs, machine)
            return conclude_sweep(folder, jobs, outcomes), dict(zip(folders, outcomes, strict=True))

    return run_command(command)
