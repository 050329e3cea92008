"""Build the table of `fedrun report --by client`: each client's last score under each method."""

from dataclasses import dataclass

from fedrun.errors import UsageError, did_you_mean
from fedrun.report.footnotes import Footnotes
from fedrun.report.groups import Group
from fedrun.report.summary import mean_and_std
from fedrun.report.tables import format_score, format_table
from fedrun.runs import client_scores
from fedrun.support.spreadsheet import as_csv


@dataclass(frozen=True)
class ClientTable:
    """The scores of one metric, with a row for each client and a column for each method."""

    metric: str
    clients: list[str]
    methods: list[str]
    scores: list[dict[str, list[float]]]  # by method's index, then client: a score for each seed
    notes: list[str]
    warnings: list[str]

    def statistics(self, method: int, client: str) -> tuple[float | None, float | None, int]:
        """Return the mean, the standard deviation, and the number of seeds that they come from."""
        scores = self.scores[method].get(client, [])
        return *mean_and_std(scores), len(scores)


def read_client_table(groups: list[Group], metric: str | None) -> ClientTable:
    rows = []  # the group's index, the client's name and its scores, from every clients.csv
    for index, group in enumerate(groups):
        for run in group.counted_runs:
            rows += [(index, name, row) for name, row in client_scores.read(run.job.folder).items()]
    columns = {column for _, _, row in rows for column in row}
    if not columns:
        advice = "`fedrun resume DIR eval.clients=true` adds it."
        raise UsageError(f"No finished run has a clients.csv. {advice}")
    metric = metric or ("macro_f1" if "macro_f1" in columns else "loss")
    if metric not in columns:
        advice = f"{did_you_mean(metric, columns)} The columns: {', '.join(sorted(columns))}."
        raise UsageError(f"No clients.csv has {metric}.{advice}")
    scores: list[dict[str, list[float]]] = [{} for _ in groups]
    for index, name, row in rows:
        if metric in row:
            scores[index].setdefault(name, []).append(row[metric])
    training = {name for _, name, row in rows if row.get("train_examples")}
    names = dict.fromkeys(name for _, name, _ in rows)
    clients = sorted(names, key=lambda name: name not in training)

    notes = [f"{metric} of the last round on each client's test rows; mean ± deviation over seeds."]
    for group in groups:
        if (counted := len(group.counted_runs)) < len(group.runs):
            notes.append(f"{group.label}: {counted} of {len(group.runs)} runs count.")
    data_seeds = {run.job.settings.data_seed for group in groups for run in group.counted_runs}
    if all(name.isdigit() for name in clients) and len(data_seeds) > 1:
        notes.append(
            "Clients that a partition deals differ between seeds, unless partition.seed is set."
        )
    if len(training) < len(clients):
        notes.append(f"The last {len(clients) - len(training):,} clients never train.")
    methods = [group.label.removeprefix("algo=") for group in groups]
    footnotes = Footnotes(groups)
    references = zip(methods, map(footnotes.reference, groups), strict=True)
    warnings = [f"{method}: see {reference}." for method, reference in references if reference]
    return ClientTable(metric, clients, methods, scores, notes, warnings + footnotes.lines)


def render(form: str, table: ClientTable) -> str:
    if form == "csv":
        lines: list[list] = [["client", "method", "metric", "mean", "std", "runs"]]
        for client in table.clients:
            for index, method in enumerate(table.methods):
                lines.append([client, method, table.metric, *table.statistics(index, client)])
        return as_csv(lines).rstrip("\n")

    seed_counts = {len(scores) for by_client in table.scores for scores in by_client.values()}
    most = max(seed_counts)

    def cell(method: int, client: str) -> str:
        mean, std, count = table.statistics(method, client)
        return format_score(mean, std) + (f" ({count})" if 0 < count < most else "")

    cells = [["client", *table.methods]]
    for client in table.clients:
        cells.append([client, *(cell(index, client) for index in range(len(table.methods)))])
    notes = list(table.notes)
    if len(seed_counts) > 1:
        notes.append(f"In brackets: the seeds with a defined score, where fewer than {most}.")
    return format_table(form, cells, notes, table.warnings)
