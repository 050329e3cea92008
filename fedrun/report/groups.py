"""Runs that differ only in seed form a group, which is labelled by the settings that vary."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedrun.config import values
from fedrun.config.setting import spelled
from fedrun.runs import folder as run_folder
from fedrun.runs.folder import Job
from fedrun.sweeps.manifest import find_jobs

Curve = dict[int, float]  # by round


@dataclass(frozen=True)
class Run:
    job: Job
    record: dict[str, Any]  # empty if the job has not started
    curves: dict[str, Curve]
    round: int
    directions: dict[str, str]  # of the metrics, where they are declared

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
        return " ".join(f"{key}={value}" for key, value in self.varied.items())

    @property
    def short_label(self) -> str:
        return self.label.removeprefix("algo=")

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
        runs.append(Run(job, record, curves, reached, record.get("metric_directions", {})))
    return runs, logged - {"round"}


def grouped(runs: Sequence[Run]) -> list[Group]:
    groups: list[Group] = []
    anywhere = _started(runs)
    for alike in _split(runs, [_experiment(run) for run in runs]):
        # Settings alone do not tell apart a changed file, edited code or another origin.
        # A job that has not started has no fingerprints yet, so it borrows its nearest sibling's.
        started = anywhere | _started(alike.runs)
        stand_ins = [run if run.record else started.get(_inputs(run), run) for run in alike.runs]
        keys = [alike.settings | _fingerprints(run) for run in stand_ins]
        for group in _split(alike.runs, keys):
            if max(Counter(run.seeds for run in group.runs).values()) == 1:
                groups.append(group)
            else:  # One seed twice is a sweep over something like workers, or a copy.
                groups += _split(group.runs, [group.settings | _free(run) for run in group.runs])
    _label(groups)
    return groups


def _experiment(run: Run) -> dict[str, Any]:
    settings = values.decisive(run.job.settings) | {"rounds": run.job.settings.rounds}
    return {key: value for key, value in settings.items() if key not in run_folder.NOT_OF_A_GROUP}


def _started(runs: Sequence[Run]) -> dict[tuple[str | None, str | None], Run]:
    return {_inputs(run): run for run in runs if run.record}


def _inputs(run: Run) -> tuple[str | None, str | None]:
    return run.job.settings.data.path, run.job.settings.start_from


def _fingerprints(run: Run) -> dict[str, Any]:
    origin, path = run.record.get("origin"), run.job.settings.data.path
    digest = hashlib.sha256(json.dumps(_comparable(origin), sort_keys=True).encode()).hexdigest()[
        :6
    ]
    # The user's loader may draw its data from the seed, so only its path can be compared.
    is_known = run.record and run.job.settings.data.is_built_in
    return {
        "data.path": run.record["data"]["source"][:6] if is_known else path,
        "code": (run.record.get("code") or "")[:6] or None,
        "start_from": origin and f"round {origin['round']} of {digest}",
    }


def _comparable(origin: dict[str, Any] | None) -> dict[str, Any] | None:
    """The same whichever release stored it."""
    if origin is None:
        return None
    settings = values.without_defaults(origin["settings"])
    return {"round": origin["round"], "settings": settings, "origin": _comparable(origin["origin"])}


def _free(run: Run) -> dict[str, Any]:
    settings = values.used(run.job.settings)
    free = filter(values.is_free, settings)
    return {key: settings[key] for key in free if key not in ("name", "data.path")}


def _split(runs: Sequence[Run], keys: Sequence[dict[str, Any]]) -> list[Group]:
    groups: dict[str, Group] = {}
    for run, key in zip(runs, keys, strict=True):
        groups.setdefault(json.dumps(key, sort_keys=True), Group(key)).runs.append(run)
    return list(groups.values())


def _label(groups: list[Group]) -> None:
    """By the varying settings that the user typed, and by any other needed to tell groups apart."""
    lines = [line for group in groups for run in group.runs for line in run.job.overrides]
    typed = set(map(values.key_of, lines))
    keys = list({key: None for group in groups for key in group.settings})
    keys.sort(key=lambda key: (key != "algo.name", not key.endswith(".name"), key not in typed))

    def distinct(chosen: list[str]) -> int:
        return len({repr([group.settings.get(key) for key in chosen]) for group in groups})

    chosen: list[str] = []
    for key in keys:
        varies = len({repr(group.settings[key]) for group in groups if key in group.settings}) > 1
        is_typed = key.removesuffix(".name") in typed and key != "data.path"
        if (varies and is_typed) or distinct([*chosen, key]) > distinct(chosen):
            chosen.append(key)

    for group in groups:
        for key in chosen or ["algo.name"]:
            if key in group.settings:
                group.varied[key.removesuffix(".name")] = _shown(key, group, groups)


def _shown(key: str, group: Group, groups: list[Group]) -> str:
    value = group.settings[key]
    if value == "custom" and key.endswith(".name") and key not in ("data.name", "model.name"):
        return str(group.settings[key.removesuffix("name") + "_target_"])
    if key != "data.path":
        return spelled(value)

    def file_name(one: Group) -> str:
        return Path(one.runs[0].job.settings.data.path or "default").name

    namesakes = {other.settings[key] for other in groups if file_name(other) == file_name(group)}
    return f"{file_name(group)}#{value}" if len(namesakes) > 1 else file_name(group)
