"""The command `fedrun KEY=VALUE ...` trains one run."""

from collections.abc import Sequence
from pathlib import Path

from fedrun.config.compose import Composer
from fedrun.runs.entry import OptionalRanks, run_command, run_job
from fedrun.runs.folder import Job, new_folder
from fedrun.runs.result import Result


def run_composed(composer: Composer, overrides: Sequence[str]) -> Result:
    composed = composer.run(overrides)
    settings = composed.settings

    def command(ranks: OptionalRanks) -> Result:
        folder = new_folder(settings, composed.folder, f"{settings.algo.name}_{settings.data.name}")
        job = Job(folder, settings, composed.overrides, Path.cwd(), flags=composer.flags)
        return run_job(job, ranks)

    return run_command(command)
