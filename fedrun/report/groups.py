"""Read runs, group those that differ only in seed, and label each group by what varies."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from fedrun.config import conditions, values
from fedrun.config.setting import format_value
from fedrun.contracts.model import MODEL_FILES, START_WEIGHTS
from fedrun.runs import corrections
from fedrun.runs import folder as run_folder
from fedrun.runs.migrations import without_former_values
from fedrun.runs.storage import read_json
from fedrun.support.tags import last_part
from fedrun.sweeps.manifest import find_jobs

# A user's data or model without a YAML file is labelled "custom", and not by its _target_.
_LABELLED_CUSTOM = ("data", "model")
_NUMBER = re.compile(r"(?<![\w'])\d[\d,.]*")  # a number, but not in a name such as c1 or '3'


class Run:
    """What a report reads from the folder of one run, with each tag's value by round as a curve."""

    def __init__(self, job: run_folder.Job, names: Collection[str]) -> None:
        """Keep the curves of the tags that end in one of the `names`, whatever their split."""
        self.job = job
        self.seeds = job.settings.seed, job.settings.data_seed
        self.input_paths = job.settings.data.path, job.settings.start_from
        self.record = run_folder.read_record(job.folder) or {}  # empty if the job has not started
        self.directions = self.record.get("metric_directions", {})  # "lower" or "higher" is better

        rows = run_folder.read_metrics(job.folder)[0]
        self.round = rows[-1]["round"] if rows else 0  # the last round that was logged
        self.logged_tags: set[str] = set().union(*rows)
        self.curves: dict[str, dict[int, float]] = defaultdict(dict)
        for tag in self.logged_tags:
            if last_part(tag) in names:
                self.curves[tag] = {row["round"]: row[tag] for row in rows if tag in row}

        self.status = self.record.get("status", "failed" if job.failed else "not started")
        # A finished run lacks rounds if its sweep is being extended or its metrics were cut short.
        if self.status == "finished" and self.round != run_folder.last_round(job, self.record):
            self.status = "stopped"
        # These are the faults of an earlier release that affect this run.
        self.faults = corrections.find_faults(job.folder, self.record) if self.record else []

        # If `fedrun tune` chose the settings, it stored warnings about values at a range's edge.
        path = job.folder.parent / run_folder.TUNING
        tuning = read_json(path) if path.exists() else {"final": {}}
        self.tuned_method = tuning["final"].get(job.folder.name)
        self.edges = tuning["rows"][self.tuned_method].get("edges", []) if self.tuned_method else []


@dataclass(eq=False)
class Group:
    """Runs that repeat one experiment with different seeds."""

    settings: dict[str, Any]  # by dotted key, with "method" and the hashes of data and code added
    runs: list[Run] = field(default_factory=list)
    varied: dict[str, str] = field(default_factory=dict)  # the settings that the label shows
    new_names: dict[str, str] = field(default_factory=dict)  # from --rename, by the old name

    @property
    def label(self) -> str:
        return " ".join(v if key == "method" else f"{key}={v}" for key, v in self.varied.items())

    @property
    def example(self) -> Run:
        """One of the runs, which has started if any has."""
        return next((run for run in self.runs if run.record), self.runs[0])

    @cached_property
    def condition_keys(self) -> set[str]:
        return conditions.keys(self.example.job.settings, self.example.record.get("conditions", {}))

    @cached_property
    def problem(self) -> str:
        """A key for the data, attack and other conditions. Settings compete only if it is equal."""
        return self._key_of(self.condition_keys)

    @property
    def contest(self) -> str:
        """The problem without its aggregator, since a table compares aggregators as methods."""
        return self._key_of(
            {key for key in self.condition_keys if not key.startswith("aggregate.")}
        )

    def _key_of(self, keys: set[str]) -> str:
        run = self.example
        settings = {key: value for key, value in self.settings.items() if key in keys}
        # The key includes the code of the user's parts that define the problem, such as a loader.
        targets = [part.target for part in conditions.user_condition_parts(run.job.settings)]
        path = run.job.folder / run_folder.CODE
        sources = read_json(path)["sources"] if targets and path.exists() else {}
        code = [sources.get(name) or sources.get(name.rpartition(".")[0]) for name in targets]
        return json.dumps([settings, code], sort_keys=True)

    @property
    def method_key(self) -> tuple:
        """A key that is equal for the groups among which the best settings are chosen."""
        return self.settings["method"], self.problem, self.runs[0].tuned_method

    def has_logged(self, tag: str) -> bool:
        return any(tag in run.logged_tags for run in self.runs)

    @property
    def counted_runs(self) -> list[Run]:
        """The finished runs. Of several runs with the same seeds, only the first is included."""
        finished = [run for run in self.runs if run.status == "finished"]
        return list({run.seeds: run for run in reversed(finished)}.values())[::-1]

    @property
    def warnings(self) -> list[str]:
        """The runs' distinct warnings. If they differ only in numbers, the first run's are kept."""
        warnings: list[str] = []
        for run in self.runs:
            texts = list(map(corrections.format_fault, run.faults))
            texts += (run.record.get("origin") or {}).get("warnings", [])
            texts += run.record.get("warnings", [])
            if path := run.job.settings.data.path:  # A table that is handed on needs no folders.
                texts = [text.replace(path, Path(path).name) for text in texts]
            seen = {_NUMBER.sub("", text) for text in warnings}
            warnings += [text for text in texts if _NUMBER.sub("", text) not in seen]
        return list(dict.fromkeys(warnings))


def read_runs(folders: Iterable[Path], names: Collection[str]) -> list[Run]:
    jobs = {job.folder: job for folder in folders for job in find_jobs(folder)}
    return [Run(job, names) for job in jobs.values()]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    groups: list[Group] = []
    started = {run.input_paths: run for run in runs if run.record}
    has_one_split = len({run.job.settings.data_seed for run in runs}) == 1
    for similar in _group_by(runs, _grouping_settings(runs)):
        # Settings alone do not reveal a changed file, edited code or another start_from run.
        # A job that has not started has no hashes yet, so it takes those of the most similar run.
        by_paths = started | {run.input_paths: run for run in similar.runs if run.record}
        hashed = [run if run.record else by_paths.get(run.input_paths, run) for run in similar.runs]
        keys = [similar.settings | _input_hashes(run, has_one_split) for run in hashed]
        for group in _group_by(similar.runs, keys):
            if len({run.seeds for run in group.runs}) == len(group.runs):
                groups.append(group)
            else:  # A seed repeats in a copied run, or in a sweep over a setting such as workers.
                keys = [group.settings | _free_settings(run) for run in group.runs]
                groups += _group_by(group.runs, keys)
    _set_labels(groups)
    return groups


def _grouping_settings(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Return each run's settings, with `auto` for values adapted to the data under any seed."""
    requested = [_experiment_settings(run) | run.record.get("asked", {}) for run in runs]
    commands = [
        json.dumps([settings, run.record.get("adaptable", run.job.settings.adaptable) or []])
        for run, settings in zip(runs, requested, strict=True)
    ]
    changes: dict[str, dict[str, Any]] = {command: {} for command in commands}
    for run, command in zip(runs, commands, strict=True):
        used = _experiment_settings(run)
        resolved = {key: used[key] for key in run.record.get("asked", {}) if key in used}
        adapted = dict.fromkeys(run.record.get("adapted", {}), "auto")
        changes[command] = resolved | changes[command] | adapted
    return [before | changes[command] for before, command in zip(requested, commands, strict=True)]


def _experiment_settings(run: Run) -> dict[str, Any]:
    settings = values.affecting_results(run.job.settings) | {"rounds": run.job.settings.rounds}
    for choice in run.job.settings.choices:
        title = run.job.title_of(choice)
        is_named = title != choice.title or choice.config_group not in _LABELLED_CUSTOM
        if is_named and f"{choice.config_group}.name" in settings:
            settings[f"{choice.config_group}.name"] = title
    settings["method"] = run.job.settings.label
    return {key: value for key, value in settings.items() if key not in run_folder.REPEAT_KEYS}


def _input_hashes(run: Run, has_one_split: bool) -> dict[str, Any]:
    """Return short values that identify the run's data, model files, code and starting point."""
    record = run.record
    hashes = record.get("data", {})
    source = run.job.settings.data.path
    # A user's loader may depend on the split's seed, so across seeds only its file can be compared.
    if record and (run.job.settings.data.is_built_in or has_one_split):
        source = hashes["source"][:6]
    elif record.get("file"):
        source = record["file"][:6]
    start = None
    if origin := record.get("origin"):
        text = json.dumps(_normalise_origin(origin), sort_keys=True)
        start = f"round {origin['round']} of {hashlib.sha256(text.encode()).hexdigest()[:6]}"
    # Earlier releases prepared a pretrained model's images without the model's own processor.
    path = run.job.folder / run_folder.PREPARATION
    images = read_json(path).get("images", {}) if MODEL_FILES in hashes and path.exists() else {}
    return {
        "data.path": source,
        "model.files": hashes.get(MODEL_FILES, "")[:6] or None,
        "model.start": hashes.get(START_WEIGHTS, "")[:6] or None,
        "model.inputs": "processor" if images.get("processor") else None,
        "code": (record.get("code") or "")[:6] or None,
        "start_from": start,
        "uncorrected": bool(run.faults),
    }


def _normalise_origin(origin: dict[str, Any]) -> dict[str, Any]:
    """Return the record of a start_from run in a form that does not depend on the release."""
    settings = values.without_defaults(without_former_values(origin["settings"]))
    parent = _normalise_origin(origin["origin"]) if origin["origin"] else None
    return {"round": origin["round"], "settings": settings, "origin": parent}


def _free_settings(run: Run) -> dict[str, Any]:
    settings = values.used(run.job.settings)
    keys = filter(values.may_change_on_resume, settings)
    return {key: settings[key] for key in keys if key not in ("name", "data.path", "adaptable")}


def _group_by(runs: Sequence[Run], keys: Sequence[dict[str, Any]]) -> list[Group]:
    groups: dict[str, Group] = {}
    for run, key in zip(runs, keys, strict=True):
        groups.setdefault(json.dumps(key, sort_keys=True), Group(key)).runs.append(run)
    return list(groups.values())


def _set_labels(groups: list[Group]) -> None:
    """Label each group of runs by the settings that tell it apart, preferring the typed ones."""
    lines = [line for group in groups for run in group.runs for line in run.job.overrides]
    typed = set(map(values.key_of, lines))
    typed -= {f"{part}._target_" for part in values.PART_GROUPS if part not in _LABELLED_CUSTOM}
    first, shown = "algo.name", []
    if any(group.settings["method"] for group in groups):  # The user has given label=.
        first, shown = "method", ["method"]
        typed.discard("algo")
    if all(group.settings["method"] for group in groups):  # The user's labels replace the settings.
        typed.clear()
    for group in groups:
        group.settings["method"] = group.settings["method"] or group.settings["algo.name"]
    keys = list(dict.fromkeys(key for group in groups for key in group.settings if key != "method"))
    keys.sort(key=lambda key: (key != first, not key.endswith(".name"), key not in typed))

    def count_distinct(keys: list[str]) -> int:
        return len({repr([group.settings.get(key) for key in keys]) for group in groups})

    for key in keys:
        varies = len({repr(group.settings[key]) for group in groups if key in group.settings}) > 1
        is_typed = key.removesuffix(".name") in typed - {"data.path"}
        if (varies and is_typed) or count_distinct([*shown, key]) > count_distinct(shown):
            shown.append(key)

    for group in groups:
        for key in shown or ["algo.name"]:
            if key in group.settings:
                group.varied[key.removesuffix(".name")] = _format_value(key, group, groups)


def _format_value(key: str, group: Group, groups: list[Group]) -> str:
    """Format a setting for a label. A data file goes by its name, plus its hash if names clash."""
    if key != "data.path":
        return format_value(group.settings[key])
    names = {g: Path(g.runs[0].job.settings.data.path or "default").name for g in groups}
    hashes = {other.settings[key] for other in groups if names[other] == names[group]}
    return f"{names[group]}#{group.settings[key]}" if len(hashes) > 1 else names[group]
