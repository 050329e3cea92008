"""Whether a job may use its folder, and where it starts: afresh, resumed, or branched."""

from pathlib import Path
from typing import Any

import numpy as np

from fedrun.config import values
from fedrun.data.cache import fingerprint
from fedrun.data.examples import FederatedData
from fedrun.engine.setup import Engine, Experiment
from fedrun.errors import UsageError
from fedrun.runs import checkpoint
from fedrun.runs import folder as run_folder
from fedrun.runs.branch import branched
from fedrun.runs.checkpoint import Checkpoint
from fedrun.runs.folder import Job, shown
from fedrun.runs.storage import FORMAT, write_atomically, write_json
from fedrun.support import console

Record = dict[str, Any]
_PARTITION, _PREPARATION = "partition.npz", "preparation.json"


def checked_record(job: Job, code: dict[str, str]) -> Record | None:
    """The record of the run that the folder holds, which must be this job's."""
    record = run_folder.read_record(job.folder)
    if record is not None:
        run_folder.check_settings(job.folder, record, job.settings)
        run_folder.check_code(job.folder, code)
        return record
    ours = [
        run_folder.MANIFEST,
        run_folder.CONFIG,
        run_folder.METRICS,
        run_folder.CODE,
        checkpoint.LATEST,
        checkpoint.MODEL,
    ]
    for pattern in [*ours, _PARTITION, _PREPARATION, "events.out.tfevents.*"]:
        if path := next(job.folder.glob(pattern), None):
            raise UsageError(
                f"{shown(job.folder)} holds {path.name} but is not a run's folder. Choose another."
            )
    return None


def check_data(job: Job, record: Record | None, fingerprints: dict[str, str]) -> None:
    if record and (changed := [k for k, v in fingerprints.items() if record["data"][k] != v]):
        lines = [
            f"{key} fingerprint: {record['data'][key]} -> {fingerprints[key]}" for key in changed
        ]
        raise run_folder.refusal(job.folder, "other data", lines[:1])


def new_record(
    job: Job,
    old: Record | None,
    experiment: Experiment,
    engine: Engine,
    *,
    code: dict[str, str],
    origin: Record | None,
) -> Record:
    placement = engine.placement
    environment = run_folder.environment()
    if old:
        was = old | {"torch": old["versions"]["torch"]}
        now = placement | {"torch": environment["versions"]["torch"]}
        if changes := "; ".join(f"{key} was {was[key]}" for key in now if was[key] != now[key]):
            console.warn(f"Rounding will differ from an unbroken run's: {changes}.")
    return {
        "status": "running",
        "round": engine.state.round,
        **environment,
        **placement,
        "data": experiment.data.fingerprints,
        "metric_directions": experiment.metric_directions,
        "code": fingerprint(code) if code else None,
        "workdir": str(Path.cwd()),
        "overrides": job.overrides,
        "settings": values.nested(job.settings),
        "origin": origin,
    }


def write_setup(job: Job, data: FederatedData, record: Record, code: dict[str, str]) -> None:
    """The record comes first, since it is what marks the folder as this run's."""
    write_json(job.folder / run_folder.RECORD, record)
    write_json(job.folder / run_folder.CODE, {"sources": code})
    write_atomically(job.folder / run_folder.CONFIG, run_folder.config_text(job.settings))
    write_json(job.folder / _PREPARATION, data.preparation)
    if data.indices is not None:
        arrays: dict[str, Any] = {f"{name}_rows": rows for name, rows in data.source_rows.items()}
        arrays |= {"indices": data.indices, "offsets": data.offsets, "format": FORMAT}
        write_atomically(job.folder / _PARTITION, lambda file: np.savez(file, **arrays))


def starting_point(
    job: Job, record: Record | None, data: dict[str, str], initial: dict[str, Any]
) -> tuple[Checkpoint, Record | None]:
    """The checkpoint to go on from and, for a branch, a description of its origin."""
    found, damaged = checkpoint.load(job.folder) if record else (None, [])
    if record and found:
        checkpoint.set_aside(damaged)
        if torn := run_folder.read_metrics(job.folder)[1]:
            console.warn(
                f"{run_folder.METRICS} had {torn} torn lines; it is restored from the checkpoint."
            )
        return found, record["origin"]
    # A run that stopped before its first checkpoint has lost nothing, and starts again.
    if record and record["round"] > (record["origin"]["round"] if record["origin"] else 0):
        raise UsageError(
            f"{shown(job.folder)} reached round {record['round']}, but its {checkpoint.LATEST} is "
            "missing. Nothing was changed. Restore it, or start again under another name."
        )
    if job.settings.start_from is None:
        return Checkpoint(initial, []), None
    return branched(job.settings, data, initial)
