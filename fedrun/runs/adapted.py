"""Let a resumed run keep the settings that were adapted to its data when it began."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fedrun.config import values
from fedrun.config.schema import Settings
from fedrun.errors import UsageError
from fedrun.runs.folder import Job, Record, format_path, read_record, typed_values
from fedrun.runs.migrations import former_values

# These settings decide what the model's inputs and outputs mean. A run resolves their `auto` once.
_PREPARING = ("data.scale", "data.scale_targets", "data.protect", "data.tokenizer", "model.ends_in")


def with_stored_values(job: Job) -> Job:
    """Give the job the adapted values of its stored run, or a new branch its origin's scaling."""
    if record := read_record(job.folder):
        stored = _stored_settings(record)
        kept = _stored_for_open_keys(job.settings, stored) | _former_defaults(job, stored)
        # A value that only the first command typed is a difference, for which the job is refused.
        typed = typed_values(record["overrides"])
        changes = {key: value for key, value in kept.items() if typed.get(key, "auto") == "auto"}
        return replace(
            job, settings=values.with_changes(job.settings, changes | {"adaptable": None})
        )
    if job.settings.start_from and (origin := read_record(Path(job.settings.start_from))):
        stored = _stored_for_open_keys(job.settings, _stored_settings(origin))
        changes = {key: stored[key] for key in _PREPARING if key in stored}
        changes["adaptable"] = [key for key in job.settings.adaptable or () if key not in changes]
        return replace(job, settings=values.with_changes(job.settings, changes))
    return job


def check_same_preparation(settings: Settings, origin: Settings, folder: Path) -> None:
    """Check that a branch prepares its data as its origin, the run in `folder`, did."""
    new, old = values.used(settings), values.used(origin)
    shared = [key for key in _PREPARING if key in new and key in old]
    if different := {key: old[key] for key in shared if new[key] != old[key]}:
        raise UsageError(
            f"start_from={format_path(folder)} has another {min(different)}, so its "
            "weights would mean something else here.",
            different,
        )


def _stored_settings(record: Record) -> dict[str, Any]:
    return values.used(values.parse(record["settings"]))


def _stored_for_open_keys(settings: Settings, stored: dict[str, Any]) -> dict[str, Any]:
    """Return the stored values of the settings that fedrun would otherwise adapt again."""
    asked = values.used(settings)
    keys = [*(settings.adaptable or ()), *(key for key in _PREPARING if asked.get(key) == "auto")]
    return {key: stored[key] for key in keys if key in stored and key in asked}


def _former_defaults(job: Job, stored: dict[str, Any]) -> dict[str, Any]:
    """Return the earlier release's defaults that the stored run has and the job does not set.

    `fedrun resume` needs these for a tuning, whose trials it composes again from the command.
    """
    asked = values.used(job.settings)
    chosen = values.without_defaults(asked) | typed_values(job.overrides)
    return {
        key: value
        for key, value in former_values(stored).items()
        if key in asked and key not in chosen and key in stored and stored[key] == value
    }
