"""Print what a run says about itself: its header, its warnings and its scores."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from fedrun.analysis.observer import Observer
from fedrun.config import values
from fedrun.config.schema import Choice, Settings
from fedrun.config.setting import format_value
from fedrun.contracts.algorithm import Algorithm
from fedrun.contracts.part import Named
from fedrun.data.federated import FederatedData
from fedrun.engine.scoring.personal import has_personal_models
from fedrun.engine.setup.engine import Engine
from fedrun.engine.setup.experiment import Experiment
from fedrun.engine.state import State
from fedrun.parts import build
from fedrun.parts.hooks import overrides
from fedrun.runs import corrections
from fedrun.runs.folder import Job, format_path, read_record
from fedrun.support import console, trees
from fedrun.support.tags import HEADLINES, UNSEEN, MetricsRow, personal_tag, unseen_tag

Header = dict[str, str]  # the text of each line, by its title


def print_header(experiment: Experiment, engine: Engine, observer: Observer, job: Job) -> None:
    console.header(_header(experiment, engine, job) | observer.header)
    for warning in _find_warnings(experiment, job.overrides):
        console.warn(warning)


def format_scores(burn_in: int | None, latest: MetricsRow) -> str:
    """Format the main metrics for a line of progress. `latest` has the last value of each."""
    tags = dict.fromkeys([*HEADLINES, *map(personal_tag, HEADLINES)])
    tags |= dict.fromkeys(map(unseen_tag, HEADLINES))
    words = [f"{tag} {latest[tag]:.4g}" for tag in tags if tag in latest]
    if latest.get("scored_in", latest["round"]) < latest["round"]:
        words.append(f"(scores of round {latest['scored_in']:,})")
    if burn_in is not None and latest["round"] > 0:
        words.insert(0, "burn-in" if latest["round"] <= burn_in else "sampling")
    return "  ".join(words)


def conclude(experiment: Experiment, state: State, latest: MetricsRow, test_counts: Named) -> None:
    """Say how the run ended, and warn if its scores may mislead."""
    if state.has_stopped:
        console.say(f"Stopped early, by {experiment.stopping.tag}.")
    for tag, error in experiment.data.last_value_errors.items():
        if tag in latest:
            console.say(
                f"{tag} is {latest[tag]:.4g}, and repeating the last value gives {error:.4g}."
            )
    if state.best and state.round:
        tag = experiment.stopping.best_tag
        score = f"{tag} {state.records[tag][1]:.4g}"
        console.say(f"best.pt holds the model of round {state.best.round:,}, with {score}.")
    has_draws = overrides(experiment.algorithm, Algorithm, "posterior_draws")
    if experiment.settings.eval.samples and has_draws and "posterior/loss" not in latest:
        console.warn(
            "eval.samples is set, and no draws were scored on a test split. With a burn-in, "
            "they begin two rounds after algo.burn_in_rounds."
        )
    untrained = len(experiment.data.sizes) - len(state.clients)
    if has_personal_models(experiment.algorithm) and state.clients and untrained:
        console.warn(
            f"{untrained:,} of {len(experiment.data.sizes):,} clients were never drawn, and are "
            "scored with untrained personal parts. Raise cohort or rounds."
        )
    if state.round and "confusion" in test_counts and experiment.data.task == "multiclass":
        _warn_of_rare_class(experiment, test_counts["confusion"])


def _warn_of_rare_class(experiment: Experiment, confusion: Tensor) -> None:
    actual, predicted = confusion.sum(1), confusion.sum(0)
    is_rare = (actual >= 5) & (actual < actual.sum() / len(actual) / 2)
    if neglected := (is_rare & (predicted < actual / 4)).nonzero().flatten().tolist():
        first, labels = neglected[0], experiment.data.labels or []
        is_weighted = experiment.settings.client.class_weight != "none"
        advice = "" if is_weighted else " Try client.class_weight=balanced."
        console.warn(
            f"The model predicts class '{labels[first]}' for {predicted[first]:,.0f} test rows, "
            f"and {actual[first]:,.0f} have it, so accuracy flatters it.{advice}"
        )


def say_finished(folder: Path) -> None:
    record = read_record(folder)
    corrections.warn_of_faults(corrections.find_faults(folder, record))
    advice = "A higher rounds= extends it."
    if record and record["stopped_at"]:
        advice = "To go past its early stop, branch with start_from=."
    console.say(f"{format_path(folder)} is already finished. {advice}")


def part_attributes(experiment: Experiment) -> dict[str, str]:
    """Return each part's attributes as text, to detect changes. Skip loggers, which may change."""
    parts = [part for group, part in experiment.parts.items() if group != "logger"]
    return {type(part).__name__: repr(vars(part)) for part in parts}


def warn_of_changed_parts(before: dict[str, str], after: dict[str, str]) -> None:
    for name in before:
        if before[name] != after[name]:
            console.warn(
                f"{name} changes its own attributes, which are not checkpointed or shared between "
                "workers. Use the state that its hooks are given."
            )


def _header(experiment: Experiment, engine: Engine, job: Job) -> Header:
    settings, data = experiment.settings, experiment.data
    lines = {"data": _format_data(settings.data.name, data)}
    if data.split_remark:
        lines["split"] = data.split_remark
    if errors := data.last_value_errors:
        scores = "  ".join(f"{tag} {value:.4g}" for tag, value in errors.items())
        lines["baseline"] = f"repeating the last value gives {scores}"
    lines["clients"] = _format_clients(data)
    if data.partition_remark and not (data.client_names and data.natural_clients):
        lines["partition"] = data.partition_remark
    lines["model"] = _format_model(experiment, job)
    lines["algorithm"] = _format_part(settings.algo, job)
    lines["training"] = _format_training(experiment)
    if reasons := experiment.choices.reasons:
        used = values.flat(settings)
        lines["adapted"] = "; ".join(
            f"{key}={format_value(used[key])}, since {reason}" for key, reason in reasons.items()
        )
    others = [settings.task, settings.participation, *settings.stages, settings.logger]
    if chosen := [choice for choice in others if not _is_default(choice)]:
        lines["options"] = "; ".join(
            f"{part.config_group}={_format_part(part, job)}" for part in chosen
        )
    if experiment.stopping.is_on:
        rules = [f"{key}={rule}" for key, rule in vars(settings.stop).items() if rule is not None]
        lines["early stop"] = f"by {experiment.stopping.tag}; {' '.join(rules)}"
    device, workers, threads = (engine.placement[key] for key in ("device", "workers", "threads"))
    lines["device"] = f"{device}, {settings.precision}, workers={workers}, threads={threads}"
    if settings.precision == "bf16" and not experiment.network.bf16:
        lines["device"] += "; this model stays in fp32"
    if loader := engine.runner.trainer.plan.loader:
        lines["device"] += f", engine.loaders={loader.processes}"
    if reason := engine.runner.trainer.plan.why_not_batched:
        lines["speed"] = f"clients train one at a time, which can be slower ({reason})"
    if size := experiment.needs.client_state_bytes:
        lines["state"] = f"up to {console.size(size)} of client state per worker"
    for group, facts in engine.facts.items():
        if "summary" in facts:
            lines[group] = facts["summary"]
    return lines


def _is_default(choice: Choice) -> bool:
    default = getattr(Settings(), choice.config_group)
    has_default_options = default.declaration.defaults.items() <= choice.options.items()
    return choice.name == default.name and has_default_options


def _format_data(name: str, data: FederatedData) -> str:
    splits = {"train": data.train, **data.held_out}
    if data.server is not None:
        splits["on the server"] = data.server
    counts = ", ".join(f"{len(rows):,} {split}" for split, rows in splits.items())
    remark = f" ({data.remark})" if data.remark else ""
    text = (
        f"{name}{remark}: {counts}; {'targets for your loss' if data.task == 'any' else data.task}"
    )
    if labels := data.labels:
        text += f", {len(labels):,} {'tags' if data.task == 'multilabel' else 'classes'}"
        if len(labels) <= 2 or labels != list(range(len(labels))):
            text += _format_names(labels)
    if data.are_token_ids and data.tokens:
        text += f", {data.tokens.count:,} tokens"
    if positive := data.preparation.positive:
        text += f", positive{_format_names(positive)}"
    return text


def _format_clients(data: FederatedData) -> str:
    sizes = " to ".join(f"{size:,}" for size in sorted({data.sizes.min(), data.sizes.max()}))
    names = _format_names(data.client_names) if data.client_names else ""
    return f"{len(data.sizes):,}{names}, with {sizes} training examples each"


def _format_names(names: list[Any]) -> str:
    words = [str(name)[:30] for name in names[:8]]
    return f" ({', '.join(words)}{', …' if len(names) > 8 else ''})"


def _format_model(experiment: Experiment, job: Job) -> str:
    model, data, network = experiment.settings.model, experiment.data, experiment.network
    text = job.title_of(model) + (" (one linear layer)" if model.traits.is_linear else "")
    text += f": {network.layout.size:,} trained parameters, "
    if data.items and not isinstance(data.items.first.inputs, Tensor):
        return text + f"inputs {trees.describe(data.items.first.inputs)} in a batch of one"
    text += f"input shape {list(data.input_shape)}"
    if source := data.preparation.pretrained:
        text += f", on the frozen layers of {source}" if data.is_past_trunk else f", from {source}"
    elif tokens := network.inputs.tokens:
        padding = "nothing" if tokens.padding is None else tokens.padding
        text += f" of token ids, padded with {padding}"
    return text


def _format_training(experiment: Experiment) -> str:
    settings, cohort = experiment.settings, experiment.sampler.cohort
    text = f"rounds={settings.rounds}, with {cohort:,} of the clients in each"
    if settings.cohort not in ("all", cohort):
        text += f" (cohort={settings.cohort} is more than there are)"
    text += f"; server optimiser {settings.server.optimizer}"
    last = experiment.algorithm.server_optimizer(settings.rounds, settings.server)
    if last != settings.server:
        text += f", and later {last.optimizer} with lr={last.lr:g} momentum={last.momentum:g}"
    return text


def _format_part(choice: Choice, job: Job) -> str:
    words, unused = [job.title_of(choice)], build.unused_settings(choice)
    for key in choice.declaration.settings if choice.is_built_in else choice.options:
        if f"{choice.config_group}.{key}" not in unused and choice.options[key] is not None:
            words.append(f"{key}={format_value(choice.options[key])}")
    return " ".join(words)


def _find_warnings(experiment: Experiment, overrides: list[str]) -> list[str]:
    settings, data, warnings = experiment.settings, experiment.data, list(experiment.warnings)
    in_use = set(values.used(replace(settings, partition=data.partition)))
    in_use -= {key for choice in settings.choices for key in build.unused_settings(choice)}
    if data.tokens and not settings.data.is_built_in:  # fedrun applies these, not the loader.
        in_use |= {"data.padding", "data.tokenizer", "data.max_length", "data.max_words"}
    if data.has_live_targets:
        in_use |= {"data.label", "data.client", "data.event", "data.features"}
    if settings.model.traits.brings_tokenizer:
        in_use -= {"data.tokenizer", "data.max_words"}
    # Deeper keys belong to the arguments of the user's code, such as algo.schedule.warmup.
    typed = [key for key in map(values.key_of, overrides) if key.count(".") == 1]
    if unused := ", ".join(key for key in typed if key not in in_use and "/" not in key):
        warnings.append(f"Unused with the parts and optimisers that are chosen: {unused}.")
    burn_in = build.burn_in_rounds(settings.algo) or 0
    if 0 < settings.rounds <= burn_in:
        warnings.append(
            f"{type(experiment.algorithm).__name__} never samples: all {settings.rounds} rounds "
            f"lie within algo.burn_in_rounds={burn_in}, so this run is FedAvg."
        )
    if experiment.local_parameters and settings.eval.clients is False:
        warnings.append("There is no global model, and eval.clients=false, so nothing is scored.")
    if experiment.stopping.is_on and re.match("test/|personal/(?!val/)", experiment.stopping.tag):
        warnings.append("Stopping by a test score makes that score too good. Use a val/ tag.")
    if not data.held_out.keys() & {"test", UNSEEN}:
        warnings.append("There is no test split, so no test/ tags. Set data.test_fraction.")
    return warnings
