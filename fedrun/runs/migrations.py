"""Turn what earlier releases stored into today's form, once, when it is loaded.

Format 1 is the first release's, and format 2 is the second's and today's. Keys were added within
format 2 as well. CHANGELOG.md lists what changed. `fedrun report` loads this module, so torch and
NumPy are only imported inside functions.
"""

import inspect
import re
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrun.config import values
from fedrun.config.schema import Data, Settings
from fedrun.runs.storage import read_json
from fedrun.support import hub
from fedrun.support.tags import History

if TYPE_CHECKING:
    from fedrun.engine.setup.experiment import Experiment
    from fedrun.runs.folder import Record

REVISION = 3  # the version of the arithmetic; it rises when a release corrects results
UNKNOWN = "unknown"  # a fingerprint or checksum that an earlier release did not store
PREPARATION = "preparation.json"  # folder.py names the other files, and imports this module.

# A run that was stored before a setting existed behaved as if the setting had its former value.
# The keys are a group and a part, where "" means every part. Other settings take their defaults.
_FORMER_VALUES: dict[str, dict[str, dict[str, Any]]] = {
    "compress": {"qsgd": {"bucket": None, "norm": "l2"}},
    "data": {
        "": {"protect": False, "scale_targets": False},
        "arrays": {"scale": "none"},
        "custom": {"read_whole": True},
        "leaf": {"scale": "none"},
        "libsvm": {"scale": "none"},
    },
    "model": {"custom": {"ends_in": "logits"}},
    "privacy": {"gaussian": {"accountant": "rdp"}},
}


def upgrade_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Give each setting that is newer than the stored run the value that keeps its behaviour."""
    upgraded = dict(stored)
    for group, by_part in _FORMER_VALUES.items():
        if isinstance(options := stored.get(group), dict):
            former = by_part.get("", {}) | by_part.get(options.get("name", ""), {})
            upgraded[group] = former | options
    return upgraded


def former_values(flat: dict[str, Any]) -> dict[str, Any]:
    """Return the values with which a run's newer settings behave as before they were added."""
    former: dict[str, Any] = {}
    for group, by_part in _FORMER_VALUES.items():
        options = by_part.get("", {}) | by_part.get(flat.get(f"{group}.name", ""), {})
        former |= {f"{group}.{name}": value for name, value in options.items()}
    return former


def without_former_values(flat: dict[str, Any]) -> dict[str, Any]:
    """Drop the settings that equal their `former_values`, since an older run did not store them."""
    former = former_values(flat)
    return {key: value for key, value in flat.items() if key not in former or former[key] != value}


def upgrade_record(stored: "Record") -> "Record":
    """Return the content of a run.json with every key that other code reads."""
    settings = stored["settings"]
    record = {
        "round": 0,
        "revision": 1,
        "began_in_revision": 1,
        "model_seed": settings["seed"],
        "clients": settings["partition"].get("clients"),
        "frozen": UNKNOWN,
        "adapter": {"adapter_config.json": UNKNOWN, "adapter_model.safetensors": UNKNOWN},
        "head": "",
        "takes_ids": False,
        "keeps_parameters": False,
        "has_server_rows": False,
        "slots": 1,
    }
    record |= dict.fromkeys(
        ["file", "code", "cores", "origin", "stop_metric", "stopped_at", "best_round"]
    )
    record |= {"predicts_as": "auto", "outputs": 0, "call": {}}
    record |= {key: [] for key in ("corrections", "warnings", "flags", "adaptable")}
    record |= {key: {} for key in ("asked", "adapted", "conditions", "metric_directions")}
    record |= stored | {"settings": upgrade_settings(settings)}
    if record["origin"]:
        record["origin"] = {"warnings": []} | record["origin"]
    return record


def upgrade_listed_job(stored: dict[str, Any]) -> dict[str, Any]:
    defaults = {"command": 0, "failed": False, "flags": []}
    return defaults | stored | {"settings": upgrade_settings(stored["settings"])}


def comparable_lines(source: str) -> list[str]:
    """Return a user's code as lines, equating imports from `fedrun` and `fedrun.algorithms`."""
    pattern = r"from fedrun(?:\.algorithms[.\w]*)? (import .+)"
    return re.sub(pattern, lambda match: match[1].replace(", ", "\nimport "), source).splitlines()


def upgrade_checkpoint(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a checkpoint.pt with every key.

    Format 1 has the clients' state in this file, so it names no client files. It did not count
    bytes either, so its `traffic` is None until the next round gives an estimate.
    """
    empty: dict[str, Any] = {key: {} for key in ("parts", "past", "records", "client_files")}
    return empty | dict.fromkeys(["best", "traffic", "scored"]) | {"has_stopped": False} | stored


def upgrade_state(
    state: dict[str, Any], history: History, experiment: "Experiment"
) -> dict[str, Any]:
    """Complete a format 1 state with the best round and complex buffers, using the experiment."""
    if state["format"] > 1:
        return state
    # Format 1 did not track the best round.
    state = experiment.stopping.rebuild_records(state, history)
    buffers = dict(state["buffers"])
    for name, initial in experiment.initial.buffers.items():
        if initial.is_complex() and not buffers[name].is_complex():
            buffers[name] = initial  # Format 1 stored only the real part.
    return state | {"buffers": buffers}


def read_preparation(folder: Path, record: "Record", *advice: str) -> dict[str, Any]:
    """Return a run's preparation.json in today's form. `advice` is shown if it is damaged."""
    preparation = read_json(folder / PREPARATION, *advice)
    if "features" in preparation:  # Format 1 filled gaps with the means, and described no column.
        preparation = {"fill": preparation["mean"], "columns": {}} | preparation
    if "input_shape" not in preparation:
        preparation = _with_shapes(preparation, record)
    if "pretrained" in preparation and "pretrained_settings" not in preparation:
        # The run was trained before these settings existed.
        source = _downloaded_revision(preparation["pretrained"], record["data"]["pretrained"])
        choices = {"pooling": "classifier", "processor": False, "chat_markers": True}
        preparation |= {"pretrained": source, "pretrained_settings": {"source": source} | choices}
    return preparation


def _with_shapes(preparation: dict[str, Any], record: "Record") -> dict[str, Any]:
    """Add the input and output shapes, which format 1 lacks. This may have to load the data."""
    from fedrun.data.load import load_data
    from fedrun.engine.machine import process

    if names := preparation.get("features") or preparation.get("vocabulary"):
        shape, outputs = (len(names),), len(preparation["labels"] or [0])
        return preparation | {"input_shape": shape, "stored_shape": shape, "outputs": outputs}
    settings = _with_former_reading(values.parse(record["settings"]), record, preparation)
    workdir = Path(record["workdir"])
    with chdir(workdir if workdir.is_dir() else "."), process.restore_global_state():
        return load_data(settings).preparation.stored() | preparation


def _downloaded_revision(source: str, fingerprint: str) -> str:
    """Return SOURCE@REVISION if the hub's local cache has a revision with this fingerprint."""
    from fedrun.data.io import cache

    for folder in hub.downloaded_revisions(source):
        if cache.hash_files(hub.files_in(folder)) == fingerprint:
            return f"{source}@{folder.name}"
    return source


def settings_for_stored_run(settings: Settings, folder: Path, record: "Record | None") -> Settings:
    settings = with_stored_model(settings, folder, record)
    if record and record["began_in_revision"] < REVISION and (folder / PREPARATION).exists():
        return _with_former_reading(settings, record, read_json(folder / PREPARATION))
    return settings


def with_stored_model(settings: Settings, folder: Path, record: "Record | None") -> Settings:
    if record is None or "pretrained" not in record["data"] or not (folder / PREPARATION).exists():
        return settings
    stored, preparation = values.parse(record["settings"]), read_preparation(folder, record)
    return settings.model_hooks.restore_settings(settings, stored, preparation)


def former_reading(data: Data) -> dict[str, Any]:
    """Return the options with which data is read and split as before revision 3."""
    from fedrun.parts import build

    options: dict[str, Any] = {"group": False, "time": False}
    if not data.is_built_in:  # The user's code may have arguments of these names.
        taken = inspect.signature(build.load(data)).parameters
        return {"verbatim": True} | {k: v for k, v in options.items() if k not in taken}
    options |= {"verbatim": True, "layout": "class", "sparse": False}
    # Of all files and folders, only those of images and LEAF's train/ were taken for splits.
    has_folders = data.name == "leaf" and Path(data.path or "", "train").is_dir()
    return options if data.name == "images" or has_folders else options | {"split": False}


def _with_former_reading(
    settings: Settings, record: "Record", preparation: dict[str, Any]
) -> Settings:
    """Keep the rows, features and classes of the stored run. Today's rules may find others."""
    data = settings.data.with_options(**former_reading(settings.data))
    labels = preparation["labels"] or []
    if preparation["task"] == "multiclass" and len(labels) > 20 and type(labels[-1]) is int:
        data = data.with_options(task="multiclass")  # Today they might be taken for a quantity.
    if data.name == "table":
        features = preparation["features"]
        columns = list(dict.fromkeys(feature["column"] for feature in features))
        data = data.with_options(features=columns)
        if record["began_in_revision"] == 1:
            one_hot = {feature["column"] for feature in features if feature["value"] is not None}
            data = data.with_options(categorical=sorted(one_hot))
    return replace(settings, data=data)
