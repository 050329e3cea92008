"""Start a branch: continue the checkpoint of another run, its origin, with other settings."""

from pathlib import Path
from typing import Any

from fedrun.config import values
from fedrun.config.schema import Settings
from fedrun.contracts.model import MODEL_FILES
from fedrun.engine.setup.experiment import Experiment
from fedrun.errors import UsageError
from fedrun.runs import checkpoint
from fedrun.runs.checkpoint import Checkpoint
from fedrun.runs.folder import REPEAT_KEYS, Record, format_path, read_record
from fedrun.runs.migrations import upgrade_state
from fedrun.runs.stored_settings import PREPARING
from fedrun.support import console


def start_branch(experiment: Experiment) -> tuple[Checkpoint, Record]:
    """Return the origin's checkpoint, adjusted to the experiment, and a record of the origin."""
    settings, fingerprints = experiment.settings, experiment.data.fingerprints
    folder = Path(str(settings.start_from))
    where = f"start_from={format_path(folder)}"
    record = read_record(folder)
    stored = checkpoint.load(folder)[0] if record else None
    if record is None or stored is None:
        raise UsageError(f"{where} is not a run's folder with a checkpoint.")
    state, origin = stored.state, values.parse(record["settings"])

    if fingerprints["split"] != record["data"]["split"]:
        hint = ""
        if origin.data.server_fraction != settings.data.server_fraction:
            hint = f" It had another data.server_fraction, {origin.data.server_fraction:g}."
        raise UsageError(
            f"{where} was trained on other data or another split, so its training rows could be "
            f"this run's test rows. Use its data settings and partition.seed={origin.data_seed}."
            f"{hint}"
        )
    initial = experiment.initial.to_checkpoint(experiment.network.layout)
    if _shapes(state) != _shapes(initial) or origin.model.name != settings.model.name:
        raise UsageError(f"{where} has another model. Use its model settings.")
    used, used_by_origin = values.used(settings), values.used(origin)
    keys = [key for key in PREPARING if key in used and key in used_by_origin]
    if different := {key: used_by_origin[key] for key in keys if used[key] != used_by_origin[key]}:
        raise UsageError(
            f"{where} has another {min(different)}, so its weights would mean something else here.",
            different,
        )
    has_same_files = fingerprints.get(MODEL_FILES) == record["data"].get(MODEL_FILES)
    if not (has_same_files and checkpoint.has_same_frozen_weights(folder, record, experiment)):
        raise UsageError(f"{where} has other frozen weights. Use its model settings and files.")
    if state["round"] > settings.rounds:
        raise UsageError(
            f"{where} is at round {state['round']}, past rounds={settings.rounds}. "
            "rounds counts the shared rounds too."
        )

    if record["status"] != "finished":
        console.warn(f"{where} is {record['status']}; branching from its round {state['round']}.")
    if origin.seed != settings.seed:
        console.warn(f"{where} has seed={origin.seed}, so the shared rounds do not vary with seed.")
    # All generated data has the same fingerprint, so the settings are compared instead.
    if fingerprints["source"] == "generated" and _data_settings(origin) != _data_settings(settings):
        console.warn(f"{where} generated its data from other settings or another partition.seed.")

    old, new = origin.server, settings.server
    is_same_optimizer = (old.optimizer, old.bias_correction) == (new.optimizer, new.bias_correction)
    if not is_same_optimizer and state["optimizer"]:
        console.warn(f"{where} used another server optimiser; this one starts from zero.")
        state["optimizer"] = {}
    has_other_partition = record["data"]["partition"] != fingerprints["partition"]
    has_other_clients = has_other_partition or old.weighting != new.weighting
    for choice in [settings.algo, settings.participation, *settings.stages]:
        group = choice.config_group
        has_changed = getattr(origin, group).title != choice.title or has_other_clients
        if group == "algo" and origin.algo.options != settings.algo.options:
            has_changed = has_changed or not _fits_server_state(state, experiment)
        if has_changed and _drop_state(state, group, settings):
            console.warn(
                f"{where} had another {group}, weighting or partition; its state is dropped."
            )

    state = upgrade_state(state, stored.history, experiment)
    state = experiment.stopping.rebuild_records(state, stored.history)
    shared = {k: v for k, v in values.affecting_results(origin).items() if k not in REPEAT_KEYS}
    description = {"round": state["round"], "settings": shared, "origin": record["origin"]}
    return Checkpoint(state, stored.history, {}), description


def _shapes(state: dict[str, Any]) -> dict[str, Any]:
    return {name: tensor.shape for name, tensor in (state["weights"] | state["buffers"]).items()}


def _fits_server_state(state: dict[str, Any], experiment: Experiment) -> bool:
    """Return whether the stored server state has the shapes that the algorithm now needs."""
    # A vector of the model's size is stored as a dict, and its shapes have been checked already.
    first = experiment.algorithm.first_server_state(experiment.initial.weights.clone())
    stored = {name: value for name, value in state["server"].items() if not isinstance(value, dict)}
    return all(stored[name].shape == first[name].shape for name in stored.keys() & first.keys())


def _data_settings(settings: Settings) -> dict[str, Any]:
    used = values.used(settings) | {"data.seed": settings.data_seed}
    return {key: value for key, value in used.items() if key.startswith("data.")}


def _drop_state(state: dict[str, Any], group: str, settings: Settings) -> bool:
    """Remove the state of the part in `group` from a stored state. Return whether it had any."""
    stage_groups = [stage.config_group for stage in settings.stages]
    dropped = []
    for tensors in state["clients"].values():
        for name in list(tensors):
            prefix, slash, _ = name.partition("/")  # A stage's names start with its group.
            owner = prefix if slash and prefix in stage_groups else "algo"
            if owner == group:
                dropped.append(tensors.pop(name))
    if group == "algo":
        dropped += state["server"].values()
        state["server"] = {}
    dropped += state["parts"].pop(group, {}).values()
    if group in ("algo", "participation") and state["past"]:
        state["past"] = {}
        dropped += state["parts"].pop("participation", {}).values()  # It refers to past rounds.
    return bool(dropped)
