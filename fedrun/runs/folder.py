"""A run's folder: where it is, which files it has, how to read them, and whether all are there."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import orjson
import yaml

from fedrun.config import values
from fedrun.config.schema import Choice, Settings
from fedrun.errors import UsageError
from fedrun.runs.migrations import PREPARATION, UNKNOWN, upgrade_record
from fedrun.runs.storage import FORMAT, is_intact_archive, read_json, writing
from fedrun.support import limits
from fedrun.support.tags import History

RECORD, CONFIG, METRICS, CODE = "run.json", "config.yaml", "metrics.jsonl", "code.json"
MODEL, BEST, ADAPTER, EVENTS = "model.pt", "best.pt", "adapter", "events.out.tfevents.*"
CLIENT_SCORES, PARTITION = "clients.csv", "partition.npz"
MANIFEST, TUNING = "sweep.json", "tune.json"  # These mark a sweep's and a tuning's folder.
# Runs that differ only in these settings are repeats of one experiment. Branches are compared by
# their recorded origin instead of the path in start_from.
REPEAT_KEYS = ("seed", "partition.seed", "start_from")

Record = dict[str, Any]  # the content of a run.json

_user_folder: Path | None = None  # the user's working directory, while a job runs in another


@dataclass(frozen=True)
class Job:
    """A run that is to be started or continued, alone or in a sweep."""

    folder: Path
    settings: Settings
    overrides: list[str]  # as the user typed them
    workdir: Path  # the directory that holds the user's code
    siblings: tuple[Path, ...] = ()  # the folders of all jobs that the same command listed
    failed: bool = False  # The sweep stores this, since a refused job writes no record.
    flags: tuple[str, ...] = ()  # the command's flags, such as --config-dir
    shared_folders: tuple[Path, ...] = ()  # for checkpoints that other jobs share; see shared.py

    def title_of(self, choice: Choice) -> str:
        """Return a part's name for display. For a user's part with a YAML file, use the file's."""
        typed = typed_values(self.overrides)
        name = typed.get(choice.config_group, "custom")
        is_from_file = name != "custom" and f"{choice.config_group}._target_" not in typed
        return name if is_from_file and not choice.is_built_in else choice.title


def typed_values(overrides: list[str]) -> dict[str, str]:
    return {values.key_of(line): line.partition("=")[2] for line in overrides}


def new_folder(settings: Settings, chosen: str | None, label: str) -> Path:
    if chosen or settings.name:
        return Path(chosen or f"outputs/{settings.name}").expanduser().resolve()
    stem = f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}_{label}"
    for number in count(1):
        folder = Path(stem if number == 1 else f"{stem}_{number}").resolve()
        with writing(folder), suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


@contextmanager
def working_in(workdir: Path) -> Iterator[None]:
    """Change to a job's working directory if it exists. The user may resume from anywhere."""
    global _user_folder
    before, _user_folder = _user_folder, Path.cwd()
    try:
        with chdir(workdir if workdir.is_dir() else _user_folder):
            yield
    finally:
        _user_folder = before


def format_path(path: Path) -> str:
    here = _user_folder or Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def sweep_name(folder: Path) -> str | None:
    """Return the name of the run's sweep, if any. For a trial of a tuning, it is NAME/trials."""
    sweeps = [parent.name for parent in folder.parents[:3] if (parent / MANIFEST).exists()]
    if sweeps[:1] == ["trials"] and (folder.parents[2] / TUNING).exists():
        return f"{folder.parents[2].name}/trials"
    return sweeps[0] if sweeps else None


def mismatch_error(folder: Path, what: str, differences: list[str]) -> UsageError:
    return UsageError(
        "\n  ".join([f"{format_path(folder)} holds a run with {what}:", *differences])
        + "\nNothing was changed. Choose another name, or branch with start_from=."
    )


def read_record(folder: Path) -> Record | None:
    return upgrade_record(read_json(folder / RECORD)) if (folder / RECORD).exists() else None


def read_metrics(folder: Path) -> tuple[History, int]:
    """Return the rows of metrics.jsonl, and the number of lines that are damaged."""
    path = folder / METRICS
    lines = path.read_bytes().splitlines() if path.exists() else []
    rows = []
    for line in lines:
        with suppress(ValueError):
            row = orjson.loads(line)  # A report may read a million lines, and orjson is fast.
            if isinstance(row, dict) and "round" in row:
                rows.append(row)
    return rows, len(lines) - len(rows)


def metrics_lines(history: History) -> str:
    return "".join(json.dumps(row) + "\n" for row in history)


def config_text(settings: Settings) -> str:
    text = yaml.safe_dump(values.nested(settings), sort_keys=False, allow_unicode=True)
    return f"# fedrun format {FORMAT}\n{text}"


def stored_slots(job: Job) -> int | None:
    """Return among how many jobs a begun job shared the machine, unless that no longer applies."""
    record = read_record(job.folder)
    if not record or record["cores"] not in (None, limits.cores()):
        return None
    asked = values.parse(record["settings"]).engine.jobs
    return record["slots"] if asked == job.settings.engine.jobs else None


def is_finished(job: Job) -> bool:
    """Return whether the folder holds every round, score and file that the job asks for."""
    folder = job.folder
    record, rows = read_record(folder), read_metrics(folder)[0]
    if not record or record["status"] != "finished":
        return False
    asked, stored = job.settings.eval, values.parse(record["settings"]).eval
    for option in ("final", "train", "clients"):
        if getattr(asked, option) is True and getattr(stored, option) is not True:
            return False
    if [row["round"] for row in rows] != list(range(last_round(job, record) + 1)):
        return False

    # The other files are made from the checkpoint and the data, so a resume can restore them.
    try:
        read_json(folder / CODE)
        task = read_json(folder / PREPARATION)["task"]
    except UsageError:
        return False
    if exports_adapter(job.settings, record, task):
        saved, actual = record["adapter"], adapter_checksums(folder)
        if saved is None:  # The adapter has not been exported from the last checkpoint.
            return False
        if not all(name in actual and saved[name] in (actual[name], UNKNOWN) for name in saved):
            return False
    return (
        has_intact_models(folder, record)
        and all(is_intact_archive(path) for path in folder.glob(PARTITION))
        and (folder / CONFIG).exists()
        and any(path.stat().st_size for path in folder.glob(EVENTS))
    )


def last_round(job: Job, record: Record) -> int:
    return record.get("stopped_at") or job.settings.rounds


def has_intact_models(folder: Path, record: Record) -> bool:
    names = [MODEL] if record["best_round"] is None else [MODEL, BEST]
    return all(is_intact_archive(folder / name) for name in names)


def exports_adapter(settings: Settings, record: Record, task: str) -> bool:
    return settings.model_hooks.has_adapter(settings, task) and not record["keeps_parameters"]


def adapter_checksums(folder: Path) -> dict[str, str]:
    """Return a checksum of each adapter file except README.md, which users may edit."""
    paths = [path for path in (folder / ADAPTER).glob("*") if path.name != "README.md"]
    files = [path for path in paths if path.is_file()]
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
