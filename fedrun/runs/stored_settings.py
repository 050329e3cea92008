"""Give a resumed run the settings that it was saved with, such as rates fitted to its data."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fedrun.config import values
from fedrun.config.schema import Settings
from fedrun.config.setting import format_value
from fedrun.errors import UsageError
from fedrun.runs.folder import Job, Record, format_path, mismatch_error, read_record, typed_values
from fedrun.runs.migrations import REVISION, former_values

# These settings decide how the data is read, and what the model's inputs and outputs mean.
# A run resolves their `auto` once.
PREPARING = (
    "data.scale",
    "data.scale_targets",
    "data.protect",
    "data.tokenizer",
    "data.read_whole",
    "model.ends_in",
)
# A branch need not share data.split_by with its origin, since their splits themselves are compared.
_RESOLVED = (*PREPARING, "data.split_by")


def with_stored_values(job: Job) -> Job:
    """Reuse the stored run's adapted values. A new branch reuses its origin's data preparation."""
    if record := read_record(job.folder):
        stored = values.used(values.parse(record["settings"]))
        kept = _adapted_values(job.settings, stored) | _former_defaults(job, stored)
        # A value that only the first command typed is a difference, for which the job is refused.
        typed = typed_values(record["overrides"])
        changes = {key: value for key, value in kept.items() if typed.get(key, "auto") == "auto"}
        changes["adaptable"] = None
    elif job.settings.start_from and (origin := read_record(Path(job.settings.start_from))):
        stored = values.used(values.parse(origin["settings"]))
        kept = _adapted_values(job.settings, stored)
        changes = {key: kept[key] for key in PREPARING if key in kept}
        changes["adaptable"] = [key for key in job.settings.adaptable or () if key not in changes]
    else:
        return job
    return replace(job, settings=values.with_changes(job.settings, changes))


def check_settings(folder: Path, record: Record, settings: Settings) -> None:
    """Refuse settings that would change the stored run's results, or whose `rounds` it is past."""
    old = values.affecting_results(values.parse(record["settings"]))
    new = values.affecting_results(settings)
    if changed := [key for key in old | new if old.get(key) != new.get(key)]:
        # If another part was chosen, its name says enough without all of its settings.
        keys = [key for key in changed if key in old and key in new] or changed
        lines = [
            f"{key}: {format_value(old.get(key))} -> {format_value(new.get(key))}" for key in keys
        ]
        if "rounds" in keys:
            lines.append("(client.schedule=cosine and privacy.epsilon depend on rounds)")
        if record["began_in_revision"] < REVISION:
            lines.append(
                "(An earlier release began it, and defaults have changed since. "
                f"fedrun resume {format_path(folder)} continues it with its stored settings.)"
            )
        raise mismatch_error(folder, "other settings", lines)
    if settings.rounds < record["round"]:
        raise UsageError(
            f"{format_path(folder)} is at round {record['round']}, past rounds={settings.rounds}. "
            "Raise rounds, or choose another name."
        )


def _adapted_values(settings: Settings, stored: dict[str, Any]) -> dict[str, Any]:
    asked = values.used(settings)
    keys = [*(settings.adaptable or ()), *(key for key in _RESOLVED if asked.get(key) == "auto")]
    return {key: stored[key] for key in keys if key in stored and key in asked}


def _former_defaults(job: Job, stored: dict[str, Any]) -> dict[str, Any]:
    """Return the old defaults that a saved run was trained with, unless the job sets others.

    A resumed tuning builds its trials from the command again, which would give today's defaults.
    """
    asked = values.used(job.settings)
    chosen = values.without_defaults(asked) | typed_values(job.overrides)
    return {
        key: value
        for key, value in former_values(stored).items()
        if key in asked and key not in chosen and key in stored and stored[key] == value
    }
