"""Whether runs that name the same data, code or origin really had the same."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from fedrun.config import values
from fedrun.config.schema import Settings
from fedrun.config.setting import spelled
from fedrun.contracts.model import MODEL_FILES
from fedrun.errors import UsageError
from fedrun.runs.folder import read_record, shown


class Input(NamedTuple):
    name: str  # for messages
    read_as: str = ""  # Its version can be compared only between runs that read it alike.


def of_inputs(settings: Settings, record: dict[str, Any]) -> dict[Input, str]:
    data = settings.data
    reading = {
        key: value for key, value in values.used(settings).items() if key.startswith("data.")
    }
    seed = None if data.is_built_in else settings.data_seed  # The user's loader may draw from it.
    where = data.path or f"data={data.title}"
    how = json.dumps([reading, seed, settings.task.title], sort_keys=True, default=str)
    model = settings.model.options.get("source")
    found = {
        Input(where): record.get("file"),
        Input(where, how): record["data"]["source"],
        # Without a source, the data chooses the model.
        Input(f"model.source={spelled(model)}", "" if model else how): record["data"].get(
            MODEL_FILES
        ),
        Input(f"the code of {' or '.join(settings.targets)}"): record.get("code"),
        Input(f"start_from={settings.start_from}"): (record.get("origin") or {}).get("round"),
    }
    return {key: str(version) for key, version in found.items() if version is not None}


def check_siblings(settings: Settings, record: dict[str, Any], siblings: Iterable[Path]) -> None:
    """A sweep's job must not start on other inputs than those of its jobs that have started."""
    has_files = settings.data.path or MODEL_FILES in record["data"]
    if not (has_files or settings.targets or settings.start_from):
        return
    ours = of_inputs(settings, record)
    for folder in siblings:
        if ours and (theirs := read_record(folder)):
            for key, version in of_inputs(values.parse(theirs["settings"]), theirs).items():
                if ours.pop(key, version) != version:
                    raise UsageError(
                        f"{key.name} has changed since {shown(folder)} of this sweep started. "
                        "Restore it, or run the whole sweep again under another name."
                    )
