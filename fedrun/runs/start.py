"""Whether a job may use its folder, and where it starts: afresh, resumed, or branched."""

from pathlib import Path
from typing import Any

import numpy as np

from fedrun.config import conditions, values
from fedrun.contracts.model import MODEL_FILES
from fedrun.data.examples import FederatedData
from fedrun.data.io.cache import content, fingerprint
from fedrun.engine.setup.experiment import Experiment
from fedrun.errors import UsageError
from fedrun.runs import checkpoint, corrections, migrations
from fedrun.runs import folder as run_folder
from fedrun.runs.branch import branched
from fedrun.runs.checkpoint import Checkpoint
from fedrun.runs.folder import PARTITION, Job, shown
from fedrun.runs.storage import FORMAT, write_atomically, write_json
from fedrun.support import console

Record = dict[str, Any]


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
        run_folder.MODEL,
        run_folder.BEST,
        run_folder.CLIENT_SCORES,
    ]
    for pattern in [*ours, PARTITION, run_folder.PREPARATION, run_folder.EVENTS]:
        if path := next(job.folder.glob(pattern), None):
            raise UsageError(
                f"{shown(job.folder)} holds {path.name} but is not a run's folder. Choose another."
            )
    return None


def check_inputs(job: Job, record: Record | None, experiment: Experiment) -> None:
    if record is None:
        return
    for key, now in experiment.data.fingerprints.items():
        if record["data"].get(key, now) != now:
            lines = [f"{key} fingerprint: {record['data'][key]} -> {now}"]
            if record.get("revision", 1) == 1:
                lines.append("(If the data is as it was, see CHANGELOG.md on misread files.)")
            what = "another pretrained model" if key == MODEL_FILES else "other data"
            raise run_folder.refusal(job.folder, what, lines)
    if not checkpoint.has_same_frozen(job.folder, record, experiment):
        line = "the model's parameters that are not trained, as from a pretrained file"
        raise run_folder.refusal(job.folder, "other frozen weights", [line])


def check_extension(job: Job, record: Record | None, experiment: Experiment) -> None:
    began_with = record["settings"]["rounds"] if record else job.settings.rounds
    if began_with != job.settings.rounds and "rounds" in experiment.depends_on:
        lines = [
            f"rounds: {began_with} -> {job.settings.rounds}",
            "(A part that takes `settings` may depend on rounds, unless its depends_on says not.)",
        ]
        raise run_folder.refusal(job.folder, "other settings", lines)


def model_seed(job: Job, record: Record | None) -> int:
    """A branch builds its model as its origin did, so that what is not trained is the same."""
    if record is None and job.settings.start_from:
        record = run_folder.read_record(Path(job.settings.start_from))
    return record.get("model_seed", record["settings"]["seed"]) if record else job.settings.seed


def new_record(
    job: Job,
    old: Record | None,
    experiment: Experiment,
    *,
    begin: Checkpoint,
    code: dict[str, str],
    origin: Record | None,
) -> Record:
    """All but the placement, which `with_placement` adds."""
    path = Path(job.settings.data.path or "")
    choices = experiment.choices.record
    faults = _faults(job, old, experiment, begin)
    return {
        "status": "running",
        "round": begin.state["round"],
        **run_folder.environment(),
        "data": experiment.data.fingerprints,
        "file": content([path]) if path.is_file() else None,
        "code": fingerprint(code) if code else None,
        "frozen": experiment.frozen_fingerprint,
        "model_seed": experiment.model_seed,
        "revision": migrations.REVISION,
        "began_in_revision": old.get("began_in_revision", 1) if old else migrations.REVISION,
        "corrections": faults,
        **{key: (old or {}).get(key, value) for key, value in choices.items()},
        "metric_directions": experiment.metric_directions,
        "stop_metric": experiment.stopping.tag,
        "clients": len(experiment.data.sizes),
        "head": experiment.network.head,
        "takes_ids": bool(experiment.network.inputs.tokens),
        "keeps_parameters": bool(experiment.local_parameters),
        "workdir": str(Path.cwd()),
        "overrides": job.overrides,
        "flags": job.flags,
        "conditions": (old or {}).get("conditions", {})
        | conditions.declared_by_user(job.settings, job.flags),
        "settings": values.nested(job.settings),
        "origin": origin,
    }


def _faults(job: Job, old: Record | None, experiment: Experiment, begin: Checkpoint) -> list[str]:
    """Warn of earlier releases' faults in the rounds so far. Returns those to store."""
    if old is not None:
        found = migrations.corrections(old, experiment, begin.state)
        stored = list(dict.fromkeys([*old.get("corrections", []), *found]))
        faults = corrections.of_run(job.folder, old | {"corrections": stored})
    elif job.settings.start_from:
        origin = Path(job.settings.start_from)
        inherited = corrections.of_run(origin, run_folder.read_record(origin) or {})
        stored = faults = [f"in the run that it branched from, {fault}" for fault in inherited]
    else:
        return []
    corrections.announce(faults)
    return stored


def with_placement(record: Record, old: Record | None, placement: Record) -> Record:
    if old:
        was = old | {"torch": old["versions"]["torch"]}
        now = placement | {"torch": record["versions"]["torch"]}
        if changes := "; ".join(f"{key} was {was[key]}" for key in now if was[key] != now[key]):
            console.notify(f"Rounding will differ from an unbroken run's: {changes}.")
    return record | placement


def write_setup(job: Job, data: FederatedData, record: Record, code: dict[str, str]) -> None:
    """The record comes first, since it is what marks the folder as this run's."""
    write_json(job.folder / run_folder.RECORD, record)
    write_json(job.folder / run_folder.CODE, {"sources": code})
    write_atomically(job.folder / run_folder.CONFIG, run_folder.config_text(job.settings))
    write_json(job.folder / run_folder.PREPARATION, data.preparation)
    if data.indices is not None:
        arrays: dict[str, Any] = {f"{name}_rows": rows for name, rows in data.source_rows.items()}
        arrays |= {"indices": data.indices, "offsets": data.offsets, "format": FORMAT}
        write_atomically(job.folder / PARTITION, lambda file: np.savez(file, **arrays))


def starting_point(
    job: Job, record: Record | None, experiment: Experiment
) -> tuple[Checkpoint, Record | None]:
    """The checkpoint to go on from and, for a branch, a description of its origin."""
    found, damaged = checkpoint.load(job.folder) if record else (None, [])
    if record and found:
        checkpoint.set_aside(damaged)
        if torn := run_folder.read_metrics(job.folder)[1]:
            console.notify(
                f"{run_folder.METRICS} had {torn} torn lines; it is restored from the checkpoint."
            )
        if "records" not in found.state:  # format 1
            found = found._replace(state=experiment.stopping.rebased(found.state, found.history))
        return found, record["origin"]
    # A run that stopped before its first checkpoint has lost nothing, and starts again.
    if record and record["round"] > (record["origin"]["round"] if record["origin"] else 0):
        raise UsageError(
            f"{shown(job.folder)} reached round {record['round']}, but its {checkpoint.LATEST} is "
            "missing. Nothing was changed. Restore it, or start again under another name."
        )
    initial = experiment.initial.stored(experiment.network.layout)
    if job.settings.start_from is None:
        return Checkpoint(initial, [], {}), None
    with console.collected_warnings() as warnings:  # A resume will not give these again.
        begin, origin = branched(experiment, initial)
    return begin, origin | {"warnings": warnings}
