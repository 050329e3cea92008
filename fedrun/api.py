"""fedrun from Python."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedrun.commands import sweep as sweep_command
from fedrun.commands.train import run_composed
from fedrun.config import values
from fedrun.config.compose import Composer, hydra_left_as_found
from fedrun.config.overrides import as_value
from fedrun.errors import Interrupted, UsageError
from fedrun.parts import objects
from fedrun.runs import folder as run_folder
from fedrun.runs.result import Result
from fedrun.support.limits import check_platform

Overrides = Sequence[str] | Mapping[str, Any]


def run(overrides: Overrides = (), config_dir: str | None = None) -> Result:
    """Train as the command line would, with {"algo": "fedpa", "rounds": 5} or ["algo=fedpa"].

    In a dict, a part may be a class, a function or an object.
    A diverged run comes back with that status. A bad setting or file raises `UsageError`.
    """
    check_platform()
    with hydra_left_as_found():
        composer = Composer(config_dir)
        return run_composed(composer, _lines(composer, overrides))


def sweep(overrides: Overrides, config_dir: str | None = None) -> list[Result]:
    """Run every combination, as `fedrun -m` would. In a dict, a list or a range is swept.

    A job that fails comes back with that status.
    """
    check_platform()
    with hydra_left_as_found():
        composer = Composer(config_dir)
        status, outcomes = sweep_command.sweep(composer, _lines(composer, overrides, sweeps=True))
    if status > 128:
        raise Interrupted(status - 128)
    return [Result(at, own.status, run_folder.read_metrics(at)[0]) for at, own in outcomes.items()]


def load(folder: str | os.PathLike) -> Result:
    """A stored run, finished or not."""
    folder = Path(folder).expanduser().resolve()
    if (record := run_folder.read_record(folder)) is None:
        inner = next(folder.glob(f"*/{run_folder.RECORD}"), None)
        hint = f" Load one of the runs in it, such as {inner.parent.name}." if inner else ""
        raise UsageError(f"{folder} is not a run's folder.{hint}")
    return Result(folder, record["status"], run_folder.read_metrics(folder)[0])


def _lines(composer: Composer, overrides: Overrides, sweeps: bool = False) -> list[str]:
    if isinstance(overrides, str):
        raise UsageError('fedrun takes a dict, or a list of overrides such as ["algo=fedpa"].')
    if not isinstance(overrides, Mapping):
        return list(overrides)
    lines, own_groups = {}, set()
    for key, value in _flat(overrides):
        options = list(value) if sweeps and _is_swept(key, value) else [value]
        if key in values.PART_GROUPS and any(
            own == "custom" or not isinstance(own, str) for own in options
        ):
            own_groups.add(key)
            options = [
                own if isinstance(own, str) else _option(composer, key, own) for own in options
            ]
        lines[key] = ",".join(as_value(_plain(key, own)) for own in options)
    # An argument of the user's own code needs no + here.
    return [
        f"{'++' * ('.' in key and key.partition('.')[0] in own_groups)}{key}={text}"
        for key, text in lines.items()
    ]


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and not (key == "data" and "x_train" in value):
            yield from _flat(value, f"{key}.")
        else:
            yield (prefix[:-1] if name == "name" and prefix[:-1] in values.GROUPS else key), value


def _is_swept(key: str, value: Any) -> bool:
    """A setting that takes a list is swept by a list of lists."""
    if not isinstance(value, list | tuple | range) and getattr(value, "ndim", 0) != 1:
        return False
    takes_list = key in values.known() and list in values.known()[key].types
    return not takes_list or any(isinstance(own, list | tuple) for own in value)


def _plain(key: str, value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | range):
        return [_plain(key, own) for own in value]
    if value is None or isinstance(value, str | int | float | os.PathLike):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    raise UsageError(f"{key} is no place for an object. Pass the whole part as one.")


def _option(composer: Composer, group: str, part: Any) -> str:
    if isinstance(part, list | tuple):
        raise UsageError(f"{group} has several values. Use fedrun.sweep.")
    return composer.add_option(group, objects.name_of(part), objects.target_for(part, group))
