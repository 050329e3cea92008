"""The command `fedrun resume` continues or extends a stored run, sweep or tuning."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import yaml

from fedrun.config import values
from fedrun.config.overrides import apply_overrides
from fedrun.errors import UsageError
from fedrun.report.outcomes import conclude_sweep
from fedrun.runs.entry import OptionalRanks, run_command, run_job
from fedrun.runs.folder import CONFIG, MANIFEST, TUNING, Job, format_path
from fedrun.runs.migrations import upgrade_settings
from fedrun.runs.storage import locked
from fedrun.sweeps.jobs import Outcome, check_jobs
from fedrun.sweeps.manifest import add_jobs, find_jobs
from fedrun.tuning import tuning


def resume(folder: Path, overrides: Sequence[str]) -> int:
    folder = folder.expanduser().resolve()
    if (folder / TUNING).exists():
        return tuning.resume(folder, overrides)

    def command(ranks: OptionalRanks) -> int:
        from fedrun.runs import checkpoint, describe, shared  # These import torch.
        from fedrun.sweeps.side_by_side import Machine

        jobs = [_with_overrides(job, overrides) for job in find_jobs(folder)]
        check_jobs(jobs)
        waiting = [job for job in jobs if not checkpoint.is_complete(job)]
        if not waiting:
            describe.say_finished(folder)
            return 0
        if [job.folder for job in jobs] == [folder]:
            return run_job(jobs[0], ranks).exit_status
        is_sweep = (folder / MANIFEST).exists()
        with locked(folder) if is_sweep else nullcontext():
            if is_sweep:
                add_jobs(folder, jobs)
            outcomes = {job.folder: Outcome("finished") for job in jobs}
            with shared.sharing_rounds(folder, waiting) as waiting, Machine(ranks) as machine:
                for job, outcome in zip(waiting, machine.run(waiting, jobs), strict=True):
                    outcomes[job.folder] = outcome
            return conclude_sweep(folder, jobs, list(outcomes.values()))

    return run_command(command)


def _with_overrides(job: Job, overrides: Sequence[str]) -> Job:
    """Apply the overrides to the settings in config.yaml, which the user may have edited."""
    plain, path = values.nested(job.settings), job.folder / CONFIG
    if path.exists():
        try:
            stored = yaml.safe_load(path.read_bytes())
            if not isinstance(stored, dict):
                raise UsageError("It holds no settings.")
            plain = values.nested(values.parse(upgrade_settings(stored)))
        except (yaml.YAMLError, UsageError) as error:
            raise UsageError(
                f"{format_path(path)} is damaged; delete it to have it restored. {error}"
            ) from None
    plain["rounds"] = max(plain["rounds"], job.settings.rounds)
    changed = set(map(values.key_of, overrides))
    kept = [line for line in job.overrides if values.key_of(line) not in changed]
    return replace(job, settings=apply_overrides(plain, overrides), overrides=[*kept, *overrides])
