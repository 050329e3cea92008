"""Tell whether runs that name the same data, code or origin really used the same version."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fedrun.config import values
from fedrun.config.schema import Settings
from fedrun.config.setting import format_value
from fedrun.contracts.model import MODEL_FILES, START_WEIGHTS
from fedrun.errors import UsageError
from fedrun.runs.folder import Record, format_path, read_record


class Input(NamedTuple):
    """Something that a run reads and that may change between runs, such as a data file."""

    name: str  # for messages
    read_as: str = ""  # Versions can be compared only between runs that read the input alike.


def input_versions(settings: Settings, record: Record) -> dict[Input, str]:
    """Return the version of each input of a run. It is a fingerprint, or the origin's round."""
    data, used = settings.data, values.used(settings)
    reading = {key: value for key, value in used.items() if key.startswith("data.")}
    seed = None if data.is_built_in else settings.data_seed  # The user's loader may draw from it.
    data_name = data.path or f"data={data.title}"
    read_as = json.dumps([reading, seed, settings.task.title], sort_keys=True, default=str)
    source = settings.model.options.get("source")  # Without a source, the data chooses the model.
    model = Input(f"model.source={format_value(source)}", "" if source else read_as)
    versions = {
        Input(data_name): record["file"],
        Input(data_name, read_as): record["data"]["source"],
        model: record["data"].get(MODEL_FILES),
        Input(f"model.weights={settings.model.weights}"): record["data"].get(START_WEIGHTS),
        Input(f"the code of {' or '.join(settings.targets)}"): record["code"],
    }
    if record["origin"]:
        versions[Input(f"start_from={settings.start_from}")] = record["origin"]["round"]
    return {key: str(version) for key, version in versions.items() if version is not None}


def check_siblings(settings: Settings, record: Record, siblings: Iterable[Path]) -> None:
    """Check that a sweep's new job has the same inputs as the jobs that have already started."""
    has_files = settings.data.path or record["data"].keys() & {MODEL_FILES, START_WEIGHTS}
    if not (has_files or settings.targets or settings.start_from):
        return
    unchecked = input_versions(settings, record)
    for folder in siblings:
        if unchecked and (sibling := read_record(folder)):
            for key, version in input_versions(values.parse(sibling["settings"]), sibling).items():
                if key in unchecked and unchecked.pop(key) != version:
                    raise UsageError(
                        f"{key.name} has changed since {format_path(folder)} of this sweep "
                        "started. Restore it, or run the whole sweep again under another name."
                    )
