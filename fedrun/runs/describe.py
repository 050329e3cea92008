"""What a run says about itself: its header, its warnings and its line of progress."""

import re
from dataclasses import replace
from typing import Any

from torch import Tensor

from fedrun.analysis.observer import Observer
from fedrun.config import values
from fedrun.config.schema import Choice, Settings
from fedrun.config.setting import spelled
from fedrun.contracts.part import Named
from fedrun.data.clients import partition
from fedrun.data.examples import FederatedData
from fedrun.engine.scoring.personal import has_own_models
from fedrun.engine.setup.experiment import Engine, Experiment
from fedrun.engine.state import State
from fedrun.parts import build
from fedrun.runs.folder import Job
from fedrun.support import console
from fedrun.support.tags import HEADLINES, Row, personal_twin


def introduce(experiment: Experiment, engine: Engine, observer: Observer, job: Job) -> None:
    summaries = {group: own["summary"] for group, own in engine.facts.items() if "summary" in own}
    console.fields(_header(experiment, job, engine.placement) | summaries | observer.header)
    for warning in _warnings(experiment, job.overrides):
        console.warn(warning)


def headline(burn_in: int | None, latest: Row) -> str:
    tags = dict.fromkeys([*HEADLINES, *map(personal_twin, HEADLINES)])
    words = [f"{tag} {latest[tag]:.4g}" for tag in tags if tag in latest]
    if latest.get("scored_in", latest["round"]) < latest["round"]:
        words.append(f"(scores of round {latest['scored_in']:,})")
    if burn_in is not None and latest["round"] > 0:
        words.insert(0, "burn-in" if latest["round"] <= burn_in else "sampling")
    return "  ".join(words)


def conclude(experiment: Experiment, state: State, test_counts: Named) -> None:
    if state.has_stopped:
        console.say(f"Stopped early, by {experiment.stopping.tag}.")
    if state.best and state.round:
        tag = experiment.stopping.best_tag
        console.say(f"best.pt is of round {state.best.round:,}: {tag} {state.records[tag][1]:.4g}")
    untrained = len(experiment.data.sizes) - len(state.clients)
    if has_own_models(experiment.algorithm) and state.clients and untrained:
        console.warn(
            f"{untrained:,} of {len(experiment.data.sizes):,} clients were never drawn, and are "
            "scored with untrained personal parts. Raise cohort or rounds."
        )
    if state.round and "confusion" in test_counts:
        _warn_of_rare_class(experiment, test_counts["confusion"])


def _warn_of_rare_class(experiment: Experiment, confusion: Tensor) -> None:
    actual, predicted = confusion.sum(1), confusion.sum(0)
    is_rare = (actual >= 5) & (actual < actual.sum() / len(actual) / 2)
    neglected = (is_rare & (predicted < actual / 4)).nonzero().flatten().tolist()
    if neglected and experiment.data.task == "multiclass":
        first, labels = neglected[0], experiment.data.labels or []
        advice = " Try client.class_weight=balanced." * (
            experiment.settings.client.class_weight == "none"
        )
        console.warn(
            f"The model predicts class '{labels[first]}' for {predicted[first]:,.0f} test rows, "
            f"and {actual[first]:,.0f} have it, so accuracy flatters it.{advice}"
        )


def attributes(experiment: Experiment) -> dict[str, str]:
    """What each part that must not change holds on `self`."""
    parts = [part for group, part in experiment.parts.items() if group != "logger"]
    return {type(part).__name__: repr(vars(part)) for part in parts}


def warn_of_changes(before: dict[str, str], after: dict[str, str]) -> None:
    for name in before:
        if before[name] != after[name]:
            console.warn(
                f"{name} changes its own attributes, which are not checkpointed or shared between "
                "workers. Use the state that its hooks are given."
            )


def _header(experiment: Experiment, job: Job, placement: dict[str, Any]) -> dict[str, str]:
    settings, data, network = experiment.settings, experiment.data, experiment.network
    precision: str = settings.precision
    if precision == "bf16" and not network.bf16:
        precision += " (lr stays in fp32)"
    lines = {
        "data": _data(settings.data.name, data),
        "split": f"{partition.describe(data.partition)}; {_clients(data)}",
        "model": f"{job.title_of(settings.model)}: {network.layout.size:,} trained parameters, "
        f"input {list(data.input_shape)}{_kind_of_input(experiment)}",
        "algorithm": _algorithm(experiment, job),
    }
    if reasons := experiment.choices.reasons:
        used = values.flat(settings)
        lines["adapted"] = "; ".join(
            f"{key}={spelled(used[key])}, since {reason}" for key, reason in reasons.items()
        )
    defaults = Settings()
    others = [settings.task, settings.participation, *settings.stages, settings.logger]
    usual = {own.group: (own.name, own.declaration.defaults) for own in defaults.choices}

    def is_usual(choice: Choice) -> bool:
        name, options = usual[choice.group]
        return choice.name == name and options.items() <= choice.options.items()

    if chosen := [own for own in others if not is_usual(own)]:
        lines["with"] = "; ".join(f"{own.group} {_with_settings(own, job)}" for own in chosen)
    lines["device"] = (
        f"{placement['device']}, {precision}, workers={placement['workers']}, "
        f"threads={placement['threads']}; {placement['path']}"
    )
    if experiment.stopping.is_on:
        rules = (f"{key}={own}" for key, own in vars(settings.stop).items() if own is not None)
        lines["stop"] = f"by {experiment.stopping.tag}; {' '.join(rules)}"
    if size := experiment.needs.client_state_bytes:
        lines["state"] = f"up to {console.size(size)} of client state per worker"
    return lines


def _kind_of_input(experiment: Experiment) -> str:
    source, tokens = experiment.data.preparation.get("pretrained"), experiment.network.inputs.tokens
    if source:
        return f", from {source}" + "'s frozen trunk" * experiment.data.is_past_trunk
    if not tokens:
        return ""
    return f" of token ids, padded with {'nothing' if tokens.padding is None else tokens.padding}"


def _data(name: str, data: FederatedData) -> str:
    splits = {"train": data.train, **data.held_out}
    counts = ", ".join(f"{len(rows):,} {split}" for split, rows in splits.items())
    remark = f" ({data.remark})" if data.remark else ""
    noun = "classes" if data.task == "multiclass" else "tags"
    outputs = f", {data.outputs:,} {noun}{_named(data.labels)}" if data.labels else ""
    if data.are_ids and data.tokens:
        outputs += f", {data.tokens.count:,} tokens"
    if positive := data.preparation.get("positive"):
        outputs += f", positive{_listed(positive)}"
    return f"{name}{remark}: {counts}; {data.task}{outputs}"


def _clients(data: FederatedData) -> str:
    count = len(data.sizes)
    sizes = " to ".join(f"{size:,}" for size in sorted({data.sizes.min(), data.sizes.max()}))
    names = _listed(data.client_names) if data.client_names else ""
    return f"{count:,} {'client' if count == 1 else 'clients'} of {sizes} examples{names}"


def _named(labels: list[Any]) -> str:
    return "" if len(labels) > 2 and labels == list(range(len(labels))) else _listed(labels)


def _listed(names: list[Any]) -> str:
    shown = [str(name)[:30] for name in names[:8]]
    return f" ({', '.join(shown)}{', …' * (len(names) > len(shown))})"


def _algorithm(experiment: Experiment, job: Job) -> str:
    settings, cohort = experiment.settings, f"cohort {experiment.sampler.cohort:,}"
    if settings.cohort not in ("all", experiment.sampler.cohort):
        cohort += f" (shrunk from {settings.cohort:,} to all clients)"
    name = _with_settings(settings.algo, job)
    server = f"server {settings.server.optimizer}"
    last = experiment.algorithm.server_optimizer(settings.rounds, settings.server)
    if last != settings.server:
        server += f", and later {last.optimizer} with lr={last.lr:g} momentum={last.momentum:g}"
    return f"{name}; {settings.rounds:,} rounds, {cohort}, {server}"


def _with_settings(choice: Choice, job: Job) -> str:
    keys = choice.declaration.settings if choice.is_built_in else choice.options
    unused = build.not_taken(choice)
    used = [key for key in keys if f"{choice.group}.{key}" not in unused]
    return " ".join(
        [
            job.title_of(choice),
            *(
                f"{key}={spelled(choice.options[key])}"
                for key in used
                if choice.options[key] is not None
            ),
        ]
    )


def _warnings(experiment: Experiment, overrides: list[str]) -> list[str]:
    settings, data, found = experiment.settings, experiment.data, list(experiment.warnings)
    in_use = set(values.used(replace(settings, partition=data.partition)))
    in_use -= {key for choice in settings.choices for key in build.not_taken(choice)}
    if data.tokens and not settings.data.is_built_in:  # fedrun applies these, not the loader.
        in_use |= {"data.padding", "data.tokenizer", "data.max_length", "data.max_words"}
    if "pretrained" in data.preparation:
        in_use -= {"data.tokenizer", "data.max_words"}
    # Deeper keys are those of the user's own arguments, such as algo.schedule.warmup.
    typed = [key for key in map(values.key_of, overrides) if key.count(".") == 1]
    if unused := ", ".join(key for key in typed if key not in in_use and "/" not in key):
        found.append(f"Unused with the parts and optimisers that are chosen: {unused}.")
    if 0 < settings.rounds <= (burn_in := build.burn_in_rounds(settings.algo) or 0):
        found.append(
            f"{type(experiment.algorithm).__name__} never samples: all {settings.rounds} rounds "
            f"lie within algo.burn_in_rounds={burn_in}, so this run is FedAvg."
        )
    if experiment.local_parameters and settings.eval.clients is False:
        found.append("There is no global model, and eval.clients=false, so nothing is scored.")
    if experiment.stopping.is_on and re.match("test/|personal/(?!val/)", experiment.stopping.tag):
        found.append("Stopping by a test score makes that score too good. Use a val/ tag.")
    if "test" not in data.held_out:
        found.append("There is no test split, so no test/ tags. Set data.test_fraction.")

    return found
