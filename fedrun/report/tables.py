"""A report's rows in each format. Users' text stays text in all of them."""

import io
import math
import re
import shutil
import sys
import unicodedata
from collections.abc import Callable, Collection

from fedrun.report.summary import Row, validation_tag
from fedrun.support.console import printable, size
from fedrun.support.spreadsheet import as_csv

Cells = list[list[str]]  # the header, then the rows

_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    # pdfLaTeX has no Greek in text, and labels often do.
    **{
        letter: "$\\"
        + unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
        + "$"
        for letter in "αβγδεζηθικλμνξπρστυφχψω"
    },
}


def render(
    form: str, rows: list[Row], target: float | None, x: str | None, remarks: list[str]
) -> str:
    if form == "csv":
        return _csv(rows, target, x)
    return laid_out(form, _cells(rows, target, x), remarks)


def laid_out(
    form: str,
    cells: Cells,
    remarks: list[str],
    marked: Collection[tuple[int, int]] = (),
    legend: str = "",
) -> str:
    """`marked` are the rows and columns of the cells that stand out, which `legend` explains."""
    escaped, mark, joined = _FORMS[form]

    def cell(text: str, at: tuple[int, int]) -> str:
        text = escaped(printable(text).replace("\n", " "))
        return mark % text if at in marked else text

    cells = [[cell(own, (r, c)) for c, own in enumerate(row)] for r, row in enumerate(cells)]
    return joined(cells, [printable(remark).replace("\n", " ") for remark in remarks], legend)


def _cells(rows: list[Row], target: float | None, x: str | None) -> Cells:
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
    columns |= extra_columns(rows, target, x)
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def extra_columns(rows: list[Row], target: float | None, x: str | None) -> dict[str, list[str]]:
    columns = {}
    if x:
        columns[x] = [
            size(r.x) if r.x and x.endswith("_bytes") else spread(r.x, None) for r in rows
        ]
    if target is not None:
        columns[f"rounds to {target:g}"] = [_rounds(row) for row in rows]
    if any(row.notes for row in rows):
        columns["notes"] = [row.notes for row in rows]
    return columns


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


def _terminal(cells: Cells, remarks: list[str], legend: str) -> str:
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
    return "\n".join(
        [*map(str.rstrip, text.getvalue().splitlines()), *filter(None, [legend, *remarks])]
    )


def _for_markdown(text: str) -> str:
    # An underscore inside a word is not emphasis.
    return re.sub(r"([\\`*\[\]<>|~$&#!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)


def _markdown(cells: Cells, remarks: list[str], legend: str) -> str:
    lines = [f"| {' | '.join(row)} |" for row in cells]
    lines.insert(1, "|" + " --- |" * len(cells[0]))
    return "\n".join([*lines, *(f"\n{_for_markdown(own)}" for own in [legend, *remarks] if own)])


def _for_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def _latex(cells: Cells, remarks: list[str], legend: str) -> str:
    head, *body = (" & ".join(row) + r" \\" for row in cells)
    comments = [f"% {remark}" for remark in [*remarks, r"Needs \usepackage{booktabs}."]]
    begin = rf"\begin{{tabular}}{{{'l' * len(cells[0])}}}"
    foot = rf"\multicolumn{{{len(cells[0])}}}{{l}}{{\footnotesize {_for_latex(legend)}}} \\"
    rules = [r"\toprule", head, r"\midrule", *body, r"\bottomrule", *[foot] * bool(legend)]
    return "\n".join([*comments, begin, *rules, r"\end{tabular}"])


_FORMS: dict[str, tuple[Callable[[str], str], str, Callable[[Cells, list[str], str], str]]] = {
    "table": (str, "%s *", _terminal),
    "markdown": (_for_markdown, "**%s**", _markdown),
    "latex": (_for_latex, r"\textbf{%s}", _latex),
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
        lines.append(
            [*varied, row.metric, *numbers[: 4 + len(to_target)], row.notes, *[row.x] * bool(x)]
        )
    return as_csv(lines).removesuffix("\n")
