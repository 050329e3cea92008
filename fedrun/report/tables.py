"""Build the tables of a report for the terminal, Markdown, LaTeX or CSV, escaping users' text."""

import io
import math
import re
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Sequence

from fedrun.report import latex
from fedrun.report.best import SIGNIFICANCE_LEVEL, can_be_tested, significant_winner
from fedrun.report.groups import Group
from fedrun.report.summary import Summary, mean_or_none, validation_tag
from fedrun.support.console import printable, size
from fedrun.support.spreadsheet import as_csv
from fedrun.support.tags import format_label

Cells = list[list[str]]  # the header, then the rows
_SHRINK_TO_FIT = r"""
% With \usepackage{graphicx}, it shrinks to the width of the line.
\providecommand{\resizebox}[3]{#3}%
\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"""


class Footnotes:
    """The numbered warnings of some groups. `lines` go below the table, and rows refer to them."""

    def __init__(self, groups: Iterable[Group]) -> None:
        texts = dict.fromkeys(text for group in groups for text in group.warnings)
        self._numbers = {text: number for number, text in enumerate(texts, 1)}
        self.lines = [f"Warning {number}: {text}" for text, number in self._numbers.items()]

    def reference(self, group: Group) -> str:
        """Return a text such as "warnings 1, 3", or "" if the group has no warnings."""
        numbers = sorted(self._numbers[text] for text in group.warnings)
        noun = "warning" if len(numbers) == 1 else "warnings"
        return f"{noun} {', '.join(map(str, numbers))}" if numbers else ""


def render(form: str, rows: list[Summary], remarks: list[str]) -> str:
    if form == "csv":
        return _render_csv(rows)
    metric = rows[0].metric
    has_one_metric = all(row.metric == metric for row in rows)
    columns = {key: [row.group.varied.get(key, "") for row in rows] for key in _varied_keys(rows)}
    if not has_one_metric:
        columns["metric"] = [row.metric for row in rows]
    title = metric if has_one_metric else "mean ± std"
    columns[title] = [format_score(row.mean, row.std) for row in rows]
    columns["runs"] = [str(row.run_count) for row in rows]
    if any(row.validation is not None for row in rows) and not metric.startswith("val/"):
        title = validation_tag(metric) if has_one_metric else "validation"
        columns[title] = [format_score(row.validation) for row in rows]
    footnotes = Footnotes(row.group for row in rows)
    columns |= _optional_columns(rows, footnotes)
    cells = [list(columns), *map(list, zip(*columns.values(), strict=True))]
    return format_table(form, cells, remarks, footnotes.lines)


def _render_csv(rows: list[Summary]) -> str:
    keys = _varied_keys(rows)
    header = [*keys, "metric", "mean", "std", "runs", "validation"]
    if rows[0].target is not None:
        header += ["rounds_to_target", "reached"]
    lines: list[list] = [[*header, "notes", rows[0].x_tag] if rows[0].x_tag else [*header, "notes"]]
    for row in rows:
        line: list = [row.group.varied.get(key) for key in keys]
        line += [row.metric, row.mean, row.std, row.run_count, row.validation]
        if row.target is not None:
            line += [mean_or_none(row.rounds_to_target), len(row.rounds_to_target)]
        lines.append([*line, _csv_notes(row), row.x] if row.x_tag else [*line, _csv_notes(row)])
    return as_csv(lines).removesuffix("\n")


def render_wide(form: str, summaries: list[Summary], remarks: list[str]) -> str:
    by_group: dict[Group, dict[str, Summary]] = {}
    rivals: dict[tuple[str, str], list[Summary]] = {}  # by metric and problem
    for summary in summaries:
        by_group.setdefault(summary.group, {})[summary.metric] = summary
        rivals.setdefault((summary.metric, summary.group.problem), []).append(summary)
    winners = dict(filter(None, map(significant_winner, rivals.values())))  # with their tests
    tags = list(dict.fromkeys(summary.metric for summary in summaries))
    # A row takes its number of runs, its notes and its optional columns from its first metric.
    firsts = [next(iter(by_tag.values())) for by_tag in by_group.values()]
    keys = _varied_keys(firsts)
    rows: list[list] = [[group.varied.get(key, "") for key in keys] for group in by_group]

    if form == "csv":
        for row, first in zip(rows, firsts, strict=True):
            for score in map(by_group[first.group].get, tags):
                row += [score.mean, score.std, int(score in winners)] if score else [None] * 3
            row += [first.run_count, _csv_notes(first)]
        titles = [f"{tag} {part}" for tag in tags for part in ("mean", "std", "wins")]
        return as_csv([[*keys, *titles, "runs", "notes"], *rows]).removesuffix("\n")

    footnotes = Footnotes(by_group)
    last_columns = {"runs": [str(first.run_count) for first in firsts]}
    last_columns |= _optional_columns(firsts, footnotes)
    marked = set()
    for index, (row, by_tag) in enumerate(zip(rows, by_group.values(), strict=True)):
        for score in map(by_tag.get, tags):
            if score in winners:
                marked.add((index + 1, len(row)))  # The header is row 0.
            row.append(format_score(score.mean, score.std) if score else "-")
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
    table = format_table(form, [[*titles, *last_columns], *rows], remarks, footer, marked)
    if form != "latex":
        return table
    comments, begin, body = table.partition("\n\\begin{tabular}")
    return comments + _SHRINK_TO_FIT + begin + body + "}"


def _optional_columns(rows: list[Summary], footnotes: Footnotes) -> dict[str, list[str]]:
    columns = {}
    if x := rows[0].x_tag:
        is_size = x.endswith("_bytes")
        columns[x] = [size(row.x) if row.x and is_size else format_score(row.x) for row in rows]
    if rows[0].target is not None:
        columns[f"rounds to {rows[0].target:g}"] = [_format_rounds_to_target(row) for row in rows]
    notes = ["; ".join(filter(None, [*row.notes, footnotes.reference(row.group)])) for row in rows]
    if any(notes):
        columns["notes"] = notes
    return columns


def _csv_notes(row: Summary) -> str:
    return "; ".join([*row.notes, *row.group.warnings])


def _varied_keys(rows: list[Summary]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row.group.varied))


def format_score(mean: float | None, std: float | None = None) -> str:
    """Format a mean to four significant digits, and its deviation to the same decimal place."""
    if mean is None:
        return "-"
    if 1e-3 <= abs(mean) < 1e5:
        spec = f".{max(0, 3 - math.floor(math.log10(abs(mean))))}f"
    else:
        spec = ".3e" if mean else ".4f"
    return f"{mean:{spec}}" if std is None else f"{mean:{spec}} ± {std:{spec}}"


def _format_rounds_to_target(row: Summary) -> str:
    reached = len(row.rounds_to_target)
    if not reached:
        return "not reached" if row.run_count else "-"
    mean = f"{mean_or_none(row.rounds_to_target):.1f}"
    return f"{mean} ({reached} of {row.run_count})" if reached < row.run_count else mean


def format_table(
    form: str, cells: Cells, remarks: list[str], footer: Sequence[str], marked: Collection = ()
) -> str:
    """Lay out the cells in any format but CSV, and highlight each (row, column) in `marked`.

    The `footer` and the `remarks` follow the table. In LaTeX the remarks are comments instead.
    """
    escape, highlight, lay_out = _FORMATS[form]
    cells = [[escape(_one_line(text)) for text in row] for row in cells]
    for row, column in marked:
        cells[row][column] = highlight % cells[row][column]
    return lay_out(cells, list(map(_one_line, remarks)), list(map(_one_line, footer)))


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


def _terminal_table(cells: Cells, remarks: list[str], footer: list[str]) -> str:
    from rich import box, console, table, text

    columns = [table.Column(text.Text(name), overflow="fold") for name in cells[0]]
    grid = table.Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in cells[1:]:
        grid.add_row(*map(text.Text, row))
    output = io.StringIO()
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 1000
    console.Console(file=output, width=width).print(grid)
    return "\n".join([*map(str.rstrip, output.getvalue().splitlines()), *footer, *remarks])


def _escape_markdown(text: str) -> str:
    # An underscore inside a word is not emphasis, so it stays as it is.
    return re.sub(r"([\\`*\[\]<>|~$&#!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)


def _markdown_table(cells: Cells, remarks: list[str], footer: list[str]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in cells]
    lines.insert(1, "|" + " --- |" * len(cells[0]))
    return "\n".join([*lines, *(f"\n{_escape_markdown(text)}" for text in [*footer, *remarks])])


# Each format has a function to escape a cell, a template to highlight one, and a layout function.
_FORMATS: dict[str, tuple[Callable[[str], str], str, Callable[..., str]]] = {
    "table": (str, "%s *", _terminal_table),
    "markdown": (_escape_markdown, "**%s**", _markdown_table),
    "latex": (latex.escape, r"\textbf{%s}", latex.table),
}
