"""Start a run from a command, with or without torchrun, and tell the user where it is stored."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from fedrun.errors import Diverged, Interrupted
from fedrun.runs.folder import Job, format_path, read_metrics
from fedrun.runs.result import Result
from fedrun.support import console, startup

if TYPE_CHECKING:
    from fedrun.engine.machine.ranks import Ranks

T = TypeVar("T")
OptionalRanks: TypeAlias = "Ranks | None"  # torchrun's processes, or None without torchrun


def run_job(job: Job, ranks: OptionalRanks) -> Result:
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


def run_command(command: Callable[[OptionalRanks], T]) -> T:
    """Import torch and call `command`. Under torchrun, rank 0 calls it and the others follow."""
    with startup.importing_torch():
        import fedrun.runs.job  # noqa: F401
        from fedrun.engine.machine.ranks import under_torchrun
        from fedrun.engine.worker import on_rank_zero

    with console.each_warning_once():  # The jobs of a sweep often give the same warnings.
        return on_rank_zero(command) if under_torchrun() else command(None)


def say_where(folder: Path) -> None:
    name = format_path(folder)
    console.fields({"folder": name, "view": f"tensorboard --logdir {shlex.quote(name)}"})


def say_how_to_resume(folder: Path) -> None:
    if folder.exists():
        name = shlex.quote(format_path(folder))
        console.warn(f"To continue, run fedrun resume {name}", "interrupted")
