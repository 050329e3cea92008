"""start_from: going on from another run's checkpoint, with other settings."""

from pathlib import Path
from typing import Any

from fedrun.config import values
from fedrun.config.schema import Settings
from fedrun.contracts.model import MODEL_FILES
from fedrun.engine.setup.experiment import Experiment
from fedrun.errors import UsageError
from fedrun.runs import checkpoint
from fedrun.runs.adapted import check_same_preparation
from fedrun.runs.checkpoint import Checkpoint
from fedrun.runs.folder import NOT_OF_A_GROUP, read_record, shown
from fedrun.support import console


def branched(experiment: Experiment, initial: dict[str, Any]) -> tuple[Checkpoint, dict[str, Any]]:
    """The checkpoint to start from, and a description of its origin."""
    settings, data = experiment.settings, experiment.data.fingerprints
    parent = Path(str(settings.start_from))
    where = f"start_from={shown(parent)}"
    record = read_record(parent)
    found = checkpoint.load(parent)[0] if record else None
    if record is None or found is None:
        raise UsageError(f"{where} is not a run's folder with a checkpoint.")
    state, theirs = found.state, values.parse(record["settings"])

    def shapes(stored: dict[str, Any]) -> dict[str, Any]:
        return {k: v.shape for k, v in (stored["weights"] | stored["buffers"]).items()}

    if data["split"] != record["data"]["split"]:
        raise UsageError(
            f"{where} was trained on other data or another split, so its training rows could be "
            f"this run's test rows. Use its data settings and partition.seed={theirs.data_seed}."
        )
    if shapes(state) != shapes(initial) or theirs.model.name != settings.model.name:
        raise UsageError(f"{where} has another model. Use its model settings.")
    check_same_preparation(settings, theirs, parent)
    is_same_source = data.get(MODEL_FILES) == record["data"].get(MODEL_FILES)
    if not (is_same_source and checkpoint.has_same_frozen(parent, record, experiment)):
        raise UsageError(f"{where} has other frozen weights. Use its model settings and files.")
    if state["round"] > settings.rounds:
        raise UsageError(
            f"{where} is at round {state['round']}, past rounds={settings.rounds}. "
            "rounds counts the shared rounds too."
        )

    if record["status"] != "finished":
        console.warn(f"{where} is {record['status']}; branching from its round {state['round']}.")
    if theirs.seed != settings.seed:
        console.warn(f"{where} has seed={theirs.seed}, so the shared rounds do not vary with seed.")
    is_same_draw = _data_draw(theirs) == _data_draw(settings)
    if data["source"] == "generated" and not is_same_draw:  # Its fingerprints cannot tell.
        console.warn(f"{where} generated its data from other settings or another partition.seed.")
    optimizers = {(own.server.optimizer, own.server.bias_correction) for own in (theirs, settings)}
    if len(optimizers) > 1 and state["optimizer"]:
        console.warn(f"{where} used another server optimiser; this one starts from zero.")
        state["optimizer"] = {}

    their_clients = theirs.server.weighting, record["data"]["partition"]
    has_other_clients = their_clients != (settings.server.weighting, data["partition"])
    for choice in [settings.algo, settings.participation, *settings.stages]:
        is_other = getattr(theirs, choice.group).title != choice.title or has_other_clients
        if is_other and _drop_state(state, choice.group, settings):
            console.warn(
                f"{where} had another {choice.group}, weighting or partition; its state is dropped."
            )
    shared = {k: v for k, v in values.decisive(theirs).items() if k not in NOT_OF_A_GROUP}
    begin = Checkpoint(experiment.stopping.rebased(state, found.history), found.history, {})
    return begin, {"round": state["round"], "settings": shared, "origin": record["origin"]}


def _data_draw(settings: Settings) -> dict[str, Any]:
    used = values.used(settings) | {"data.seed": settings.data_seed}
    return {key: value for key, value in used.items() if key.startswith("data.")}


def _drop_state(state: dict[str, Any], group: str, settings: Settings) -> bool:
    """Remove what this group's part has kept from a stored state. Says whether there was any."""
    stage_groups = [stage.group for stage in settings.stages]

    def owner(name: str) -> str:
        prefix = name.partition("/")[0]
        return prefix if "/" in name and prefix in stage_groups else "algo"

    dropped = [
        own.pop(name)
        for own in state["clients"].values()
        for name in list(own)
        if owner(name) == group
    ]
    if group == "algo":
        dropped += state["server"].values()
        state["server"] = {}
    dropped += state.get("parts", {}).pop(group, {}).values()
    if group in ("algo", "participation") and state.pop("past", None):
        dropped += state["parts"].pop("participation", {}).values()  # which counted on that past
    return bool(dropped)
