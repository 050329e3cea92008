"""Build the table of `fedrun report --by client`: each client's last score under each method."""

from collections import defaultdict

from fedrun.errors import UsageError, did_you_mean
from fedrun.report.groups import Group
from fedrun.report.summary import mean_and_std
from fedrun.report.tables import Footnotes, format_score, format_table
from fedrun.runs import client_scores
from fedrun.support.spreadsheet import as_csv


class ClientTable:
    def __init__(self, groups: list[Group], metric: str | None) -> None:
        entries = []  # the group, the client's name and its scores, from every clients.csv
        for group in groups:
            for run in group.counted_runs:
                entries += [(group, *item) for item in client_scores.read(run.job.folder).items()]
        self.metric = _choose_metric(metric, {column for _, _, row in entries for column in row})
        self.methods = [group.label.removeprefix("algo=") for group in groups]

        scores = defaultdict(list)  # by client and group, with a score for each seed
        for group, client, row in entries:
            if self.metric in row:
                scores[client, group].append(row[self.metric])
        trained = {(client, group) for group, client, row in entries if row.get("train_examples")}
        training = {client for client, _ in trained}
        # These scores come from runs that left out a client on which other runs trained.
        self._left_out = {pair for pair in scores.keys() - trained if pair[0] in training}
        self._groups = groups
        clients = list(dict.fromkeys(client for _, client, _ in entries))
        if self._left_out:  # Each run lists its left-out clients last, so no run's order will do.
            clients.sort()
        self.rows = {}  # by client: each method's mean, standard deviation and number of seeds
        for client in sorted(clients, key=lambda client: client not in training):
            samples = [scores[client, group] for group in groups]
            self.rows[client] = [(*mean_and_std(sample), len(sample)) for sample in samples]

        self.notes = []
        for group in groups:
            if (counted := len(group.counted_runs)) < len(group.runs):
                self.notes.append(f"{group.label}: {counted} of {len(group.runs)} runs count.")
        data_seeds = {run.job.settings.data_seed for group in groups for run in group.counted_runs}
        if all(client.isdigit() for client in clients) and len(data_seeds) > 1:
            self.notes.append(
                "Clients that a partition deals differ between seeds, unless partition.seed is set."
            )
        if len(training) < len(clients):
            self.notes.append(f"The last {len(clients) - len(training):,} clients never train.")
        if self._left_out:
            self.notes.append("A score marked unseen is of a client that these runs left out.")
        footnotes = Footnotes(groups)
        references = zip(self.methods, map(footnotes.reference, groups), strict=True)
        self.warnings = [f"{method}: see {numbers}." for method, numbers in references if numbers]
        self.warnings += footnotes.lines

    def render(self, form: str) -> str:
        if form == "csv":
            lines: list[list] = [["client", "method", "metric", "mean", "std", "runs"]]
            for client, row in self.rows.items():
                for method, statistics in zip(self.methods, row, strict=True):
                    lines.append([client, method, self.metric, *statistics])
            return as_csv(lines).rstrip("\n")

        seed_counts = {count for row in self.rows.values() for _, _, count in row if count}
        most = max(seed_counts)
        cells = [["client", *self.methods]]
        for client, row in self.rows.items():
            texts = [client]
            for group, (mean, std, count) in zip(self._groups, row, strict=True):
                text = format_score(mean, std) + (f" ({count})" if 0 < count < most else "")
                texts.append(f"{text} unseen" if (client, group) in self._left_out else text)
            cells.append(texts)
        subject = f"{self.metric} of the last round on each client's test rows"
        notes = [f"{subject}; mean ± deviation over seeds.", *self.notes]
        if len(seed_counts) > 1:
            notes.append(f"In brackets: the seeds with a defined score, where fewer than {most}.")
        return format_table(form, cells, notes, self.warnings)


def _choose_metric(metric: str | None, columns: set[str]) -> str:
    if not columns:
        advice = "`fedrun resume DIR eval.clients=true` adds it."
        raise UsageError(f"No finished run has a clients.csv. {advice}")
    metric = metric or next((m for m in ("macro_f1", "dice", "c_index") if m in columns), "loss")
    if metric not in columns:
        advice = f"{did_you_mean(metric, columns)} The columns: {', '.join(sorted(columns))}."
        raise UsageError(f"No clients.csv has {metric}.{advice}")
    return metric
