"""Check that a job may use its folder, and find the state that it starts from."""

import difflib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedrun.contracts.model import MODEL_FILES, START_WEIGHTS
from fedrun.data.io.cache import fingerprint
from fedrun.engine.setup.algorithm import ALGORITHM_FILES
from fedrun.engine.setup.experiment import Experiment
from fedrun.errors import UsageError
from fedrun.runs import checkpoint, migrations, stored_settings
from fedrun.runs import folder as run_folder
from fedrun.runs.branch import start_branch
from fedrun.runs.checkpoint import Checkpoint
from fedrun.runs.folder import CODE, Job, Record, format_path, mismatch_error
from fedrun.runs.storage import read_json, writing
from fedrun.support import console, usercode

_FEDRUN_FILES = (
    *(run_folder.MANIFEST, run_folder.CONFIG, run_folder.METRICS, CODE),
    *(checkpoint.LATEST, run_folder.MODEL, run_folder.BEST, run_folder.CLIENT_SCORES),
    *(run_folder.PARTITION, run_folder.PREPARATION, run_folder.EVENTS),
)
_ROUNDS_HINT = "(A part that takes `settings` may depend on rounds, unless depends_on says not.)"

_OTHER_FILES = {
    MODEL_FILES: "another pretrained model",
    START_WEIGHTS: "other model.weights",
    ALGORITHM_FILES: "other files for its algorithm",
}


class CheckedJob(NamedTuple):
    """A job whose data and model are loaded, and whose folder holds no different run."""

    job: Job  # with the settings that were adapted to the data
    experiment: Experiment
    old_record: Record | None  # None for a new run
    code: dict[str, str]  # the source of the user's modules, by name


def check_job(job: Job) -> CheckedJob:
    """Build the job's experiment, and refuse the job if its folder holds a different run."""
    code: dict[str, str] = {}
    for target in job.settings.targets:
        code |= usercode.sources(target)
    job = stored_settings.with_stored_values(job)
    record = run_folder.read_record(job.folder)
    if record:
        stored_settings.check_settings(job.folder, record, job.settings)
        _check_code(job.folder, record, code)
    elif paths := [path for pattern in _FEDRUN_FILES for path in job.folder.glob(pattern)]:
        where, name = format_path(job.folder), paths[0].name
        raise UsageError(f"{where} holds {name} but is not a run's folder. Choose another.")

    settings = migrations.settings_for_stored_run(job.settings, job.folder, record)
    seed = record["model_seed"] if record else settings.seed
    if settings.start_from and not (job.folder / run_folder.PREPARATION).exists():  # a new branch
        origin_folder = Path(settings.start_from)
        origin = run_folder.read_record(origin_folder)
        settings = migrations.with_stored_model(settings, origin_folder, origin)
        if origin and not record:  # With the origin's seed, the frozen weights are equal.
            seed = origin["model_seed"]
    experiment = Experiment(settings, seed)

    if record:
        check_inputs(job.folder, record, experiment)
        old_rounds, new_rounds = record["settings"]["rounds"], job.settings.rounds
        if old_rounds != new_rounds and "rounds" in experiment.depends_on:
            lines = [f"rounds: {old_rounds} -> {new_rounds}", _ROUNDS_HINT]
            raise mismatch_error(job.folder, "other settings", lines)
    job = replace(job, settings=experiment.choices.final_settings(job.settings))
    return CheckedJob(job, experiment, record, code)


def _check_code(folder: Path, record: Record, code: dict[str, str]) -> None:
    """Check that the user's modules, given as their source by name, equal the stored copies."""
    try:
        stored = read_json(folder / CODE)["sources"]
    except UsageError:
        if record["code"] in (None, fingerprint(code)):
            return
        problem = f"{CODE} is damaged or missing"
        raise mismatch_error(folder, "other code of yours", [problem]) from None
    lines: list[str] = []
    # If a module is not imported any more, the module that imported it shows the change.
    for name, source in code.items():
        if name in stored or not name.endswith(usercode.PACKAGE):
            old, new = map(migrations.comparable_lines, [stored.get(name, ""), source])
            titles = f"{name}, as it was", f"{name}, now"
            lines += difflib.unified_diff(old, new, *titles, n=1, lineterm="")
    if lines:
        raise mismatch_error(folder, "other code of yours", lines[:40])


def check_inputs(folder: Path, record: Record, experiment: Experiment) -> None:
    stored = record["data"]
    for key, actual in experiment.data.fingerprints.items():
        if key in stored and stored[key] != actual:
            lines = [f"{key} fingerprint: {stored[key]} -> {actual}"]
            if record["revision"] == 1:
                lines.append("(If the data is as it was, see CHANGELOG.md on misread files.)")
            raise mismatch_error(folder, _OTHER_FILES.get(key, "other data"), lines)
    if not checkpoint.has_same_frozen_weights(folder, record, experiment):
        line = "the model's parameters that are not trained, as from a pretrained file"
        raise mismatch_error(folder, "other frozen weights", [line])


def find_starting_point(checked: CheckedJob) -> tuple[Checkpoint, Record | None]:
    """Return the checkpoint to start from and, for a branch, a description of its origin."""
    job, experiment, record, _ = checked
    if record and (stored := _load_for_resume(job.folder, record)):
        state = migrations.upgrade_state(stored.state, stored.history, experiment)
        return stored._replace(state=state), record["origin"]
    if job.settings.start_from is None:
        return Checkpoint(experiment.initial.to_checkpoint(experiment.network.layout), [], {}), None
    with console.collected_warnings() as warnings:  # A resume will not give these warnings again.
        begin, origin = start_branch(experiment)
    return begin, origin | {"warnings": warnings}


def _load_for_resume(folder: Path, record: Record) -> Checkpoint | None:
    stored, damaged = checkpoint.load(folder)
    if stored:
        for path in damaged:  # Otherwise the next save would keep it as the previous checkpoint.
            with writing(path):
                path.replace(path.with_suffix(".damaged"))
        if count := run_folder.read_metrics(folder)[1]:
            console.notify(f"{run_folder.METRICS} had {count} damaged lines, and is written anew.")
    elif record["round"] > (record["origin"]["round"] if record["origin"] else 0):
        raise UsageError(
            f"{format_path(folder)} reached round {record['round']}, but its {checkpoint.LATEST} "
            "is missing. Nothing was changed. Restore it, or start again under another name."
        )
    return stored
