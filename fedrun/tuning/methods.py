"""Find the methods that a `fedrun tune` command compares, and check that they can be tuned."""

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
from fedrun.support.tags import lower_is_better, validation_form
from fedrun.sweeps.manifest import job_names
from fedrun.tuning.ranges import Range, split_off_ranges
from fedrun.tuning.search import Trial


@dataclass
class TunedMethod:
    """One row of the final table, such as algo=fedavg, with its ranges and its trials so far."""

    name: str
    settings: Settings
    overrides: list[str]  # without the ranges
    ranges: list[Range]  # only those that this method uses
    trial_values: list[list[float]] = field(default_factory=list)  # by trial, then by range
    trials: list[Trial] = field(default_factory=list)
    metric: str = ""  # the tag by which trials are compared; known once a trial has run
    sign: int = 1  # 1 if a higher metric is better, else −1

    @property
    def best_index(self) -> int:
        return max(range(len(self.trials)), key=lambda index: self.trials[index].sort_key)

    def values_of(self, index: int) -> list[tuple[Range, float]]:
        return list(zip(self.ranges, self.trial_values[index], strict=True)) if self.ranges else []

    def overrides_of(self, index: int) -> list[str]:
        return [f"{interval.key}={value}" for interval, value in self.values_of(index)]

    def edge_warnings(self, index: int) -> list[str]:
        return [
            f"{key_of(interval.key)}={value} is at the edge of its range, "
            f"{interval.low:g} to {interval.high:g}"
            for interval, value in self.values_of(index)
            if interval.is_at_edge(value)
        ]

    def read_trial(self, index: int, folder: Path) -> Trial:
        record = run_folder.read_record(folder) or {}
        self.metric = record["stop_metric"]
        self.sign = -1 if lower_is_better(self.metric, record["metric_directions"]) else 1
        rows = [row for row in run_folder.read_metrics(folder)[0] if self.metric in row]
        curve = {row["round"]: self.sign * row[self.metric] for row in rows}
        bars = {round: self.sign * bar for round, bar in record["settings"]["stop"]["bars"]}
        is_pruned = any(curve.get(round, bar) < bar for round, bar in bars.items())
        positions = [interval.position_of(value) for interval, value in self.values_of(index)]
        return Trial(positions, curve, "pruned" if is_pruned else record["status"])


def compose_methods(
    composer: Composer, overrides: Sequence[str]
) -> tuple[list[TunedMethod], ComposedSweep]:
    ranges, others = split_off_ranges(overrides)
    if not ranges:
        example = "client.lr=tag(log,interval(1e-3,1))"
        raise UsageError(f"fedrun tune needs a range, such as '{example}'.")
    for end in (1, 0):  # Composing checks both ends of each range before anything runs.
        at_end = [f"{interval.key}={interval.value_at(end)}" for interval in ranges]
        sweep = composer.sweep([*others, *at_end])
    searched = {key_of(interval.key) for interval in ranges}
    varied_seeds = {"seed", "partition.seed"} & {*sweep.varied, *searched}
    if forbidden := varied_seeds | ({"rounds"} & searched):
        raise UsageError(f"{min(forbidden)} takes one value. --seeds N repeats the winners.")

    methods = []
    for name, job in zip(job_names(sweep), sweep.jobs, strict=True):
        fixed = [line for line in job.overrides if key_of(line) not in searched]
        used = values.used(job.settings)
        intervals = [interval for interval in ranges if key_of(interval.key) in used]
        methods.append(TunedMethod(name, job.settings, _add_split(job.settings, fixed), intervals))
    used_keys = {key_of(interval.key) for method in methods for interval in method.ranges}
    if unused := searched - used_keys:
        raise UsageError(f"{min(unused)} is unused with the parts and optimisers that are chosen.")
    return methods, sweep


def refuse_conditions(method: TunedMethod, flags: Sequence[str]) -> None:
    """Refuse to search a setting that defines the problem, since the easiest problem would win."""
    fixed = conditions.keys(method.settings, conditions.declared_by_user(method.settings, flags))
    for key in sorted(fixed & {key_of(interval.key) for interval in method.ranges}):
        advice = f"List its values, as in {key}=A,B, and each gets a row."
        if key not in values.all_settings():
            advice += " If it may be tuned, declare it with condition: false in its YAML file."
        elif values.all_settings()[key].condition == "open_epsilon":
            advice = "It changes ε. Give privacy.epsilon, or list its values with commas."
        reason = f"{key} is part of the problem, so a search would choose the easiest."
        raise UsageError(f"{reason} {advice}")


def _add_split(settings: Settings, overrides: list[str]) -> list[str]:
    """Add overrides so that all runs use the same split of the data, with validation examples."""
    from fedrun.engine.setup.experiment import Experiment

    if settings.stop.bars or "val/" not in validation_form(settings.stop.metric or "loss"):
        raise UsageError("fedrun tune sets stop.bars itself, and takes a val/ tag as stop.metric.")
    if not settings.rounds:
        raise UsageError("rounds=0 leaves nothing to tune.")
    # With a split for each seed, the final runs would test on examples that chose the winner.
    if "partition.seed" not in map(key_of, overrides):
        overrides = [*overrides, f"partition.seed={settings.data_seed}"]
    with console.quiet(warnings=False):
        no_stopping = replace(settings, stop=StopSettings())  # Early stopping needs validation.
        if settings.data.val_fraction or "val" in Experiment(no_stopping).data.held_out:
            return overrides
    others = [line for line in overrides if key_of(line) != "data.val_fraction"]
    return [*others, "data.val_fraction=0.1"]
