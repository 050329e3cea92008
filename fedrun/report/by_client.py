"""report --by client: each client's last score under each method."""

import statistics
from dataclasses import dataclass

from fedrun.errors import UsageError, nearest
from fedrun.report.footnotes import Footnotes
from fedrun.report.groups import Group
from fedrun.report.tables import laid_out, spread
from fedrun.runs import client_scores
from fedrun.support.spreadsheet import as_csv


@dataclass(frozen=True)
class ClientTable:
    metric: str
    clients: list[str]
    methods: list[str]
    scores: list[dict[str, list[float]]]  # by method and client, one for each seed
    notes: list[str]
    warnings: list[str]

    def summary(self, method: int, client: str) -> tuple[float | None, float | None, int]:
        """The mean, the standard deviation, and the number of seeds that they come from."""
        own = self.scores[method].get(client, [])
        mean = statistics.fmean(own) if own else None
        return mean, statistics.stdev(own) if len(own) > 1 else None, len(own)


def client_table(groups: list[Group], metric: str | None) -> ClientTable:
    files = [[client_scores.read(run.job.folder) for run in group.counted] for group in groups]
    rows = [(name, row) for own in files for file in own for name, row in file.items()]
    known = {key for _, row in rows for key in row}
    if not known:
        raise UsageError(
            "No finished run has a clients.csv. `fedrun resume DIR eval.clients=true` adds it."
        )
    metric = metric or ("macro_f1" if "macro_f1" in known else "loss")
    if metric not in known:
        raise UsageError(
            f"No clients.csv has {metric}.{nearest(metric, known)} "
            f"The columns: {', '.join(sorted(known))}."
        )
    scores: list[dict[str, list[float]]] = [{} for _ in groups]
    for by_client, own in zip(scores, files, strict=True):
        for name, row in (item for file in own for item in file.items() if metric in item[1]):
            by_client.setdefault(name, []).append(row[metric])

    notes = [f"{metric} of the last round on each client's test rows; mean ± deviation over seeds."]
    for group in groups:
        if len(group.counted) < len(group.runs):
            notes.append(f"{group.label}: {len(group.counted)} of {len(group.runs)} runs count.")
    settings = [run.job.settings for group in groups for run in group.counted]
    if all(name.isdigit() for name, _ in rows) and len({own.data_seed for own in settings}) > 1:
        notes.append(
            "Clients that a partition deals differ between seeds, unless partition.seed is set."
        )
    trains = {name for name, row in rows if row.get("train_examples")}
    clients = sorted(dict.fromkeys(name for name, _ in rows), key=lambda name: name not in trains)
    if len(trains) < len(clients):
        notes.append(f"The last {len(clients) - len(trains):,} clients never train.")
    footnotes = Footnotes(groups)
    references = [(group.short_label, footnotes.reference(group)) for group in groups]
    warnings = [f"{label}: see {reference}." for label, reference in references if reference]
    methods = [group.short_label for group in groups]
    return ClientTable(metric, clients, methods, scores, notes, warnings + footnotes.lines)


def render(form: str, table: ClientTable) -> str:
    methods = range(len(table.methods))
    if form == "csv":
        lines = (
            [client, table.methods[method], table.metric, *table.summary(method, client)]
            for client in table.clients
            for method in methods
        )
        return as_csv([["client", "method", "metric", "mean", "std", "runs"], *lines]).rstrip("\n")

    most = max(len(own) for by_client in table.scores for own in by_client.values())
    counts = {len(own) for by_client in table.scores for own in by_client.values()}

    def cell(method: int, client: str) -> str:
        mean, std, runs = table.summary(method, client)
        return spread(mean, std) + f" ({runs})" * (0 < runs < most)

    cells = [[name, *(cell(method, name) for method in methods)] for name in table.clients]
    fewer = [f"In brackets: the seeds with a defined score, where fewer than {most}."]
    remarks = table.notes + fewer if len(counts) > 1 else table.notes
    return laid_out(form, [["client", *table.methods], *cells], remarks, table.warnings)
