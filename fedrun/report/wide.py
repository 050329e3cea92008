"""Build the table of `fedrun report --wide`: a row for each method, a column for each metric."""

from fedrun.report import tables
from fedrun.report.best import SIGNIFICANCE_LEVEL, can_be_tested, significant_winner
from fedrun.report.footnotes import Footnotes
from fedrun.report.groups import Group
from fedrun.report.summary import Summary
from fedrun.support.spreadsheet import as_csv
from fedrun.support.tags import format_label

_SHRINK_TO_FIT = r"""
% With \usepackage{graphicx}, it shrinks to the width of the line.
\providecommand{\resizebox}[3]{#3}%
\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"""


def render(
    form: str, summaries: list[Summary], target: float | None, x: str | None, remarks: list[str]
) -> str:
    by_group: dict[Group, dict[str, Summary]] = {}
    rivals: dict[tuple[str, str], list[Summary]] = {}  # by metric and problem
    for summary in summaries:
        by_group.setdefault(summary.group, {})[summary.metric] = summary
        rivals.setdefault((summary.metric, summary.group.problem), []).append(summary)
    winners = dict(filter(None, map(significant_winner, rivals.values())))  # with their tests
    tags = list(dict.fromkeys(summary.metric for summary in summaries))
    # A row takes its number of runs, its notes and its optional columns from its first metric.
    firsts = [next(iter(by_tag.values())) for by_tag in by_group.values()]
    keys = tables.varied_keys(firsts)
    rows: list[list] = [[group.varied.get(key, "") for key in keys] for group in by_group]

    if form == "csv":
        for row, first in zip(rows, firsts, strict=True):
            for score in map(by_group[first.group].get, tags):
                row += [score.mean, score.std, int(score in winners)] if score else [None] * 3
            row += [first.run_count, tables.csv_notes(first)]
        titles = [f"{tag} {part}" for tag in tags for part in ("mean", "std", "wins")]
        return as_csv([[*keys, *titles, "runs", "notes"], *rows]).removesuffix("\n")

    footnotes = Footnotes(by_group)
    last_columns = {"runs": [str(first.run_count) for first in firsts]}
    last_columns |= tables.optional_columns(firsts, target, x, footnotes)
    marked = set()
    for index, (row, by_tag) in enumerate(zip(rows, by_group.values(), strict=True)):
        for score in map(by_tag.get, tags):
            if score in winners:
                marked.add((index + 1, len(row)))  # The header is row 0.
            row.append(tables.format_score(score.mean, score.std) if score else "-")
        row += [column[index] for column in last_columns.values()]
    if winners:
        mark = "*" if form == "table" else "Bold"
        tests = " or ".join(sorted(set(winners.values())))
        legend = f"{mark}: ahead of each other method ({tests})."
    elif any(map(can_be_tested, rivals.values())):
        legend = f"No method is ahead of all others (t-test over seeds, p < {SIGNIFICANCE_LEVEL})."
    else:
        legend = "Not tested: that takes several methods on one problem, and seeds that matter."
    footer = [legend, *footnotes.lines] if len(rows) > 1 else footnotes.lines
    titles = list(map(format_label, keys + tags)) if form == "latex" else keys + tags
    table = tables.format_table(form, [[*titles, *last_columns], *rows], remarks, footer, marked)
    if form != "latex":
        return table
    comments, begin, body = table.partition("\n\\begin{tabular}")
    return comments + _SHRINK_TO_FIT + begin + body + "}"
