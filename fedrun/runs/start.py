"""Check that a job may use its folder, and find the state that it starts from."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedrun.contracts.model import MODEL_FILES
from fedrun.engine.setup.experiment import Experiment
from fedrun.errors import UsageError
from fedrun.runs import adapted, changes, checkpoint, migrations
from fedrun.runs import folder as run_folder
from fedrun.runs.branch import start_branch
from fedrun.runs.checkpoint import Checkpoint
from fedrun.runs.folder import Job, Record, format_path, mismatch_error
from fedrun.support import console, usercode

_FEDRUN_FILES = (
    *(run_folder.MANIFEST, run_folder.CONFIG, run_folder.METRICS, run_folder.CODE),
    *(checkpoint.LATEST, run_folder.MODEL, run_folder.BEST, run_folder.CLIENT_SCORES),
    *(run_folder.PARTITION, run_folder.PREPARATION, run_folder.EVENTS),
)


class CheckedJob(NamedTuple):
    """A job whose data and model are loaded, and which may use its folder."""

    job: Job  # with the settings that were adapted to the data
    experiment: Experiment
    old_record: Record | None  # None for a new run
    code: dict[str, str]  # the source of the user's modules, by name


def check_job(job: Job) -> CheckedJob:
    """Build the job's experiment, and refuse the job if its folder holds a different run."""
    code: dict[str, str] = {}
    for target in job.settings.targets:
        code |= usercode.sources(target)
    job = adapted.with_stored_values(job)
    record = run_folder.read_record(job.folder)
    if record:
        changes.check_settings(job.folder, record, job.settings)
        changes.check_code(job.folder, record, code)
    else:
        _check_nothing_is_overwritten(job.folder)
    settings = migrations.settings_for_stored_run(job, record)
    if settings.start_from and not (job.folder / run_folder.PREPARATION).exists():  # a new branch
        origin = Path(settings.start_from)
        origin_record = run_folder.read_record(origin)
        settings = migrations.with_stored_model_choices(settings, origin, origin_record)
    experiment = Experiment(settings, model_seed(job, record))
    if record:
        check_inputs(job, record, experiment)
        _check_extension(job, record, experiment)
    job = replace(job, settings=experiment.choices.final_settings(job.settings))
    return CheckedJob(job, experiment, record, code)


def _check_nothing_is_overwritten(folder: Path) -> None:
    for pattern in _FEDRUN_FILES:
        if path := next(folder.glob(pattern), None):
            raise UsageError(
                f"{format_path(folder)} holds {path.name} but is not a run's folder. Choose "
                "another."
            )


def check_inputs(job: Job, record: Record, experiment: Experiment) -> None:
    """Check that the data, the model's files and the frozen weights equal the stored run's."""
    stored = record["data"]
    for key, fingerprint in experiment.data.fingerprints.items():
        if key in stored and stored[key] != fingerprint:
            lines = [f"{key} fingerprint: {stored[key]} -> {fingerprint}"]
            if record["revision"] == 1:
                lines.append("(If the data is as it was, see CHANGELOG.md on misread files.)")
            what = "another pretrained model" if key == MODEL_FILES else "other data"
            raise mismatch_error(job.folder, what, lines)
    if not checkpoint.has_same_frozen_weights(job.folder, record, experiment):
        line = "the model's parameters that are not trained, as from a pretrained file"
        raise mismatch_error(job.folder, "other frozen weights", [line])


def _check_extension(job: Job, record: Record, experiment: Experiment) -> None:
    """Refuse a change of `rounds` if one of the run's parts depends on that setting."""
    old_rounds = record["settings"]["rounds"]
    if old_rounds != job.settings.rounds and "rounds" in experiment.depends_on:
        lines = [
            f"rounds: {old_rounds} -> {job.settings.rounds}",
            "(A part that takes `settings` may depend on rounds, unless its depends_on says not.)",
        ]
        raise mismatch_error(job.folder, "other settings", lines)


def model_seed(job: Job, record: Record | None) -> int:
    """Return the model's seed. A branch takes its origin's, so that frozen weights are equal."""
    if record is None and job.settings.start_from:
        record = run_folder.read_record(Path(job.settings.start_from))
    return record["model_seed"] if record else job.settings.seed


def find_starting_point(checked: CheckedJob) -> tuple[Checkpoint, Record | None]:
    """Return the checkpoint to start from and, for a branch, a description of its origin."""
    job, experiment, record, _ = checked
    if record and (stored := _load_for_resume(job.folder, record)):
        state = migrations.upgrade_state(stored.state, stored.history, experiment)
        return stored._replace(state=state), record["origin"]
    initial = experiment.initial.to_checkpoint(experiment.network.layout)
    if job.settings.start_from is None:
        return Checkpoint(initial, [], {}), None
    with console.collected_warnings() as warnings:  # A resume will not give these warnings again.
        begin, origin = start_branch(experiment, initial)
    return begin, origin | {"warnings": warnings}


def _load_for_resume(folder: Path, record: Record) -> Checkpoint | None:
    """Load the run's checkpoint. Return None if the run ended before it saved its first one."""
    stored, damaged = checkpoint.load(folder)
    if stored:
        checkpoint.set_aside(damaged)
        if count := run_folder.read_metrics(folder)[1]:
            console.notify(f"{run_folder.METRICS} had {count} damaged lines, and is written anew.")
    elif record["round"] > (record["origin"]["round"] if record["origin"] else 0):
        raise UsageError(
            f"{format_path(folder)} reached round {record['round']}, but its {checkpoint.LATEST} "
            "is missing. Nothing was changed. Restore it, or start again under another name."
        )
    return stored
