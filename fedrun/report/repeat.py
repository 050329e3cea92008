"""Write the commands that repeat the runs of a report."""

import math
import shlex
from pathlib import Path

from fedrun.config.overrides import format_for_shell
from fedrun.config.values import key_of
from fedrun.parts.objects import PREFIX
from fedrun.report.groups import Run
from fedrun.report.options import Options
from fedrun.runs.folder import MANIFEST, TUNING
from fedrun.runs.storage import read_json

_FOLDER_KEYS = ("name", "hydra.run.dir", "hydra.sweep.dir")


def commands(runs: list[Run], options: Options) -> list[str]:
    """Return a command for each run, sweep or tuning, and last the report's own."""
    by_folder: dict[Path, list[Run]] = {}
    for run in runs:
        folder = run.job.folder
        is_job = any((folder.parent / name).exists() for name in (MANIFEST, TUNING))
        by_folder.setdefault(folder.parent if is_job else folder, []).append(run)
    # A branch needs its origin, so it comes after the runs that start from nothing.
    by_folder = dict(sorted(by_folder.items(), key=lambda item: bool(_origin_rounds(item[1]))))
    names = _names(list(by_folder))
    lines = []
    for folder, of_folder in by_folder.items():
        if rounds := ", ".join(map(str, _origin_rounds(of_folder))):
            lines.append(f"# The run that start_from names must be there, at round {rounds}.")
        lines += _repeat(folder, of_folder, names[folder])

    typed = {*map(str, options.folders)}
    rest = [word for word in options.arguments if str(Path(word)) not in typed]
    folders = [f"outputs/{name}" for name in names.values()]
    return [*lines, f"{shlex.join(['fedrun', 'report', *folders, *rest])} > report.html"]


def _origin_rounds(runs: list[Run]) -> list[int]:
    return sorted({run.record["origin"]["round"] for run in runs if run.record.get("origin")})


def _names(folders: list[Path]) -> dict[Path, str]:
    """Return each folder's path below outputs/. The page then shows no path of this machine."""
    names: dict[Path, str] = {}
    for number, folder in enumerate(folders, 1):
        outputs = next((parent for parent in folder.parents if parent.name == "outputs"), None)
        name = folder.relative_to(outputs or folder.parent).as_posix()
        names[folder] = f"{name}_{number}" if name in names.values() else name
    return names


def _repeat(folder: Path, runs: list[Run], name: str) -> list[str]:
    if any(PREFIX in target for run in runs for target in run.job.settings.targets):
        return [f"# {name!r} got objects from Python. To repeat it, run its script again."]
    if (folder / TUNING).exists():
        return [_tune_command(read_json(folder / TUNING)["command"], name)]
    typed = [_by_key(run.job.overrides) for run in runs]
    flags = _flags(runs[0])
    if len(runs) > 1 and all(_flags(run) == flags for run in runs) and (grid := _as_grid(typed)):
        return [_command(["-m", *flags], grid, name)]
    singles = []
    for run, lines in zip(runs, typed, strict=True):
        path = name / run.job.folder.relative_to(folder)
        singles.append(_command(_flags(run), [*lines.values()], path.as_posix()))
    return singles


def _flags(run: Run) -> list[str]:
    """Return the run's flags, with a --config-dir that is relative to where the run began."""
    return [flag.replace(f"={run.job.workdir}/", "=") for flag in run.job.flags]


def _by_key(overrides: list[str]) -> dict[str, str]:
    return {key_of(line): line for line in overrides if key_of(line) not in _FOLDER_KEYS}


def _as_grid(typed: list[dict[str, str]]) -> list[str] | None:
    """Return the overrides of one sweep that gives exactly these jobs, if there is such a sweep."""
    if any(lines.keys() != typed[0].keys() for lines in typed):
        return None
    distinct = [list(dict.fromkeys(lines[key] for lines in typed)) for key in typed[0]]
    if math.prod(map(len, distinct)) != len(typed):
        return None
    return [",".join([first, *(x.partition("=")[2] for x in rest)]) for first, *rest in distinct]


def _tune_command(stored: dict, name: str) -> str:
    flags = ["tune"]
    for option in ("config_dir", "config_name", "trials", "seeds", "batch"):
        if stored[option]:
            flags += [f"--{option.replace('_', '-')}", str(stored[option])]
    if not stored.get("pruning", True):
        flags.append("--no-pruning")
    return _command(flags, [*_by_key(stored["overrides"]).values()], name)


def _command(flags: list[str], overrides: list[str], name: str) -> str:
    return shlex.join(["fedrun", *flags, *overrides, format_for_shell("name", name)])
