"""The rows of a tuning's table: each is a method with its own trials."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedrun.config import conditions, values
from fedrun.config.compose import Composer
from fedrun.config.composed import ComposedSweep
from fedrun.config.schema import Settings, StopSettings
from fedrun.config.values import key_of
from fedrun.errors import UsageError
from fedrun.runs import folder as run_folder
from fedrun.support import console
from fedrun.support.tags import lower_is_better
from fedrun.sweeps.manifest import job_names
from fedrun.tuning.ranges import Range, split_off_ranges
from fedrun.tuning.search import Trial

_HELD_OUT = 0.1


@dataclass
class Row:
    name: str
    settings: Settings
    overrides: list[str]  # without the ranges
    ranges: list[Range]  # those that this method uses
    trials: list[Trial] = field(default_factory=list)
    tag: str = ""  # that the trials are judged by, once one has run
    sign: int = 1

    @property
    def best(self) -> int:
        """The place of the best trial."""
        return max(range(len(self.trials)), key=lambda number: self.trials[number].standing)

    def having(self, chosen: Sequence[float]) -> list[str]:
        pairs = zip(self.ranges, chosen, strict=True)
        return [f"{own.key}={value}" for own, value in pairs]

    def read_trial(self, chosen: Sequence[float], folder: Path) -> Trial:
        record = run_folder.read_record(folder) or {}
        self.tag = record["stop_metric"]
        self.sign = -1 if lower_is_better(self.tag, record["metric_directions"]) else 1
        rows = [row for row in run_folder.read_metrics(folder)[0] if self.tag in row]
        curve = {row["round"]: self.sign * row[self.tag] for row in rows}
        bars = {round: self.sign * bar for round, bar in record["settings"]["stop"]["bars"]}
        is_pruned = any(curve.get(round, bar) < bar for round, bar in bars.items())
        places = [own.place(value) for own, value in zip(self.ranges, chosen, strict=True)]
        return Trial(places, curve, "pruned" if is_pruned else record["status"])


def rows_of(composer: Composer, overrides: Sequence[str]) -> tuple[list[Row], ComposedSweep]:
    """Both ends of each range are checked before anything runs."""
    ranges, others = split_off_ranges(overrides)
    if not ranges:
        raise UsageError(
            "fedrun tune needs a range, such as 'client.lr=tag(log,interval(1e-3,1))'."
        )
    composer.sweep([*others, *(f"{own.key}={own.value(1)}" for own in ranges)])
    composed = composer.sweep([*others, *(f"{own.key}={own.value(0)}" for own in ranges)])
    searched = {key_of(own.key) for own in ranges}
    if fixed := {"seed", "partition.seed"} & {*composed.varied, *searched} | {"rounds"} & searched:
        raise UsageError(f"{min(fixed)} takes one value. --seeds N repeats the winners.")

    rows = []
    for name, job in zip(job_names(composed), composed.jobs, strict=True):
        lines = [line for line in job.overrides if key_of(line) not in searched]
        used = values.used(job.settings)
        own_ranges = [own for own in ranges if key_of(own.key) in used]
        rows.append(Row(name, job.settings, _with_split(job.settings, lines), own_ranges))
    if unused := searched - {key_of(own.key) for row in rows for own in row.ranges}:
        raise UsageError(f"{min(unused)} is unused with the parts and optimisers that are chosen.")
    return rows, composed


def refuse_conditions(rows: Sequence[Row], flags: Sequence[str]) -> None:
    """A search over a part of the problem would find the easiest problem."""
    for row in rows:
        fixed = conditions.keys(row.settings, conditions.declared_by_user(row.settings, flags))
        for key in sorted(fixed & {key_of(searched.key) for searched in row.ranges}):
            advice = f"List its values, as in {key}=A,B, and each gets a row."
            rule = values.known()[key].condition if key in values.known() else None
            if rule == "open_epsilon":
                advice = "It changes ε. Give privacy.epsilon, or list its values with commas."
            elif key not in values.known():
                advice += " If it may be tuned, declare it with condition: false in its YAML file."
            raise UsageError(
                f"{key} is part of the problem, so a search would choose the easiest. {advice}"
            )


def _with_split(settings: Settings, overrides: list[str]) -> list[str]:
    """One split for all seeds, or their test rows would be among those that chose the winner."""
    from fedrun.engine.setup.experiment import Experiment

    if settings.stop.bars or "val/" not in (settings.stop.metric or "val/"):
        raise UsageError("fedrun tune sets stop.bars itself, and takes a val/ tag as stop.metric.")
    if not settings.rounds:
        raise UsageError("rounds=0 leaves nothing to tune.")
    if "partition.seed" not in map(key_of, overrides):
        overrides = [*overrides, f"partition.seed={settings.data_seed}"]
    with console.quiet(warnings=False):
        unstopped = replace(settings, stop=StopSettings())  # Stopping would demand the split.
        if settings.data.val_fraction or "val" in Experiment(unstopped).data.held_out:
            return overrides
    kept = [line for line in overrides if key_of(line) != "data.val_fraction"]
    return [*kept, f"data.val_fraction={_HELD_OUT}"]
