"""Entering a run from a command: under torchrun or not, and with a last word on where it is."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from fedrun.errors import Diverged, Interrupted
from fedrun.runs.folder import Job, read_metrics, shown
from fedrun.runs.result import Result
from fedrun.support import console, startup

if TYPE_CHECKING:
    from fedrun.engine.machine.ranks import Ranks

T = TypeVar("T")


def run_job(job: Job, ranks: "Ranks | None") -> Result:
    from fedrun.runs.job import train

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
    with startup.importing_torch():
        import fedrun.runs.job  # noqa: F401
        from fedrun.engine.machine.ranks import under_torchrun
        from fedrun.engine.worker import on_rank_zero

    return on_rank_zero(command) if under_torchrun() else command(None)


def say_where(folder: Path) -> None:
    name = shown(folder)
    console.fields({"folder": name, "view": f"tensorboard --logdir {shlex.quote(name)}"})


def say_how_to_resume(folder: Path) -> None:
    if folder.exists():
        console.warn(
            f"fedrun resume {shlex.quote(shown(folder))} goes on from here.", "interrupted"
        )
