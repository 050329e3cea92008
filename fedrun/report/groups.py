"""Runs that differ only in seed form a group, which is labelled by the settings that vary."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from fedrun.config import conditions, values
from fedrun.config.former import without_former_values
from fedrun.config.setting import spelled
from fedrun.contracts.model import MODEL_FILES
from fedrun.runs import corrections
from fedrun.runs import folder as run_folder
from fedrun.runs.folder import Job
from fedrun.runs.storage import read_json
from fedrun.sweeps.manifest import find_jobs

Curve = dict[int, float]  # by round

_UNTITLED = ("data", "model")  # Without a YAML file, the user's own are called custom.


class Tuned(NamedTuple):
    """Of a run that `fedrun tune` has chosen."""

    row: str
    edges: list[str]


@dataclass(frozen=True)
class Run:
    job: Job
    record: dict[str, Any]  # empty if the job has not started
    curves: dict[str, Curve]
    round: int
    directions: dict[str, str]  # of the metrics, where they are declared
    tuned: Tuned | None
    corrections: list[str]  # of an earlier release's faults that affect it

    @property
    def status(self) -> str:
        status = str(self.record.get("status", "failed" if self.job.failed else "not started"))
        # Its sweep is being extended, or its metrics were cut short.
        is_short = self.round != run_folder.last_round(self.job, self.record)
        return "stopped" if status == "finished" and is_short else status

    @property
    def seeds(self) -> tuple[int, int]:
        return self.job.settings.seed, self.job.settings.data_seed


@dataclass
class Group:
    settings: dict[str, Any]
    runs: list[Run] = field(default_factory=list)
    varied: dict[str, str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        named = (
            value if key == "method" else f"{key}={value}" for key, value in self.varied.items()
        )
        return " ".join(named)

    @property
    def short_label(self) -> str:
        return self.label.removeprefix("algo=")

    @cached_property
    def problem(self) -> str:
        """Equal for the groups among which settings may be chosen, and methods compared."""
        run = next((run for run in self.runs if run.record), self.runs[0])
        keys = conditions.keys(run.job.settings, run.record.get("conditions", {}))
        stated = {key: value for key, value in self.settings.items() if key in keys}
        return json.dumps([stated, _code_of_problem(run)], sort_keys=True)

    @property
    def counted(self) -> list[Run]:
        """The finished runs, one for each seed."""
        finished = [run for run in self.runs if run.status == "finished"]
        return list({run.seeds: run for run in reversed(finished)}.values())[::-1]


def read_runs(folders: Iterable[Path], tags: Sequence[str]) -> tuple[list[Run], set[str]]:
    """The runs with their curves for `tags`, and all the tags that any of them logged."""
    runs, logged = [], set()
    for job in {job.folder: job for folder in folders for job in find_jobs(folder)}.values():
        record = run_folder.read_record(job.folder) or {}
        rows = run_folder.read_metrics(job.folder)[0]
        logged |= {tag for row in rows[:2] + rows[-1:] for tag in row}
        curves = {tag: {row["round"]: row[tag] for row in rows if tag in row} for tag in tags}
        reached = rows[-1]["round"] if rows else 0
        directions = record.get("metric_directions", {})
        faults = corrections.of_run(job.folder, record) if record else []
        runs.append(Run(job, record, curves, reached, directions, _tuned(job.folder), faults))
    return runs, logged - {"round"}


def _tuned(folder: Path) -> Tuned | None:
    path = folder.parent / run_folder.TUNING
    tuning = read_json(path) if path.exists() else {"final": {}}
    row = tuning["final"].get(folder.name)
    return row and Tuned(row, tuning["rows"][row].get("edges", []))


def grouped(runs: Sequence[Run]) -> list[Group]:
    groups: list[Group] = []
    anywhere = _started(runs)
    has_one_split = len({run.job.settings.data_seed for run in runs}) == 1
    for alike in _split(runs, _experiments(runs)):
        # Settings alone do not tell apart a changed file, edited code or another origin.
        # A job that has not started has no fingerprints yet, so it borrows its nearest sibling's.
        started = anywhere | _started(alike.runs)
        stand_ins = [run if run.record else started.get(_inputs(run), run) for run in alike.runs]
        keys = [alike.settings | _fingerprints(run, has_one_split) for run in stand_ins]
        for group in _split(alike.runs, keys):
            if max(Counter(run.seeds for run in group.runs).values()) == 1:
                groups.append(group)
            else:  # One seed twice is a sweep over something like workers, or a copy.
                groups += _split(group.runs, [group.settings | _free(run) for run in group.runs])
    _label(groups)
    return groups


def _experiments(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Each run's settings. A value that was fitted to any seed's data is `auto` for all seeds."""
    asked = [_experiment(run) | run.record.get("asked", {}) for run in runs]
    commands = [
        json.dumps([settings, run.record.get("adaptable", run.job.settings.adaptable) or []])
        for run, settings in zip(runs, asked, strict=True)
    ]
    settled: dict[str, dict[str, Any]] = {command: {} for command in commands}
    for run, command in zip(runs, commands, strict=True):
        used = _experiment(run)
        chosen = {key: used[key] for key in run.record.get("asked", {}) if key in used}
        adapted = dict.fromkeys(run.record.get("adapted", {}), "auto")
        settled[command] = chosen | settled[command] | adapted
    return [settings | settled[command] for settings, command in zip(asked, commands, strict=True)]


def _experiment(run: Run) -> dict[str, Any]:
    settings = values.decisive(run.job.settings) | {"rounds": run.job.settings.rounds}
    for choice in run.job.settings.choices:
        title = run.job.title_of(choice)
        is_named = title != choice.title or choice.group not in _UNTITLED
        if is_named and f"{choice.group}.name" in settings:
            settings[f"{choice.group}.name"] = title
    settings["method"] = run.job.settings.label
    return {key: value for key, value in settings.items() if key not in run_folder.NOT_OF_A_GROUP}


def _started(runs: Sequence[Run]) -> dict[tuple[str | None, str | None], Run]:
    return {_inputs(run): run for run in runs if run.record}


def _inputs(run: Run) -> tuple[str | None, str | None]:
    return run.job.settings.data.path, run.job.settings.start_from


def _fingerprints(run: Run, has_one_split: bool) -> dict[str, Any]:
    record, data = run.record, run.job.settings.data
    origin, fingerprints = record.get("origin"), record.get("data", {})
    source = data.path
    # The user's loader may draw from the split's seed, so over seeds only its file can be compared.
    if record and (data.is_built_in or has_one_split):
        source = fingerprints["source"][:6]
    elif record.get("file"):
        source = record["file"][:6]
    return {
        "data.path": source,
        "model.files": fingerprints.get(MODEL_FILES, "")[:6] or None,
        "model.inputs": _pretrained_inputs(run),
        "code": (record.get("code") or "")[:6] or None,
        "start_from": origin and f"round {origin['round']} of {_digest(_comparable(origin))}",
        "uncorrected": bool(run.corrections),
    }


def _pretrained_inputs(run: Run) -> str | None:
    """Which of two ways prepared a pretrained model's images. Earlier releases had only one."""
    path = run.job.folder / run_folder.PREPARATION
    if MODEL_FILES not in run.record.get("data", {}) or not path.exists():
        return None
    return "processor" if read_json(path).get("images", {}).get("processor") else None


def _code_of_problem(run: Run) -> list[str | None]:
    """The text of the modules that hold the user's own data, attack, privacy and the like."""
    parts, path = conditions.users_parts(run.job.settings), run.job.folder / run_folder.CODE
    sources = read_json(path)["sources"] if parts and path.exists() else {}
    return [
        sources.get(part.target) or sources.get(part.target.rpartition(".")[0]) for part in parts
    ]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:6]


def _comparable(origin: dict[str, Any] | None) -> dict[str, Any] | None:
    """The same whichever release stored it."""
    if origin is None:
        return None
    settings = values.without_defaults(without_former_values(origin["settings"]))
    return {"round": origin["round"], "settings": settings, "origin": _comparable(origin["origin"])}


def _free(run: Run) -> dict[str, Any]:
    settings = values.used(run.job.settings)
    free = filter(values.is_free, settings)
    return {key: settings[key] for key in free if key not in ("name", "data.path", "adaptable")}


def _split(runs: Sequence[Run], keys: Sequence[dict[str, Any]]) -> list[Group]:
    groups: dict[str, Group] = {}
    for run, key in zip(runs, keys, strict=True):
        groups.setdefault(json.dumps(key, sort_keys=True), Group(key)).runs.append(run)
    return list(groups.values())


def _label(groups: list[Group]) -> None:
    """By the varying settings that the user typed, and by any other needed to tell groups apart."""
    lines = [line for group in groups for run in group.runs for line in run.job.overrides]
    typed = set(map(values.key_of, lines))
    first = "method" if any(group.settings["method"] for group in groups) else "algo.name"
    typed -= {f"{group}._target_" for group in values.PART_GROUPS if group not in _UNTITLED}
    typed -= {"algo"} if first == "method" else set()
    if all(group.settings["method"] for group in groups):  # Labels say what the settings would.
        typed = set()
    for group in groups:
        group.settings["method"] = group.settings["method"] or group.settings["algo.name"]
    keys = list({key: None for group in groups for key in group.settings})
    keys.sort(key=lambda key: (key != first, not key.endswith(".name"), key not in typed))

    def distinct(chosen: list[str]) -> int:
        return len({repr([group.settings.get(key) for key in chosen]) for group in groups})

    chosen = [first] if first == "method" else []
    for key in [key for key in keys if key != "method"]:
        varies = len({repr(group.settings[key]) for group in groups if key in group.settings}) > 1
        is_typed = key.removesuffix(".name") in typed - {"data.path"}
        if (varies and is_typed) or distinct([*chosen, key]) > distinct(chosen):
            chosen.append(key)

    for group in groups:
        for key in chosen or ["algo.name"]:
            if key in group.settings:
                group.varied[key.removesuffix(".name")] = _shown(key, group, groups)


def _shown(key: str, group: Group, groups: list[Group]) -> str:
    value = group.settings[key]
    if key != "data.path":
        return spelled(value)

    def file_name(one: Group) -> str:
        return Path(one.runs[0].job.settings.data.path or "default").name

    namesakes = {other.settings[key] for other in groups if file_name(other) == file_name(group)}
    return f"{file_name(group)}#{value}" if len(namesakes) > 1 else file_name(group)
