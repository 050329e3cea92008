"""A run's folder: its name, its record and its metrics."""

import difflib
import hashlib
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import orjson
import yaml

from fedrun import __version__
from fedrun.config import values
from fedrun.config.schema import Choice, Settings
from fedrun.config.setting import spelled
from fedrun.errors import UsageError
from fedrun.parts import usercode
from fedrun.runs.storage import FORMAT, is_sound_archive, read_json, writing
from fedrun.support import console
from fedrun.support.tags import History

RECORD, CONFIG, METRICS, CODE = "run.json", "config.yaml", "metrics.jsonl", "code.json"
MODEL, PREPARATION, EVENTS = "model.pt", "preparation.json", "events.out.tfevents.*"
BEST, CLIENT_SCORES, ADAPTER = "best.pt", "clients.csv", "adapter"
PARTITION = "partition.npz"
MANIFEST, TUNING = "sweep.json", "tune.json"  # mark the folders of a sweep and of a tuning
# Runs that differ only in these are repeats of one experiment. A branch's origin stands in for
# the path in start_from.
NOT_OF_A_GROUP = ("seed", "partition.seed", "start_from")
_user_folder: Path | None = None  # while a job runs


@dataclass(frozen=True)
class Job:
    folder: Path
    settings: Settings
    overrides: list[str]  # as the user typed them
    workdir: Path  # where the user's own code is
    siblings: tuple[Path, ...] = ()  # the folders of the jobs that one command listed with it
    failed: bool = False  # as its sweep last saw it; a job that is refused writes no record
    flags: tuple[str, ...] = ()  # of its command, such as --config-dir
    forks: tuple[Path, ...] = ()  # see `shared`

    def title_of(self, choice: Choice) -> str:
        """The user's own part goes by the name of its YAML file, if it was chosen by one."""
        typed = dict(line.lstrip("+").partition("=")[::2] for line in self.overrides)
        name = typed.get(choice.group, "custom")
        is_by_file = name != "custom" and f"{choice.group}._target_" not in typed
        return name if is_by_file and not choice.is_built_in else choice.title


def new_folder(settings: Settings, chosen: str | None, label: str) -> Path:
    """The folder that the user chose or named, or else a fresh one."""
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
    """A job runs where its code is, which for a resumed one may not be where the user is."""
    global _user_folder
    before, _user_folder = _user_folder, Path.cwd()
    try:
        with chdir(workdir if workdir.is_dir() else _user_folder):
            yield
    finally:
        _user_folder = before


def shown(path: Path) -> str:
    here = _user_folder or Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def sweep_of(folder: Path) -> str | None:
    """The name of the sweep that a run belongs to. A tuning's trials are one of their own."""
    sweeps = [above.name for above in folder.parents[:3] if (above / MANIFEST).exists()]
    if sweeps[:1] == ["trials"] and (folder.parents[2] / TUNING).exists():
        return f"{folder.parents[2].name}/trials"
    return sweeps[0] if sweeps else None


def read_record(folder: Path) -> dict[str, Any] | None:
    return read_json(folder / RECORD) if (folder / RECORD).exists() else None


def read_metrics(folder: Path) -> tuple[History, int]:
    """The whole lines of metrics.jsonl, and how many others there are."""
    path = folder / METRICS
    lines = path.read_bytes().splitlines() if path.exists() else []
    rows = []
    for line in lines:
        with suppress(ValueError):  # orjson, because a report may read a million lines
            if isinstance(row := orjson.loads(line), dict) and "round" in row:
                rows.append(row)
    return rows, len(lines) - len(rows)


def is_finished(job: Job) -> bool:
    """Whether the folder holds all that the job asks for."""
    record, rows = read_record(job.folder), read_metrics(job.folder)[0]
    if not record or record["status"] != "finished":
        return False
    asked, had = job.settings.eval, record["settings"]["eval"]
    return (
        [row["round"] for row in rows] == list(range(last_round(job, record) + 1))
        and not (asked.final and not had["final"])
        and not (asked.train and not had["train"])
        and not (asked.clients is True and had.get("clients") is not True)
        and _has_derived_files(job, record)
    )


def _has_derived_files(job: Job, record: dict[str, Any]) -> bool:
    """Whether the files that follow from the checkpoint and the data are there, and sound."""
    folder = job.folder
    try:
        read_json(folder / CODE)
        task = read_json(folder / PREPARATION)["task"]
    except UsageError:
        return False
    return (
        has_sound_models(folder, record)
        and (not exports_adapter(job.settings, record, task) or _has_sound_adapter(folder, record))
        and all(is_sound_archive(path) for path in folder.glob(PARTITION))
        and (folder / CONFIG).exists()
        and any(path.stat().st_size for path in folder.glob(EVENTS))
    )


def has_sound_models(folder: Path, record: dict[str, Any]) -> bool:
    names = [MODEL] if record.get("best_round") is None else [MODEL, BEST]
    return all(is_sound_archive(folder / name) for name in names)


def exports_adapter(settings: Settings, record: dict[str, Any], task: str) -> bool:
    """A LoRA run that has a global model does."""
    return settings.model_hooks.has_adapter(settings, task) and not record.get("keeps_parameters")


def adapter_checksums(folder: Path) -> dict[str, str]:
    """The adapter's formats have none themselves. Its model card is the user's to edit."""
    paths = [path for path in (folder / ADAPTER).glob("*") if path.is_file()]
    return {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in paths
        if path.name != "README.md"
    }


def _has_sound_adapter(folder: Path, record: dict[str, Any]) -> bool:
    found = adapter_checksums(folder)
    if "adapter" not in record:  # Earlier releases stored no checksums.
        return {"adapter_config.json", "adapter_model.safetensors"} <= found.keys()
    return record["adapter"] is not None and record["adapter"].items() <= found.items()


def last_round(job: Job, record: dict[str, Any]) -> int:
    """The one that the job ends with, which may be early."""
    return record.get("stopped_at") or job.settings.rounds


def say_finished(folder: Path) -> None:
    stopped = (read_record(folder) or {}).get("stopped_at")
    more = (
        "To go past its early stop, branch with start_from=."
        if stopped
        else "A higher rounds= extends it."
    )
    console.say(f"{shown(folder)} is already finished. {more}")


def metrics_lines(history: History) -> str:
    return "".join(json.dumps(row) + "\n" for row in history)


def config_text(settings: Settings) -> str:
    text = yaml.safe_dump(values.nested(settings), sort_keys=False, allow_unicode=True)
    return f"# fedrun format {FORMAT}\n{text}"


def environment() -> dict[str, Any]:
    commit = None
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        found = subprocess.run(command, capture_output=True, text=True, timeout=5, check=True)
        commit = found.stdout.strip()
    versions = {"fedrun": __version__} | {name: version(name) for name in ("torch", "numpy")}
    return {"versions": versions | {"python": sys.version.split()[0]}, "git": commit}


def refusal(folder: Path, what: str, differences: list[str]) -> UsageError:
    return UsageError(
        "\n  ".join([f"{shown(folder)} holds a run with {what}:", *differences])
        + "\nNothing was changed. Choose another name, or branch with start_from=."
    )


def check_settings(folder: Path, record: dict[str, Any], settings: Settings) -> None:
    old, new = values.decisive(values.parse(record["settings"])), values.decisive(settings)
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    shown_keys = [key for key in changed if key in old and key in new] or changed
    if changed:
        lines = [f"{key}: {spelled(old.get(key))} -> {spelled(new.get(key))}" for key in shown_keys]
        if "rounds" in shown_keys:
            lines.append("(client.schedule=cosine and privacy.epsilon depend on rounds)")
        raise refusal(folder, "other settings", lines)
    if settings.rounds < record["round"]:
        raise UsageError(
            f"{shown(folder)} is at round {record['round']}, past rounds={settings.rounds}. "
            "Raise rounds, or choose another name."
        )


def check_code(folder: Path, code: dict[str, str]) -> None:
    try:
        old = read_json(folder / CODE)["sources"]
    except UsageError:
        from fedrun.data.io.cache import fingerprint

        if read_json(folder / RECORD).get("code") in (None, fingerprint(code)):
            return
        raise refusal(folder, "other code of yours", [f"{CODE} is damaged or missing"]) from None
    lines = [
        line
        for name in code  # One that is no longer imported shows in its importer.
        if name in old or not name.endswith(usercode.PACKAGE)
        for line in difflib.unified_diff(
            old.get(name, "").splitlines(),
            code.get(name, "").splitlines(),
            f"{name}, as it was",
            f"{name}, now",
            n=1,
            lineterm="",
        )
    ]
    if lines:
        raise refusal(folder, "other code of yours", lines[:40])
