"""Make a run's record (run.json), and write the files that describe a run before it trains."""

import platform
import subprocess
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from fedrun import __version__
from fedrun.config import conditions, values
from fedrun.data.io.cache import fingerprint, hash_files
from fedrun.engine.setup.engine import Engine
from fedrun.runs import corrections
from fedrun.runs import folder as run_folder
from fedrun.runs.folder import Record
from fedrun.runs.migrations import REVISION
from fedrun.runs.start import CheckedJob
from fedrun.runs.storage import FORMAT, write_atomically, write_json
from fedrun.support import console


def new_record(checked: CheckedJob, state: dict[str, Any], origin: Record | None) -> Record:
    """Return the record of a job that starts from `state`. `add_placement` completes it."""
    job, experiment, old, code = checked
    data_path = Path(job.settings.data.path or "")
    versions = {"fedrun": __version__, "torch": version("torch"), "numpy": version("numpy")}
    record = {
        "status": "running",
        "round": state["round"],
        "versions": versions | {"python": platform.python_version()},
        "git": _git_commit(),
        "data": experiment.data.fingerprints,
        "file": hash_files([data_path]) if data_path.is_file() else None,
        "code": fingerprint(code) if code else None,
        "frozen": experiment.frozen_fingerprint,
        "model_seed": experiment.model_seed,
        "revision": REVISION,
        "began_in_revision": old["began_in_revision"] if old else REVISION,
        "corrections": _announce_faults(checked, state),
        **experiment.choices.record,
        "metric_directions": experiment.metric_directions,
        "stop_metric": experiment.stopping.tag,
        "clients": len(experiment.data.sizes),
        "head": experiment.network.head,
        "takes_ids": bool(experiment.network.inputs.tokens),
        "keeps_parameters": bool(experiment.local_parameters),
        "workdir": str(Path.cwd()),
        "overrides": job.overrides,
        "flags": job.flags,
        "conditions": conditions.declared_by_user(job.settings, job.flags),
        "settings": values.nested(job.settings),
        "origin": origin,
    }
    if old:  # The settings were adapted when the run began, and its YAML files may be gone.
        record["adaptable"] = old["adaptable"]
        for key in ("asked", "adapted"):
            record[key] = record[key] | old[key]
        record["conditions"] = old["conditions"] | record["conditions"]
    return record


def _git_commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.SubprocessError):
        output = subprocess.check_output(command, stderr=subprocess.PIPE, text=True, timeout=5)
        return output.strip()
    return None


def _announce_faults(checked: CheckedJob, state: dict[str, Any]) -> list[str]:
    """Warn of earlier releases' faults in the rounds so far, and return the faults to store."""
    job, experiment, old, _ = checked
    to_store = []
    if old:
        new_faults = corrections.find_on_resume(old, experiment, state)
        to_store = list(dict.fromkeys(old["corrections"] + new_faults))
        corrections.warn_of_faults(
            corrections.find_faults(job.folder, old | {"corrections": to_store})
        )
    elif job.settings.start_from:
        origin = Path(job.settings.start_from)
        inherited = corrections.find_faults(origin, run_folder.read_record(origin))
        to_store = [f"in the run that it branched from, {fault}" for fault in inherited]
        corrections.warn_of_faults(to_store)
    return to_store


def add_placement(record: Record, old: Record | None, placement: dict[str, Any]) -> None:
    """Record the device, workers, threads and path. Warn if these or torch's version changed."""
    record |= placement
    if old:
        was = old | {"torch": old["versions"]["torch"]}
        now = placement | {"torch": record["versions"]["torch"]}
        if changes := "; ".join(f"{key} was {was[key]}" for key in now if was[key] != now[key]):
            console.notify(f"Rounding will differ from an unbroken run's: {changes}.")


def write_setup(checked: CheckedJob, record: Record, engine: Engine) -> None:
    """Write the files that describe the run. The record is first, as it marks a run's folder."""
    folder, data = checked.job.folder, checked.experiment.data
    write_json(folder / run_folder.RECORD, record)
    write_json(folder / run_folder.CODE, {"sources": checked.code})
    write_atomically(folder / run_folder.CONFIG, run_folder.config_text(checked.job.settings))
    write_json(folder / run_folder.PREPARATION, data.preparation.stored())
    if data.indices is not None:
        arrays: dict[str, Any] = {f"{name}_rows": rows for name, rows in data.source_rows.items()}
        arrays |= {"indices": data.indices, "offsets": data.offsets, "format": FORMAT}
        write_atomically(folder / run_folder.PARTITION, lambda file: np.savez(file, **arrays))
    for group, facts in engine.facts.items():
        write_json(folder / f"{group}.json", facts)
