"""What a run says about itself: its header, its warnings and its line of progress."""

from dataclasses import replace
from typing import Any

from fedrun.config import values
from fedrun.data import partition
from fedrun.data.examples import FederatedData
from fedrun.engine.local.batches import batch_rows
from fedrun.engine.setup import Experiment
from fedrun.support import console

_HEADLINES = ("train/loss", "test/loss", "test/macro_f1", "optimum/distance", "ntk/error")


def header(experiment: Experiment, placement: dict[str, Any]) -> dict[str, str]:
    settings, data, network = experiment.settings, experiment.data, experiment.network
    model = settings.model._target_ if settings.model.name == "custom" else settings.model.name
    precision: str = settings.precision
    if precision == "bf16" and not network.bf16:
        precision += " (lr stays in fp32)"
    lines = {
        "data": _data(settings.data.name, data),
        "split": f"{partition.describe(data.partition)}; {_clients(data)}",
        "model": f"{model}: {network.layout.size:,} trained parameters, "
        f"input {list(data.input_shape)}",
        "algorithm": _algorithm(experiment),
        "device": "{device}, {0}, workers={workers}, threads={threads}; {path}".format(
            precision, **placement
        ),
    }
    if size := experiment.client_state_bytes:
        lines["state"] = f"up to {console.size(size)} of client state per worker"
    return lines


def _data(name: str, data: FederatedData) -> str:
    splits = {"train": data.train, **data.held_out}
    counts = ", ".join(f"{len(rows):,} {split}" for split, rows in splits.items())
    remark = f" ({data.remark})" if data.remark else ""
    noun = "classes" if data.task == "multiclass" else "tags"
    outputs = f", {data.outputs:,} {noun}" if data.labels else ""
    return f"{name}{remark}: {counts}; {data.task}{outputs}"


def _clients(data: FederatedData) -> str:
    count = len(data.sizes)
    sizes = " to ".join(f"{size:,}" for size in sorted({data.sizes.min(), data.sizes.max()}))
    return f"{count:,} client{'s' * (count > 1)} of {sizes} examples"


def _algorithm(experiment: Experiment) -> str:
    settings, cohort = experiment.settings, f"cohort {experiment.cohort:,}"
    if settings.cohort not in ("all", experiment.cohort):
        cohort += f" (shrunk from {settings.cohort:,} to all clients)"
    own = {key[5:]: value for key, value in values.used(settings).items() if key[:5] == "algo."}
    name = " ".join([own.pop("name"), *(f"{key}={value}" for key, value in own.items())])
    return f"{name}; {settings.rounds:,} rounds, {cohort}, server {settings.server.optimizer}"


def warnings(experiment: Experiment, overrides: list[str]) -> list[str]:
    settings, data, found = experiment.settings, experiment.data, list(experiment.warnings)
    in_use = values.used(replace(settings, partition=data.partition))
    typed = map(values.key_of, overrides)
    if unused := ", ".join(key for key in typed if key in values.FIELDS and key not in in_use):
        found.append(f"Unused with this algorithm, data, partition and model: {unused}.")
    if "test" not in data.held_out:
        found.append("There is no test split, so no test/ tags. Set data.test_fraction.")

    # The recipe for text has a step that suits a loss averaged over hundreds of tags.
    client = settings.client
    rows = batch_rows(client.batch_size, int(data.sizes.max())) if client.reduction == "sum" else 1
    fitting = 10 * (data.outputs if data.task == "multilabel" else 1) / rows
    if settings.data.name == "text" and experiment.network.is_linear and client.lr > 10 * fitting:
        found.append(
            f"client.lr={client.lr:g} suits hundreds of tags, and is likely far too large for this "
            f"task. Try client.lr={fitting:.2g}."
        )
    return found


def headline(latest: dict[str, Any]) -> str:
    phase = {0: ["burn-in"], 1: ["sampling"]}.get(round(latest.get("fedpa/sampling", -1)), [])
    return "  ".join(phase + [f"{tag} {latest[tag]:.4g}" for tag in _HEADLINES if tag in latest])
