"""The Python interface: `fedrun.run`, `sweep`, `load`, `evaluate` and `export`."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrun.commands import sweep as sweep_command
from fedrun.commands.train import run_composed
from fedrun.config.compose import Composer, restore_hydra_state
from fedrun.errors import Interrupted, UsageError
from fedrun.parts.from_python import Overrides, to_overrides
from fedrun.runs import folder as run_folder
from fedrun.runs.result import Result
from fedrun.support.limits import check_platform

if TYPE_CHECKING:
    from fedrun.evaluation.bootstrap import Estimate


def run(overrides: Overrides = (), config_dir: str | None = None) -> Result:
    """Train as the command line would, with {"algo": "fedpa", "rounds": 5} or ["algo=fedpa"].

    In a dict, a part may be a class, a function or an object. `data` may be a Dataset or a
    dict of them, and `task` a loss function.
    A diverged run is returned with that status. A bad setting or file raises `UsageError`.
    """
    check_platform()
    with restore_hydra_state():
        composer = Composer(config_dir)
        return run_composed(composer, to_overrides(composer, overrides))


def sweep(overrides: Overrides, config_dir: str | None = None) -> list[Result]:
    """Run every combination, as `fedrun -m` would. In a dict, a list or a range is swept.

    A job that fails is returned with that status.
    """
    check_platform()
    with restore_hydra_state():
        composer = Composer(config_dir)
        words = to_overrides(composer, overrides, is_sweep=True)
        status, outcomes = sweep_command.sweep(composer, words)
    if status > 128:
        raise Interrupted(status - 128)
    return [_result(folder, outcome.status) for folder, outcome in outcomes.items()]


def load(folder: str | os.PathLike) -> Result:
    """Open a stored run, whether it has finished or not."""
    folder = Path(folder).expanduser().resolve()
    if (record := run_folder.read_record(folder)) is None:
        inner = next(folder.glob(f"*/{run_folder.RECORD}"), None)
        hint = f" Load one of the runs in it, such as {inner.parent.name}." if inner else ""
        raise UsageError(f"{folder} is not a run's folder.{hint}")
    return _result(folder, record["status"])


def evaluate(run: Result | str | os.PathLike, data: Any, **options: Any) -> dict[str, "Estimate"]:
    """Return each metric's `value`, `low` and `high` on a labelled file or `Dataset`.

    The options are those of `fedrun evaluate`: client, best, sensitivity, resamples, and settings,
    which is a list such as ["data.group=patient"].
    """
    from fedrun.evaluation import datasets
    from fedrun.evaluation import evaluate as evaluation

    folder, is_file = _folder(run), isinstance(data, str | os.PathLike)
    with nullcontext(Path(data)) if is_file else datasets.saved_as_file(data, folder) as file:
        request = evaluation.Request(folder, file, by=None, **options)
        return evaluation.evaluate(request).whole.estimates


def export(
    run: Result | str | os.PathLike,
    folder: str | os.PathLike,
    format: str | None = None,
    client: str | None = None,
    best: bool = False,
) -> None:
    """Save a run's model as `fedrun export` does. Here the model may have been an object."""
    from fedrun.exporting.export import export

    export(_folder(run), Path(folder), format, client, best)


def _folder(run: Result | str | os.PathLike) -> Path:
    return run.folder if isinstance(run, Result) else Path(run).expanduser()


def _result(folder: Path, status: str) -> Result:
    return Result(folder, status, run_folder.read_metrics(folder)[0])
