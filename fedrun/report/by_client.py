"""Build the table of `fedrun report --by client`: each client's last score under each method."""

from collections import defaultdict
from typing import NamedTuple

from fedrun.errors import UsageError, did_you_mean
from fedrun.report.footnotes import Footnotes
from fedrun.report.groups import Group
from fedrun.report.numbers import NumberFormat, is_share
from fedrun.report.options import Options
from fedrun.report.summary import mean_and_std
from fedrun.report.table import Table
from fedrun.runs import client_scores
from fedrun.runs.folder import CLIENT_SCORES
from fedrun.support.tags import full_metric_name, lower_is_better

WORST = "worst client"
USUAL_METRICS = ["macro_f1", "dice", "c_index", "loss"]  # in order of preference


class Score(NamedTuple):
    mean: float | None
    std: float | None
    seeds: int

    @classmethod
    def of(cls, sample: list[float]) -> "Score":
        return cls(*mean_and_std(sample), len(sample))


def has_client_scores(group: Group) -> bool:
    return any((run.job.folder / CLIENT_SCORES).exists() for run in group.counted_runs)


class ClientTable:
    """Holds each client's scores by the first of the `metrics` that some run has."""

    def __init__(self, groups: list[Group], metrics: list[str], options: Options) -> None:
        runs = [(group, run) for group in groups for run in group.counted_runs]
        by_run = {run: client_scores.read(run.job.folder) for _, run in runs}
        columns = {name for clients in by_run.values() for row in clients.values() for name in row}
        self.metric = metric = _choose_metric(metrics, columns)
        self.groups = groups
        directions = {key: value for _, run in runs for key, value in run.directions.items()}
        if options.better:
            directions[f"test/{metric}"] = options.better
        worst_of = max if lower_is_better(f"test/{metric}", directions) else min

        scores = defaultdict(list)  # by client and group, with a score for each seed
        worst = defaultdict(list)  # by group
        trained = set()
        for group, run in runs:
            defined = {name: row[metric] for name, row in by_run[run].items() if metric in row}
            for client, score in defined.items():
                scores[client, group].append(score)
            if defined:
                worst[group].append(worst_of(defined.values()))
            for client, row in by_run[run].items():
                if row.get("train_examples"):
                    trained.add((client, group))
        all_scores = [score for sample in scores.values() for score in sample]
        is_percent = options.percent and is_share(f"test/{metric}", all_scores, directions)
        self.numbers = NumberFormat(options.digits, [metric] if is_percent else [])

        training = {client for client, _ in trained}
        # These scores come from runs that left out a client on which other runs trained.
        self._left_out = {pair for pair in scores.keys() - trained if pair[0] in training}
        clients = list(dict.fromkeys(client for of_run in by_run.values() for client in of_run))
        if self._left_out:  # Each run lists its left-out clients last, so no run's order will do.
            clients.sort()
        clients.sort(key=lambda client: client not in training)
        self.rows = {name: [Score.of(scores[name, group]) for group in groups] for name in clients}
        self.pooled = [[x for name in clients for x in scores[name, group]] for group in groups]
        self.worst = [Score.of(worst[group]) for group in groups]
        self.notes = self._notes(len(clients) - len(training))

    @property
    def methods(self) -> list[str]:
        return [group.label.removeprefix("algo=") for group in self.groups]

    @property
    def warnings(self) -> list[str]:
        footnotes = Footnotes(text for group in self.groups for text in group.warnings)
        references = [footnotes.reference(group.warnings) for group in self.groups]
        if len(set(references)) == 1:  # Every warning is about all methods.
            return footnotes.lines
        pairs = zip(self.methods, references, strict=True)
        return [
            *(f"{name}: see {numbers}." for name, numbers in pairs if numbers),
            *footnotes.lines,
        ]

    def csv(self) -> list[list[object]]:
        lines: list[list[object]] = [["client", "method", "metric", "mean", "std", "runs"]]
        for client, row in [*self.rows.items(), (WORST, self.worst)]:
            for method, (mean, std, seeds) in zip(self.methods, row, strict=True):
                numbers = [self.numbers.number(self.metric, value) for value in (mean, std)]
                lines.append([client, method, self.metric, *numbers, seeds])
        return lines

    def table(self, methods: list[str], footer: list[str]) -> Table:
        seed_counts = {score.seeds for row in self.rows.values() for score in row} - {0}
        most = max(seed_counts)

        def cells(client: str, row: list[Score]) -> list[str]:
            texts = [client]
            for group, (mean, std, seeds) in zip(self.groups, row, strict=True):
                text = self.numbers.text(self.metric, mean, std)
                text += f" ({seeds})" if 0 < seeds < most else ""
                texts.append(f"{text} unseen" if (client, group) in self._left_out else text)
            return texts

        subject = self.numbers.with_unit(self.metric, self.metric)
        remarks = [
            f"{subject} of the last round on each client's test rows; mean ± deviation over seeds.",
            "The last row takes each run's worst client, which may differ between seeds.",
            *self.notes,
        ]
        if len(seed_counts) > 1:
            remarks.append(f"In brackets: the seeds with a defined score, where fewer than {most}.")
        rows = [cells(client, row) for client, row in self.rows.items()]
        worst = [cells(WORST, self.worst)]
        return Table(["client", *methods], rows, footer, remarks, worst, label_columns=1)

    def _notes(self, never_training: int) -> list[str]:
        notes = []
        for group in self.groups:
            if (counted := len(group.counted_runs)) < len(group.runs):
                notes.append(f"{group.label}: {counted} of {len(group.runs)} runs count.")
        data_seeds = {run.job.settings.data_seed for g in self.groups for run in g.counted_runs}
        if all(client.isdigit() for client in self.rows) and len(data_seeds) > 1:
            notes.append(
                "Clients that a partition deals differ between seeds, unless partition.seed is set."
            )
        if never_training:
            notes.append(f"The last {never_training:,} clients never train.")
        if self._left_out:
            notes.append("A score marked unseen is of a client that these runs left out.")
        return notes


def _choose_metric(names: list[str], columns: set[str]) -> str:
    if not columns:
        advice = "`fedrun resume DIR eval.clients=true` adds it."
        raise UsageError(f"No finished run has a clients.csv. {advice}")
    spellings = [spelling for name in names for spelling in (name, full_metric_name(name))]
    if metric := next(filter(columns.__contains__, spellings), None):
        return metric
    advice = f"{did_you_mean(names[-1], columns)} The columns: {', '.join(sorted(columns))}."
    raise UsageError(f"No clients.csv has {names[-1]}.{advice}")
