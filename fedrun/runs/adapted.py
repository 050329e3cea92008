"""A run that goes on keeps the values that were fitted to its data when it began."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fedrun.config import values
from fedrun.config.former import former_values
from fedrun.config.schema import Settings
from fedrun.errors import UsageError
from fedrun.runs.folder import Job, read_record, shown

# They decide what the model's inputs and outputs mean, and `auto` is settled when a run begins.
_PREPARING = ("data.scale", "data.scale_targets", "data.protect", "data.tokenizer", "model.ends_in")


def with_stored_values(job: Job) -> Job:
    """The job with the adapted values of the run in its folder, or its origin's preparation."""
    if record := read_record(job.folder):
        stored = _stored_settings(record)
        kept = _stored_for_open_keys(job.settings, stored) | _former_defaults(job, stored)
        # A value that only the first command typed is a difference, for which the job is refused.
        changes = {
            key: value
            for key, value in kept.items()
            if _typed(key, record["overrides"]) in ([], [f"{key}=auto"])
        }
        return replace(job, settings=values.changed(job.settings, changes | {"adaptable": None}))
    origin = job.settings.start_from and read_record(Path(job.settings.start_from))
    if origin:
        stored = _stored_for_open_keys(job.settings, _stored_settings(origin))
        changes = {key: stored[key] for key in _PREPARING if key in stored}
        still_open = [key for key in job.settings.adaptable or () if key not in changes]
        changes["adaptable"] = still_open
        return replace(job, settings=values.changed(job.settings, changes))
    return job


def check_same_preparation(settings: Settings, origin: Settings, folder: Path) -> None:
    ours, theirs = values.used(settings), values.used(origin)
    shared = [key for key in _PREPARING if key in ours and key in theirs]
    if others := {key: theirs[key] for key in shared if ours[key] != theirs[key]}:
        raise UsageError(
            f"start_from={shown(folder)} has another {min(others)}, so its "
            "weights would mean something else here.",
            others,
        )


def _stored_settings(record: dict[str, Any]) -> dict[str, Any]:
    return values.used(values.parse(record["settings"]))


def _stored_for_open_keys(settings: Settings, stored: dict[str, Any]) -> dict[str, Any]:
    asked = values.used(settings)
    keys = [*(settings.adaptable or ()), *(key for key in _PREPARING if asked.get(key) == "auto")]
    return {key: stored[key] for key in keys if key in stored and key in asked}


def _former_defaults(job: Job, stored: dict[str, Any]) -> dict[str, Any]:
    """A run that an older release began keeps that release's defaults, unless the job sets them."""
    asked = values.used(job.settings)
    left_alone = asked.keys() - values.without_defaults(asked).keys()
    return {
        key: value
        for key, value in former_values(stored).items()
        if key in left_alone and stored.get(key, ...) == value and not _typed(key, job.overrides)
    }


def _typed(key: str, overrides: list[str]) -> list[str]:
    return [line for line in overrides if values.key_of(line) == key][-1:]
