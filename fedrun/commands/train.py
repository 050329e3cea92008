"""fedrun, and fedrun.run"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fedrun.config.compose import Composer, hydra_left_as_found
from fedrun.errors import UsageError
from fedrun.runs.entry import run_job, with_ranks
from fedrun.runs.folder import Job, new_folder
from fedrun.runs.result import Result
from fedrun.runs.upgrades import as_it_began
from fedrun.support.limits import check_platform

if TYPE_CHECKING:
    from fedrun.engine.machine.ranks import Ranks


def run(overrides: Sequence[str] = (), config_dir: str | None = None) -> Result:
    """Train as the command line would, with overrides such as ["algo=fedpa", "rounds=5"].

    A diverged run comes back with that status. A bad setting or file raises `UsageError`.
    """
    if isinstance(overrides, str):
        raise UsageError('fedrun.run takes a list of overrides, such as ["algo=fedpa"].')
    check_platform()
    with hydra_left_as_found():
        return run_composed(Composer(config_dir), overrides)


def run_composed(composer: Composer, overrides: Sequence[str]) -> Result:
    composed = composer.run(overrides)
    settings = composed.settings

    def command(ranks: "Ranks | None") -> Result:
        folder = new_folder(settings, composed.folder, f"{settings.algo.name}_{settings.data.name}")
        return run_job(as_it_began(Job(folder, settings, composed.overrides, Path.cwd())), ranks)

    return with_ranks(command)
