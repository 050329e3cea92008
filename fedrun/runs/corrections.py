"""Find the faults of earlier releases that affect a stored run. CHANGELOG.md describes them.

A fault is a phrase that `format_fault` completes. Most faults show in the run's folder, so `report`
can name them without the data or torch. The others are found and stored when the run is resumed.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrun.config import values
from fedrun.config.schema import Settings
from fedrun.errors import UsageError
from fedrun.runs.folder import PREPARATION, Record, read_metrics, read_record
from fedrun.runs.migrations import former_reading
from fedrun.runs.storage import read_json
from fedrun.support import console

if TYPE_CHECKING:
    from fedrun.engine.setup.experiment import Experiment

_CORRECTED_IN = 3  # the first `migrations.REVISION` that has none of these faults


def find_faults(folder: Path, record: Record | None) -> list[str]:
    if not record:
        return []
    faults = list(record["corrections"])
    if record["began_in_revision"] < _CORRECTED_IN and record["round"]:
        settings = values.parse(record["settings"])
        typed = set(map(values.key_of, record["overrides"]))
        preparation = read_json(folder / PREPARATION) if (folder / PREPARATION).exists() else {}
        losses = [row["train/loss"] for row in read_metrics(folder)[0] if "train/loss" in row]
        faults += _default_faults(settings, typed, preparation, losses)
        faults += _method_faults(settings, typed, record["clients"])
        if settings.privacy.name == "gaussian":
            faults += _privacy_faults(settings, preparation)
        is_language_model = settings.model.name == "pretrained" and "tokenizer" in preparation
        if is_language_model and preparation["task"] != "next_token":
            faults += _text_head_faults(settings, preparation)
    return faults


def announce_faults(
    folder: Path, record: Record | None, experiment: "Experiment", state: dict[str, Any]
) -> list[str]:
    """Warn of earlier releases' faults that affect `state`, and return those for run.json."""
    faults: list[str] = []
    if record:
        if state["round"] and record["revision"] == 1:
            for fault in _first_release_faults(record, experiment, state):
                faults.append(f"up to round {state['round']}, {fault}")
        if state["round"] and record["revision"] < _CORRECTED_IN:
            faults += _data_and_loss_faults(experiment)
        faults = list(dict.fromkeys(record["corrections"] + faults))
        warn_of_faults(find_faults(folder, record | {"corrections": faults}))
    elif origin := experiment.settings.start_from:
        inherited = find_faults(Path(origin), read_record(Path(origin)))
        faults = [f"in the run that it branched from, {fault}" for fault in inherited]
        warn_of_faults(faults)
    return faults


def warn_of_faults(faults: list[str]) -> None:
    for fault in faults:
        console.notify(f"{format_fault(fault)} Start it again under another name.")


def format_fault(fault: str) -> str:
    return f"An earlier release began this run, and {fault}."


def _default_faults(
    settings: Settings, typed: set[str], preparation: dict[str, Any], losses: list[float]
) -> Iterator[str]:
    task, labels = preparation.get("task"), preparation.get("labels") or []
    data, server, model = settings.data, settings.server, settings.model.name
    if losses and losses[-1] > 1e6 * max(min(losses), 1):
        yield "its loss blew up, and it was not marked as diverged"
    is_adaptive = server.optimizer != "sgd"
    if task == "regression" and is_adaptive and losses and losses[0] > 5:
        yield "its large targets were not standardised, which the server's optimiser needs"
    if "vocabulary" in preparation and "client.lr" not in typed:
        has_many_tags = task == "multilabel" and len(labels) >= 50 and model == "lr"
        if data.name != "stackoverflow" and not (data.name == "text" and has_many_tags):
            yield "the default client.lr did not suit its bag of words"
    is_deep = model not in ("lr", "logit", "pretrained", "custom")
    if is_deep and server.optimizer == "adagrad" and server.lr == 0.3 and "server.lr" not in typed:
        yield "the default server.lr did not suit hidden layers"
    are_numbers = task == "multiclass" and len(labels) > 20 and type(labels[-1]) is int
    if are_numbers and data.task == "auto" and labels[-1] > len(labels):
        yield f"its labels may be a quantity, and were taken as {len(labels)} classes"
    if data.name in ("table", "text", "libsvm") and not data.client:
        for client in preparation.get("clients", []):
            if re.search(r"(?i)(\b|_)(test|val)$", client):
                yield f"it took the file '{client}' for a client, and not for a held-out split"
    for name, column in preparation.get("columns", {}).items():
        if "looks like an id" in column.get("note", ""):
            yield f"it learnt from the column '{name}', which looks like an id"


def _method_faults(settings: Settings, typed: set[str], clients: int) -> Iterator[str]:
    algo, server, participation = settings.algo.name, settings.server, settings.participation
    is_past_burn_in = settings.rounds > (settings.burn_in_rounds or 0)
    is_regular = participation.name == "uniform" and not participation.dropout
    if algo == "fedep" and is_past_burn_in:
        yield "FedEP's download was counted twice"
        if server.momentum or not is_regular:
            yield "FedEP's factors did not follow the server, so it missed the optimum"
    if algo in ("fedep", "fedsep") and is_past_burn_in and settings.client.reduction == "sum":
        yield "algo.precision was not scaled to the summed loss"
    has_stragglers = participation.is_built_in and participation.stragglers
    if algo in ("fedpa", "fedep", "fedsep") and is_past_burn_in and has_stragglers:
        yield "epochs that stragglers never ran counted as samples"
    is_plain = (server.optimizer, server.lr, server.momentum) == ("sgd", 1, 0)
    if algo == "feddyn" and not is_plain and not {"server.lr", "server.momentum"} <= typed:
        yield "FedDyn took the recipe's server in place of its paper's"
    if participation.name == "fedbuff":
        yield "FedBuff's staleness weights were normalised away"
    if settings.compress.name == "qsgd":
        yield "QSGD had one norm for the whole vector, and its bytes were overcounted"
    if settings.aggregate.name in ("krum", "trimmed_mean"):
        faulty = settings.aggregate.faulty * settings.cohort_size(clients)
        if faulty and not math.floor(round(faulty, 9)):
            yield "the aggregator guarded against no update at all"


def _privacy_faults(settings: Settings, preparation: dict[str, Any]) -> Iterator[str]:
    fitted = {"features", "vocabulary", "unit_norm_centre", "trunk"} & preparation.keys()
    if fitted or "tokens" in preparation.get("tokenizer", {}):
        yield "its ε does not hold, since the data was prepared by all clients' rows"
    if settings.algo.name in ("fedep", "fedsep"):
        yield "its ε does not hold, since every update depends on all clients' sizes"
    yield "its ε is a Rényi bound, which is higher than need be"


def _text_head_faults(settings: Settings, preparation: dict[str, Any]) -> Iterator[str]:
    yield "its head read transformers' classifier, which need not be the model's own pooling"
    if settings.model.tune == "lora" and preparation["task"] == "multilabel":
        yield "LoRA's recipe did not learn rare tags"


def _data_and_loss_faults(experiment: "Experiment") -> Iterator[str]:
    from fedrun.data.examples import Examples
    from fedrun.data.prepare.scaling import features_need_scaling

    settings, data, network = experiment.settings, experiment.data, experiment.network
    are_numbers = not (data.images or network.inputs.tokens or data.is_past_trunk)
    is_unscaled = settings.data.name in ("arrays", "leaf", "libsvm") and are_numbers
    if is_unscaled and isinstance(data.train, Examples) and features_need_scaling(data.train.x):
        yield "its features were not scaled, though they are far from order 1"
    if experiment.task.couples_rows:
        yield "its loss couples rows, and was logged over other rows than each batch's"
    has_classes = settings.task.is_built_in and data.task != "regression"
    if has_classes and network.behaviour.last_function in ("Softmax", "Sigmoid"):
        yield "its model gives probabilities, which the loss took for logits"
    if settings.model.name == "pretrained" or "test_fraction" in settings.data.declaration.settings:
        yield from _reading_faults(experiment)


def _reading_faults(experiment: "Experiment") -> Iterator[str]:
    """Read the data again as a new run would, and yield how it differs from this run's data."""
    from fedrun.data.load import load_data

    settings, old = experiment.settings, experiment.data
    former = former_reading(settings.data)
    options = {name: value for name, value in settings.data.options.items() if name not in former}
    if "sparse" in former:  # That changes the data's fingerprint, and not its values.
        options["sparse"] = False
    data = replace(settings.data, options=options)
    model = settings.model.with_options(processor=True, chat_markers=False)
    try:
        with console.quiet(warnings=False):
            new = load_data(replace(settings, data=data, model=model))
    except UsageError:
        yield "its file is refused as ambiguous today"
        return
    if new.fingerprints["source"] != old.fingerprints["source"]:
        yield "its file is read otherwise today"
    elif new.fingerprints["split"] != old.fingerprints["split"]:
        yield "its held-out rows are windows that overlap its training rows"
    elif new.images and new.images.processor:
        yield "its images were not prepared as the model's own processor does"
    elif new.task == "next_token" and (new.examples_of([0]).x != old.examples_of([0]).x).any():
        yield "chat markers framed its plain text"


def _first_release_faults(
    record: Record, experiment: "Experiment", state: dict[str, Any]
) -> Iterator[str]:
    from torch import nn

    from fedrun.engine.network.layers import COUNTER_SEGMENTS

    settings, network = experiment.settings, experiment.network
    layers = list(network.module.modules())
    if "clients batched" in record["path"]:
        embeddings = [layer for layer in layers if isinstance(layer, nn.Embedding)]
        if any(layer.padding_idx is not None or layer.scale_grad_by_freq for layer in embeddings):
            yield "batching mishandled an embedding's padding row or frequencies"
        if network.behaviour.draws_in_python:
            yield "batched clients shared the model's random draws"
    if any(isinstance(layer, nn.Dropout) and layer.p and layer.inplace for layer in layers):
        yield "dropout in place was lost unless its result was used"
    if network.behaviour.dropout_segments > COUNTER_SEGMENTS:
        yield "dropout masks repeated"
    if any(tensor.is_complex() for tensor in (network.frozen | network.initial_buffers).values()):
        yield "complex tensors were made real"
    vectors = [value for value in state["server"].values() if isinstance(value, dict)]
    if any(part.dtype != network.inputs.dtype for vector in vectors for part in vector.values()):
        yield "a resume changed the type of server.state"
    if network.frozen and settings.start_from:
        origin = read_record(Path(settings.start_from))
        if origin and origin["settings"]["seed"] != settings.seed:
            yield "the branch had other frozen weights than its origin"
