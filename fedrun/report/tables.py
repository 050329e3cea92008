"""A report's rows in each format. Users' text stays text in all of them."""

import io
import math
import re
import shutil
import sys
from collections.abc import Callable, Collection, Sequence

from fedrun.report import latex
from fedrun.report.footnotes import Footnotes, warnings_of
from fedrun.report.summary import Row, validation_tag
from fedrun.support.console import printable, size
from fedrun.support.spreadsheet import as_csv

Cells = list[list[str]]  # the header, then the rows
_LONGEST_LINE = 80  # characters in a footnote that LaTeX need not wrap


def render(
    form: str, rows: list[Row], target: float | None, x: str | None, remarks: list[str]
) -> str:
    if form == "csv":
        return _csv(rows, target, x)
    footnotes = Footnotes(row.group for row in rows)
    return laid_out(form, _cells(rows, target, x, footnotes), remarks, footnotes.lines)


def laid_out(
    form: str,
    cells: Cells,
    remarks: list[str],
    footer: Sequence[str] = (),
    marked: Collection[tuple[int, int]] = (),
) -> str:
    """In LaTeX the `footer` is part of the table, and the `remarks` are comments.

    `marked` are the rows and columns of the cells that stand out.
    """
    escaped, mark, joined = _FORMS[form]

    def cell(text: str, at: tuple[int, int]) -> str:
        text = escaped(_one_line(text))
        return mark % text if at in marked else text

    cells = [[cell(own, (r, c)) for c, own in enumerate(row)] for r, row in enumerate(cells)]
    return joined(cells, list(map(_one_line, remarks)), list(map(_one_line, footer)))


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


def _cells(rows: list[Row], target: float | None, x: str | None, footnotes: Footnotes) -> Cells:
    several = len({row.metric for row in rows}) > 1
    keys = varied_keys(rows)
    columns = {key: [row.group.varied.get(key, "") for row in rows] for key in keys}
    if several:
        columns["metric"] = [row.metric for row in rows]
    columns["mean ± std" if several else rows[0].metric] = [spread(r.mean, r.std) for r in rows]
    columns["runs"] = [str(row.runs) for row in rows]
    if any(row.validation is not None for row in rows) and not rows[0].metric.startswith("val/"):
        name = "validation" if several else validation_tag(rows[0].metric)
        columns[name] = [spread(row.validation, None) for row in rows]
    columns |= extra_columns(rows, target, x, footnotes)
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def extra_columns(
    rows: list[Row], target: float | None, x: str | None, footnotes: Footnotes
) -> dict[str, list[str]]:
    columns = {}
    if x:
        columns[x] = [
            size(r.x) if r.x and x.endswith("_bytes") else spread(r.x, None) for r in rows
        ]
    if target is not None:
        columns[f"rounds to {target:g}"] = [_rounds(row) for row in rows]
    notes = ["; ".join(filter(None, [row.notes, footnotes.reference(row.group)])) for row in rows]
    if any(notes):
        columns["notes"] = notes
    return columns


def whole_notes(row: Row) -> str:
    """For CSV, which has no footnotes."""
    return "; ".join(filter(None, [row.notes, *warnings_of(row.group)]))


def varied_keys(rows: list[Row]) -> list[str]:
    return list({key: None for row in rows for key in row.group.varied})


def spread(mean: float | None, std: float | None) -> str:
    """Four significant digits, with the deviation to the same decimal place."""
    if mean is None:
        return "-"
    if 1e-3 <= abs(mean) < 1e5:
        form = f".{max(0, 3 - math.floor(math.log10(abs(mean))))}f"
    else:
        form = ".3e" if mean else ".4f"
    return f"{mean:{form}}" + ("" if std is None else f" ± {std:{form}}")


def _rounds(row: Row) -> str:
    if row.to_target is None:
        return "not reached" if row.runs else "-"
    return f"{row.to_target:.1f}" + f" ({row.reached} of {row.runs})" * (row.reached < row.runs)


def _terminal(cells: Cells, remarks: list[str], footer: list[str]) -> str:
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


def _for_markdown(text: str) -> str:
    # An underscore inside a word is not emphasis.
    return re.sub(r"([\\`*\[\]<>|~$&#!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)


def _markdown(cells: Cells, remarks: list[str], footer: list[str]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in cells]
    lines.insert(1, "|" + " --- |" * len(cells[0]))
    return "\n".join([*lines, *(f"\n{_for_markdown(text)}" for text in [*footer, *remarks])])


def _latex(cells: Cells, remarks: list[str], footer: list[str]) -> str:
    head, *body = (" & ".join(row) + r" \\" for row in cells)
    columns = len(cells[0])
    lines = [rf"\begin{{tabular}}{{{'l' * columns}}}", r"\toprule", head, r"\midrule", *body]
    lines.append(r"\bottomrule")
    for text in footer:
        kind = "l" if len(text) <= _LONGEST_LINE else r"p{0.9\linewidth}"
        lines.append(
            rf"\multicolumn{{{columns}}}{{{kind}}}{{\footnotesize {latex.escaped(text)}}} \\"
        )
    opening = [f"% {remark}" for remark in [*remarks, r"Needs \usepackage{booktabs}."]]
    if any(latex.UNICODE_COMMAND in line for line in lines):
        opening += latex.UNICODE_DEFINITION
    return "\n".join([*opening, *lines, r"\end{tabular}"])


_FORMS: dict[
    str, tuple[Callable[[str], str], str, Callable[[Cells, list[str], list[str]], str]]
] = {
    "table": (str, "%s *", _terminal),
    "markdown": (_for_markdown, "**%s**", _markdown),
    "latex": (latex.escaped, r"\textbf{%s}", _latex),
}


def _csv(rows: list[Row], target: float | None, x: str | None) -> str:
    keys = varied_keys(rows)
    to_target = ["rounds_to_target", "reached"] * (target is not None)
    lines: list[list] = [
        [*keys, "metric", "mean", "std", "runs", "validation", *to_target, "notes", *[x] * bool(x)]
    ]
    for row in rows:
        numbers = [row.mean, row.std, row.runs, row.validation, row.to_target, row.reached]
        varied = [row.group.varied.get(key) for key in keys]
        line = [*varied, row.metric, *numbers[: 4 + len(to_target)], whole_notes(row)]
        lines.append([*line, row.x] if x else line)
    return as_csv(lines).removesuffix("\n")
