"""Name a sweep's jobs, and keep its manifest (sweep.json), which lists them, started or not."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedrun.config import values
from fedrun.config.composed import ComposedSweep
from fedrun.errors import UsageError
from fedrun.runs.folder import MANIFEST, RECORD, TUNING, Job, typed_values
from fedrun.runs.migrations import upgrade_listed_job, upgrade_record
from fedrun.runs.storage import read_json, write_json


def job_name(varied: dict[str, str]) -> str:
    """Return a folder name for these values of the swept settings. A path gives its last part."""
    whole = ",".join(f"{key}={value}" for key, value in varied.items()) or "run"
    safe = re.sub(r"[^\w=,.+-]", "_", re.sub(r"=[^,]*/(?=[^,])", "=", whole))
    if safe == whole and len(safe.encode()) <= 240:
        return safe
    # Characters were lost, so a digest keeps different values apart.
    kept = safe.encode()[:200].decode(errors="ignore")
    return f"{kept}_{hashlib.sha256(whole.encode()).hexdigest()[:6]}"


def job_names(composed: ComposedSweep) -> list[str]:
    if "name" in composed.varied:
        raise UsageError("name is the whole sweep's folder, so it cannot be swept.")
    names = []
    for job in composed.jobs:
        typed = {key: text.strip("'\"") for key, text in typed_values(job.overrides).items()}
        names.append(job.folder or job_name({key: typed[key] for key in composed.varied}))
    for name, count in Counter(names).items():
        if count > 1 or Path(name).is_absolute() or ".." in Path(name).parts or name == ".":
            raise UsageError(f"Each job needs its own folder in the sweep's, and {name} is not.")
    return names


def _read_jobs(folder: Path) -> list[Job]:
    listed = _read_manifest(folder)
    by_command: dict[int, list[Path]] = {}
    for name, entry in listed.items():
        by_command.setdefault(entry["command"], []).append(folder / name)
    siblings = {command: tuple(folders) for command, folders in by_command.items()}
    jobs = []
    for name, entry in listed.items():
        settings, workdir = values.parse(entry["settings"]), Path(entry["workdir"])
        job = Job(folder / name, settings, entry["overrides"], workdir, siblings[entry["command"]])
        jobs.append(replace(job, failed=entry["failed"], flags=tuple(entry["flags"])))
    return jobs


def add_jobs(folder: Path, jobs: Sequence[Job], *, together: bool = False) -> None:
    """Add or update the jobs in sweep.json. Jobs added `together` must use equal data and code."""
    listed = _read_manifest(folder)
    new_command = 1 + max((job["command"] for job in listed.values()), default=0)
    for job in jobs:
        name = str(job.folder.relative_to(folder))
        old_command = listed[name]["command"] if name in listed else 0
        listed[name] = {
            "overrides": job.overrides,
            "workdir": str(job.workdir),
            "settings": values.nested(job.settings),
            "command": new_command if together else old_command,
            "failed": job.failed,
            "flags": job.flags,
        }
    write_json(folder / MANIFEST, {"jobs": listed})


def _read_manifest(folder: Path) -> dict[str, Any]:
    stored = read_json(folder / MANIFEST)["jobs"] if (folder / MANIFEST).exists() else {}
    return {name: upgrade_listed_job(job) for name, job in stored.items()}


def find_jobs(root: Path) -> list[Job]:
    """Return every run at or below `root`, and every job that a sweep there has yet to start.

    In a tuning's folder, only the runs of the winning settings count, and not the trials.
    """
    root = root.expanduser().resolve()
    jobs: dict[Path, Job] = {}
    for path in sorted(root.rglob(MANIFEST)):
        jobs |= {job.folder: job for job in _read_jobs(path.parent)}
    for path in sorted(root.rglob(RECORD)):
        record = upgrade_record(read_json(path))
        settings = values.parse(record["settings"])
        if listed := jobs.get(path.parent):  # The sweep may have been extended since.
            settings = replace(settings, rounds=max(settings.rounds, listed.settings.rounds))
        workdir, flags = Path(record["workdir"]), tuple(record["flags"])
        jobs[path.parent] = Job(path.parent, settings, record["overrides"], workdir, flags=flags)
    for path in root.rglob(TUNING):
        final = {path.parent / name for name in read_json(path)["final"]}
        others = {folder for folder in jobs if path.parent in folder.parents} - final
        jobs = {folder: job for folder, job in jobs.items() if folder not in others}
        if not jobs:
            raise UsageError(f"{path.parent} has no winners yet. Its trials are in trials/.")
    if not jobs:
        raise UsageError(f"{root} {'holds no runs' if root.is_dir() else 'is not a folder'}.")
    return list(jobs.values())
