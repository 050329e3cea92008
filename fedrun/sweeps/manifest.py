"""A sweep's folder: its jobs' names, and the list of all its jobs, started or not."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedrun.config import values
from fedrun.errors import UsageError
from fedrun.runs.folder import MANIFEST, RECORD, Job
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


def read_jobs(folder: Path) -> list[Job]:
    listed = read_json(folder / MANIFEST)["jobs"] if (folder / MANIFEST).exists() else {}
    return [
        Job(
            folder / name,
            values.parse(job["settings"]),
            job["overrides"],
            Path(job["workdir"]),
            job.get("failed", False),
        )
        for name, job in listed.items()
    ]


def add_jobs(folder: Path, jobs: Sequence[Job]) -> None:
    """A later sweep into the same folder adds to the list."""
    listed = {
        str(job.folder.relative_to(folder)): {
            "overrides": job.overrides,
            "workdir": str(job.workdir),
            "settings": values.nested(job.settings),
            "failed": job.failed,
        }
        for job in [*read_jobs(folder), *jobs]
    }
    write_json(folder / MANIFEST, {"jobs": listed})


def find_jobs(root: Path) -> list[Job]:
    """Every run at or below `root`, and every job that a sweep there has yet to start."""
    root = root.expanduser().resolve()
    jobs = {
        job.folder: job for path in sorted(root.rglob(MANIFEST)) for job in read_jobs(path.parent)
    }
    for path in sorted(root.rglob(RECORD)):
        record = read_json(path)
        settings = values.parse(record["settings"])
        if listed := jobs.get(path.parent):  # An extension of its sweep may not have reached it.
            settings = replace(settings, rounds=max(settings.rounds, listed.settings.rounds))
        jobs[path.parent] = Job(path.parent, settings, record["overrides"], Path(record["workdir"]))
    if not jobs:
        raise UsageError(f"{root} {'holds no runs' if root.is_dir() else 'is not a folder'}.")
    return list(jobs.values())
