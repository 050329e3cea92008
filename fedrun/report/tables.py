"""Format tables for the terminal, Markdown, LaTeX or CSV, and escape users' text in each."""

import io
import math
import re
import shutil
import sys
from collections.abc import Callable, Collection, Sequence

from fedrun.report import latex
from fedrun.report.footnotes import Footnotes, warnings_of
from fedrun.report.summary import Summary, mean_or_none, validation_tag
from fedrun.support.console import printable, size
from fedrun.support.spreadsheet import as_csv

Cells = list[list[str]]  # the header, then the rows
_MAX_UNWRAPPED = 80  # LaTeX wraps a footnote that has more characters.


def render(
    form: str, rows: list[Summary], target: float | None, x: str | None, remarks: list[str]
) -> str:
    """Return the default table, which has a row for each group and metric."""
    if form == "csv":
        return _render_csv(rows, target, x)
    metric = rows[0].metric
    has_one_metric = all(row.metric == metric for row in rows)
    columns = {key: [row.group.varied.get(key, "") for row in rows] for key in varied_keys(rows)}
    if not has_one_metric:
        columns["metric"] = [row.metric for row in rows]
    title = metric if has_one_metric else "mean ± std"
    columns[title] = [format_score(row.mean, row.std) for row in rows]
    columns["runs"] = [str(row.run_count) for row in rows]
    if any(row.validation is not None for row in rows) and not metric.startswith("val/"):
        title = validation_tag(metric) if has_one_metric else "validation"
        columns[title] = [format_score(row.validation) for row in rows]
    footnotes = Footnotes(row.group for row in rows)
    columns |= optional_columns(rows, target, x, footnotes)
    cells = [list(columns), *map(list, zip(*columns.values(), strict=True))]
    return format_table(form, cells, remarks, footnotes.lines)


def _render_csv(rows: list[Summary], target: float | None, x: str | None) -> str:
    keys = varied_keys(rows)
    header = [*keys, "metric", "mean", "std", "runs", "validation"]
    if target is not None:
        header += ["rounds_to_target", "reached"]
    lines: list[list] = [[*header, "notes", x] if x else [*header, "notes"]]
    for row in rows:
        line: list = [row.group.varied.get(key) for key in keys]
        line += [row.metric, row.mean, row.std, row.run_count, row.validation]
        if target is not None:
            line += [mean_or_none(row.rounds_to_target), len(row.rounds_to_target)]
        lines.append([*line, csv_notes(row), row.x] if x else [*line, csv_notes(row)])
    return as_csv(lines).removesuffix("\n")


def optional_columns(
    rows: list[Summary], target: float | None, x: str | None, footnotes: Footnotes
) -> dict[str, list[str]]:
    """Return the columns for --x, for --target and for notes, each only if it is needed."""
    columns = {}
    if x:
        is_size = x.endswith("_bytes")
        columns[x] = [size(row.x) if row.x and is_size else format_score(row.x) for row in rows]
    if target is not None:
        columns[f"rounds to {target:g}"] = [_format_rounds_to_target(row) for row in rows]
    notes = ["; ".join(filter(None, [*row.notes, footnotes.reference(row.group)])) for row in rows]
    if any(notes):
        columns["notes"] = notes
    return columns


def csv_notes(row: Summary) -> str:
    """Return a row's notes with its warnings written out, since CSV has no footnotes."""
    return "; ".join([*row.notes, *warnings_of(row.group)])


def varied_keys(rows: list[Summary]) -> list[str]:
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
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in cells[0]:
        table.add_column(Text(name), overflow="fold")
    for row in cells[1:]:
        table.add_row(*map(Text, row))
    text = io.StringIO()
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 1000
    Console(file=text, width=width).print(table)
    return "\n".join([*map(str.rstrip, text.getvalue().splitlines()), *footer, *remarks])


def _escape_markdown(text: str) -> str:
    # An underscore inside a word is not emphasis, so it stays as it is.
    return re.sub(r"([\\`*\[\]<>|~$&#!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)


def _markdown_table(cells: Cells, remarks: list[str], footer: list[str]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in cells]
    lines.insert(1, "|" + " --- |" * len(cells[0]))
    return "\n".join([*lines, *(f"\n{_escape_markdown(text)}" for text in [*footer, *remarks])])


def _latex_table(cells: Cells, remarks: list[str], footer: list[str]) -> str:
    head, *body = (" & ".join(row) + r" \\" for row in cells)
    columns = len(cells[0])
    lines = [rf"\begin{{tabular}}{{{'l' * columns}}}", r"\toprule", head, r"\midrule", *body]
    lines.append(r"\bottomrule")
    for text in footer:
        kind = "l" if len(text) <= _MAX_UNWRAPPED else r"p{0.9\linewidth}"
        footnote = rf"\footnotesize {latex.escape(text)}"
        lines.append(rf"\multicolumn{{{columns}}}{{{kind}}}{{{footnote}}} \\")
    opening = [f"% {remark}" for remark in [*remarks, r"Needs \usepackage{booktabs}."]]
    if any(latex.UNICODE_COMMAND in line for line in lines):
        opening += latex.UNICODE_DEFINITION
    return "\n".join([*opening, *lines, r"\end{tabular}"])


# Each format has a function to escape a cell, a template to highlight one, and a layout function.
_FORMATS: dict[str, tuple[Callable[[str], str], str, Callable[..., str]]] = {
    "table": (str, "%s *", _terminal_table),
    "markdown": (_escape_markdown, "**%s**", _markdown_table),
    "latex": (latex.escape, r"\textbf{%s}", _latex_table),
}
