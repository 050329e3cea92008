"""Going on with a run that an earlier release began. CHANGELOG.md lists what changed."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrun.config import values
from fedrun.config.schema import Settings
from fedrun.errors import UsageError
from fedrun.runs.folder import PREPARATION, Job, read_record, working_in
from fedrun.runs.storage import read_json
from fedrun.support import console, hub

if TYPE_CHECKING:
    from fedrun.engine.setup.experiment import Experiment

REVISION = 3  # of the arithmetic; a record without one is of revision 1


def as_it_began(job: Job) -> Job:
    """The command that began a run still continues it, although its recipe has changed since."""
    record = read_record(job.folder)
    if record is None or record.get("began_in_revision", 1) > 1:
        return job
    theirs, typed = values.parse(record["settings"]).server, set(map(values.key_of, job.overrides))
    if not job.settings.server.bias_correction or "server.bias_correction" in typed:
        return job
    beta2 = job.settings.server.beta2 if "server.beta2" in typed else theirs.beta2
    server = replace(job.settings.server, beta2=beta2, bias_correction=theirs.bias_correction)
    return replace(job, settings=replace(job.settings, server=server))


def with_stored_choices(settings: Settings, folder: Path) -> Settings:
    """Let the model restore the choices of the run in `folder`, or of a new branch's origin."""
    if settings.start_from and not (folder / PREPARATION).exists():
        folder = Path(settings.start_from)
    record = read_record(folder)
    if record is None or "pretrained" not in record["data"] or not (folder / PREPARATION).exists():
        return settings
    stored, preparation = values.parse(record["settings"]), read_preparation(folder, record)
    return settings.model_hooks.restore_settings(settings, stored, preparation)


def read_preparation(folder: Path, record: dict[str, Any], *advice: str) -> dict[str, Any]:
    """Return a run's preparation.json in today's form. `advice` is shown if it is damaged."""
    preparation = read_json(folder / PREPARATION, *advice)
    if "features" in preparation and "fill" not in preparation:
        preparation["fill"] = preparation["mean"]  # Format 1 filled a table's gaps with the means.
    if "input_shape" not in preparation:
        preparation = _with_shapes(preparation, folder, record)
    if "pretrained" in preparation and "pretrained_settings" not in preparation:
        # A folder without these was trained before there were any choices.
        source = _downloaded_revision(preparation["pretrained"], record["data"]["pretrained"])
        choices = {"pooling": "classifier", "processor": False, "chat_markers": True}
        preparation |= {"pretrained": source, "pretrained_settings": {"source": source} | choices}
    return preparation


def _with_shapes(
    preparation: dict[str, Any], folder: Path, record: dict[str, Any]
) -> dict[str, Any]:
    """Add the shapes, which format 1 lacks. Except for a table or a text, this reads the data."""
    from fedrun.data.load import load_data
    from fedrun.engine.machine import process

    if names := preparation.get("features") or preparation.get("vocabulary"):
        shape, outputs = (len(names),), len(preparation["labels"] or [0])
        return preparation | {"input_shape": shape, "stored_shape": shape, "outputs": outputs}
    job = Job(folder, values.parse(record["settings"]), [], Path(record["workdir"]))
    settings = reading_as_it_began(job, record)
    with working_in(job.workdir), process.left_as_found():
        return load_data(settings).preparation | preparation


def _downloaded_revision(source: str, fingerprint: str) -> str:
    """The source with the revision that has these files, if the hub's local cache holds one."""
    from fedrun.data.io import cache  # not at the top, since commands start without NumPy

    for folder in hub.downloaded_revisions(source):
        if cache.content(hub.files_in(folder)) == fingerprint:
            return f"{source}@{folder.name}"
    return source


def reading_as_it_began(job: Job, record: dict[str, Any] | None) -> Settings:
    """The data keeps the features and the classes that the run's model was built for."""
    settings, stored = with_stored_choices(job.settings, job.folder), job.folder / PREPARATION
    revision = record.get("began_in_revision", 1) if record else REVISION
    if revision == REVISION or not stored.exists():
        return settings
    data, preparation = settings.data.having(verbatim=True), read_json(stored)
    labels = preparation["labels"] or []
    if preparation["task"] == "multiclass" and len(labels) > 20 and type(labels[-1]) is int:
        data = data.having(task="multiclass")  # Today they might be taken for a quantity.
    if data.name == "table":
        features = preparation["features"]
        data = data.having(features=list(dict.fromkeys(feature["column"] for feature in features)))
        if revision == 1:
            marked = {feature["column"] for feature in features if feature["value"] is not None}
            data = data.having(categorical=sorted(marked))
    return replace(settings, data=data)


def corrections(
    record: dict[str, Any], experiment: "Experiment", stored: dict[str, Any]
) -> list[str]:
    """The faults in the rounds up to the `stored` state that only the data or the model shows."""
    if not stored["round"]:
        return []
    revision = record.get("revision", 1)
    found = _of_first_release(record, experiment, stored) if revision == 1 else []
    return [*found, *_of_both_releases(experiment)] if revision < REVISION else found


def _of_both_releases(experiment: "Experiment") -> Iterator[str]:
    from fedrun.data.examples import Examples
    from fedrun.data.prepare.scaling import features_are_far

    settings, data, network = experiment.settings, experiment.data, experiment.network
    are_numbers = not (data.images or network.inputs.tokens or data.is_past_trunk)
    is_unscaled = settings.data.name in ("arrays", "leaf", "libsvm") and are_numbers
    if is_unscaled and isinstance(data.train, Examples) and features_are_far(data.train.x):
        yield "its features were not scaled, though they are far from order 1"
    if experiment.task.couples_rows:
        yield "its loss couples rows, and was logged over other rows than each batch's"
    has_classes = settings.task.is_built_in and data.task != "regression"
    if has_classes and network.habits.last_function in ("Softmax", "Sigmoid"):
        yield "its model gives probabilities, which the loss took for logits"
    is_pretrained = settings.model.name == "pretrained"
    if is_pretrained or "verbatim" in settings.data.declaration.settings:
        yield from _of_reading(experiment)


def _of_reading(experiment: "Experiment") -> Iterator[str]:
    """Read the data again, as a new run would."""
    from fedrun.data.load import load_data

    settings, began = experiment.settings, experiment.data
    model = settings.model.having(processor=True, chat_markers=False)
    try:
        with console.quiet(warnings=False):
            today = load_data(
                replace(settings, data=settings.data.having(verbatim=False), model=model)
            )
    except UsageError:
        yield "its file is refused as ambiguous today"
        return
    if today.fingerprints["source"] != began.fingerprints["source"]:
        yield "its file is read otherwise today"
    elif today.images and today.images.processor:
        yield "its images were not prepared as the model's own processor does"
    elif today.task == "next_token" and (today.of_clients([0]).x != began.of_clients([0]).x).any():
        yield "chat markers framed its plain text"


def _of_first_release(
    record: dict[str, Any], experiment: "Experiment", stored: dict[str, Any]
) -> list[str]:
    from torch import nn

    from fedrun.engine.network.layers import STRETCHES

    network, layers = experiment.network, list(experiment.network.module.modules())
    embeddings = [layer for layer in layers if isinstance(layer, nn.Embedding)]
    dropouts = [layer for layer in layers if isinstance(layer, nn.Dropout) and layer.p]
    constants = network.frozen | network.initial_buffers
    was_batched = "clients batched" in record["path"]
    types = {
        own.dtype
        for value in stored["server"].values()
        if isinstance(value, dict)
        for own in value.values()
    }
    faults = {
        "batching mishandled an embedding's padding row or frequencies": was_batched
        and any(own.padding_idx is not None or own.scale_grad_by_freq for own in embeddings),
        "batched clients shared the model's random draws": was_batched
        and network.habits.draws_in_python,
        "dropout in place was lost unless its result was used": any(
            own.inplace for own in dropouts
        ),
        "dropout masks repeated": network.habits.dropout_calls > STRETCHES,
        "complex tensors were made real": any(own.is_complex() for own in constants.values()),
        "a resume changed the type of server.state": bool(types - {network.inputs.dtype}),
        "the branch had other frozen weights than its origin": (
            network.frozen and _origin_had_another_seed(experiment.settings)
        ),
    }
    return [f"up to round {stored['round']}, {fault}" for fault in faults if faults[fault]]


def _origin_had_another_seed(settings: Settings) -> bool:
    origin = read_record(Path(settings.start_from)) if settings.start_from else None
    return origin is not None and origin["settings"]["seed"] != settings.seed
