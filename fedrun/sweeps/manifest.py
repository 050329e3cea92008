"""A sweep's folder: its jobs' names, and the list of all its jobs, started or not."""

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
from fedrun.runs.folder import MANIFEST, RECORD, TUNING, Job
from fedrun.runs.storage import read_json, write_json


def job_name(varied: dict[str, str]) -> str:
    """A folder's name from the values of the varied settings. A path is named by its last part."""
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
        lines = (line.partition("=") for line in job.overrides)
        typed = {values.key_of(key): value.strip("'\"") for key, _, value in lines}
        names.append(job.folder or job_name({key: typed[key] for key in composed.varied}))
    for name, count in Counter(names).items():
        if count > 1 or Path(name).is_absolute() or ".." in Path(name).parts or name == ".":
            raise UsageError(
                f"Each job needs its own folder inside the sweep's, and {name} is not."
            )
    return names


def read_jobs(folder: Path) -> list[Job]:
    listed = _listed(folder)
    by_command: dict[int, list[Path]] = {}
    for name, job in listed.items():
        by_command.setdefault(job.get("command", 0), []).append(folder / name)
    siblings = {command: tuple(folders) for command, folders in by_command.items()}
    return [
        Job(
            folder / name,
            values.parse(job["settings"]),
            job["overrides"],
            Path(job["workdir"]),
            siblings=siblings[job.get("command", 0)],
            failed=job.get("failed", False),
            flags=tuple(job.get("flags", ())),
        )
        for name, job in listed.items()
    ]


def add_jobs(folder: Path, jobs: Sequence[Job], *, together: bool = False) -> None:
    """Add to the list, or bring it up to date. Jobs listed `together` become siblings."""
    listed = _listed(folder)
    new_command = 1 + max((job.get("command", 0) for job in listed.values()), default=0)
    for job in jobs:
        name = str(job.folder.relative_to(folder))
        listed[name] = {
            "overrides": job.overrides,
            "workdir": str(job.workdir),
            "settings": values.nested(job.settings),
            "command": new_command if together else listed.get(name, {}).get("command", 0),
            "failed": job.failed,
            "flags": job.flags,
        }
    write_json(folder / MANIFEST, {"jobs": listed})


def _listed(folder: Path) -> dict[str, Any]:
    return read_json(folder / MANIFEST)["jobs"] if (folder / MANIFEST).exists() else {}


def find_jobs(root: Path) -> list[Job]:
    """Every run at or below `root`, and every job that a sweep there has yet to start.

    Of a tuning, only the winners' runs on fresh seeds count.
    """
    root = root.expanduser().resolve()
    jobs = {
        job.folder: job for path in sorted(root.rglob(MANIFEST)) for job in read_jobs(path.parent)
    }
    for path in sorted(root.rglob(RECORD)):
        record = read_json(path)
        settings = values.parse(record["settings"])
        if listed := jobs.get(path.parent):  # An extension of its sweep may not have reached it.
            settings = replace(settings, rounds=max(settings.rounds, listed.settings.rounds))
        workdir, flags = Path(record["workdir"]), tuple(record.get("flags", ()))
        jobs[path.parent] = Job(path.parent, settings, record["overrides"], workdir, flags=flags)
    for path in root.rglob(TUNING):
        final = {path.parent / name for name in read_json(path)["final"]}
        jobs = {at: job for at, job in jobs.items() if at in final or path.parent not in at.parents}
        if not jobs:
            raise UsageError(f"{path.parent} has no winners yet. Its trials are in trials/.")
    if not jobs:
        raise UsageError(f"{root} {'holds no runs' if root.is_dir() else 'is not a folder'}.")
    return list(jobs.values())
