"""fedrun, and fedrun.run"""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from fedrun import console
from fedrun.config.compose import Composer
from fedrun.errors import Diverged, Interrupted, UsageError
from fedrun.runs.folder import Job, Result, new_folder, read_metrics, shown

if TYPE_CHECKING:
    from fedrun.engine.ranks import Ranks

T = TypeVar("T")


def run(overrides: Sequence[str] = (), config_dir: str | None = None) -> Result:
    """Train as the command line would, with overrides such as ["algo=fedpa", "rounds=5"].

    A diverged run comes back with that status. A bad setting or file raises `UsageError`.
    """
    if isinstance(overrides, str):
        raise UsageError('fedrun.run takes a list of overrides, such as ["algo=fedpa"].')
    return run_composed(Composer(config_dir), overrides)


def run_composed(composer: Composer, overrides: Sequence[str]) -> Result:
    composed = composer.run(overrides)
    settings = composed.settings

    def command(ranks: "Ranks | None") -> Result:
        folder = new_folder(settings, composed.folder, f"{settings.algo.name}_{settings.data.name}")
        return run_job(Job(folder, settings, composed.overrides, Path.cwd()), ranks)

    return with_ranks(command)


def run_job(job: Job, ranks: "Ranks | None") -> Result:
    from fedrun.job import train

    try:
        result = train(job, ranks)
    except Diverged as error:
        console.warn(str(error), "error")
        result = Result(job.folder, "diverged", read_metrics(job.folder)[0])
    except Interrupted:
        say_how_to_resume(job.folder)
        raise
    say_where(job.folder)
    return result


def with_ranks(command: Callable[["Ranks | None"], T]) -> T:
    """Run the command, which under torchrun happens on rank 0 while the others serve it."""
    from fedrun.engine.ranks import under_torchrun
    from fedrun.worker import on_rank_zero

    return on_rank_zero(command) if under_torchrun() else command(None)


def say_where(folder: Path) -> None:
    name = shown(folder)
    console.fields({"folder": name, "view": f"tensorboard --logdir {shlex.quote(name)}"})


def say_how_to_resume(folder: Path) -> None:
    if folder.exists():
        console.warn(
            f"fedrun resume {shlex.quote(shown(folder))} goes on from here.", "interrupted"
        )
