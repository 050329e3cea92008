"""Read the runs of a report, and choose its groups, metrics and panels."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fedrun.errors import UsageError
from fedrun.report import labels, titles
from fedrun.report.best import best_by_validation, describe_best, edge_warnings
from fedrun.report.comparison import Comparison
from fedrun.report.groups import Group, Run, group_runs, read_runs
from fedrun.report.metrics import Metric, default_metrics, find_tag, names_to_read, typed_metrics
from fedrun.report.numbers import NumberFormat, is_share
from fedrun.report.options import Options
from fedrun.report.summary import Summary, validation_tag
from fedrun.runs import versions
from fedrun.support.tags import metric_of


class Panel(NamedTuple):
    title: str
    metrics: list[Metric]
    groups: list[Group]  # labelled by what tells them apart within the panel


class Contents:
    """All that a report shows, in any format."""

    def __init__(self, options: Options) -> None:
        self.options = options
        names = [*options.metric_names, *options.further_tags, options.x or "round"]
        self.runs = read_runs(options.folders, names_to_read(names))
        self.groups = group_runs(self.runs)
        self._logged = {tag for run in self.runs for tag in run.logged_tags}
        self.x_setting, self.x_tag = self._find_x()
        self._metrics_by_panel = self._find_metrics()
        self.metrics = list(dict.fromkeys(m for panel in self._metrics_by_panel for m in panel))
        self._check_options()
        if options.better:
            tags = [tag for metric in self.metrics for tag in metric.tags]
            tags += set(map(validation_tag, tags)) - {"val/loss"}
            for run in self.runs:
                run.directions |= dict.fromkeys(tags, options.better)
        self.numbers = NumberFormat(options.digits, self._shares() if options.percent else ())

        winners = best_by_validation(self.summaries())
        self.cautions = list(notes_on_mixed_inputs(self.runs))
        self.best_commands = list(map(describe_best, winners))
        edges = (line for best in winners for line in edge_warnings(best.group, self.groups))
        self.edge_warnings = list(dict.fromkeys(edges))
        if options.best:  # Grouping again shortens the labels to the settings that still vary.
            first = self.metrics[0]
            shown = [self.summarise(group, first.tag_of(group)) for group in self.groups]
            kept = _best_groups(self.groups, best_by_validation(shown))
            self.groups = group_runs([run for group in kept for run in group.runs])
        titles.rename(self.groups, dict(options.rename))

    @property
    def averaging(self) -> str:
        last = self.options.last
        rounds = "the last round" if last == 1 else f"each run's last {last} rounds"
        return f"Mean ± standard deviation over seeds of {rounds}."

    def summarise(self, group: Group, tag: str) -> Summary:
        target = self.options.target
        if target is not None and target > 1:  # Beside --percent, it is a percentage too.
            target /= self.numbers.factor(tag)
        return Summary(group, tag, self.options.last, target, self.x_tag)

    def summaries(self) -> list[Summary]:
        """Return a summary of each global or personal tag that a group has logged."""
        return [
            self.summarise(group, tag)
            for metric in self.metrics
            for tag in metric.global_first
            for group in self.groups
            if group.has_logged(tag) or tag == metric.tag_of(group)
        ]

    def comparison(self) -> Comparison:
        keys, form = self.options.columns, self.options.form
        return Comparison(self.groups, keys, self.metrics, self.summarise, self.numbers, form)

    def panels(self, further: Sequence[str] = ()) -> list[Panel]:
        """Return the panels of the plot. Without --metric, the `further` tags get panels too."""
        by_metrics = self._metrics_by_panel
        if further and not self.options.metrics:
            by_metrics = default_metrics(self._logged, further)
        keys = [key for key in self.options.panels or self.options.columns if key != self.x_setting]
        all_keys = [*keys, self.x_setting] if self.x_setting else keys
        by_title: dict[str, list[Group]] = {}
        for place, groups in labels.split_by(self.groups, all_keys, is_printed=True).items():
            by_title.setdefault(titles.title(keys, place[: len(keys)]), []).extend(groups)
        return [Panel(name, metrics, by_title[name]) for metrics in by_metrics for name in by_title]

    def _find_x(self) -> tuple[str | None, str | None]:
        """Return what --x names, as a setting or else as a tag."""
        x = self.options.x
        if x is None or x in labels.setting_keys(self.groups):
            return x, None
        if "." in x and "/" not in x:
            labels.check_keys(self.groups, [x], "--x")
        return None, find_tag(x, self._logged)

    def _find_metrics(self) -> list[list[Metric]]:
        options = self.options
        if options.metrics:
            return typed_metrics(options.metrics, self._logged)
        if options.wide or (options.form == "html" and not options.columns):
            return default_metrics(self._logged, ["test/accuracy", "test/loss"])
        return default_metrics(self._logged, options.further_tags)

    def _check_options(self) -> None:
        options = self.options
        labels.check_keys(self.groups, options.columns, "--columns")
        labels.check_keys(self.groups, options.panels, "--panels")
        reached = max(run.round for run in self.runs)
        if options.since and not (options.draws and 0 < options.since <= reached):
            raise UsageError(
                f"--since {options.since} needs --plot, and a round that a run has reached."
            )
        if self.x_setting and (options.since or options.paths):
            raise UsageError(f"--x {self.x_setting} plots last scores. Drop --since and --paths.")

    def _shares(self) -> set[str]:
        """Return the tags to show in percent, with their validation forms."""
        directions = {key: value for run in self.runs for key, value in run.directions.items()}
        shares = set()
        for metric in self.metrics:
            curves = [run.curves[tag] for run in self.runs for tag in metric.tags]
            if is_share(metric.name, [x for curve in curves for x in curve.values()], directions):
                forms = {*metric.tags, *map(validation_tag, metric.tags)}
                shares |= {tag for tag in forms if metric_of(tag) == metric_of(metric.name)}
        if not shares:
            name = self.metrics[0].name
            raise UsageError(f"--percent is for shares, such as accuracy. {name} is not a share.")
        return shares


def _best_groups(groups: list[Group], winners: list[Summary]) -> list[Group]:
    """Return each method's best group, or all its groups if none won, so that failures show."""
    best = {winner.group.method_key: winner.group for winner in reversed(winners)}
    if not best and len({group.method_key for group in groups}) < len(groups):
        cause = "--best chooses by validation, and no finished run has a validation score."
        raise UsageError(f"{cause} Run them with data.val_fraction=0.1, or use fedrun tune.")
    return [group for group in groups if best.get(group.method_key, group) is group]


def notes_on_mixed_inputs(runs: Sequence[Run]) -> Iterator[str]:
    started = [run for run in runs if run.record]
    seen: dict[versions.Input, set[str]] = {}
    for run in started:
        for key, version in versions.input_versions(run.job.settings, run.record).items():
            seen.setdefault(key, set()).add(version)
    for name in sorted({key.name for key in seen if len(seen[key]) > 1}):
        yield f"These runs differ in more than their settings: {name} changed between them."
    if len({run.record["settings"]["data"].get("protect") is True for run in started}) > 1:
        yield (
            "Private runs prepare the data otherwise than the others, and may hold out other rows. "
            "For a baseline with the same features and test rows, give it data.protect=true."
        )
