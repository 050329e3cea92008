"""Lay a table out for the terminal, Markdown or LaTeX, so that users' text stays text."""

import io
import re
import shutil
import sys
from collections.abc import Sequence

from fedrun.report import latex
from fedrun.report.table import Cell, Table
from fedrun.support import console
from fedrun.support.spreadsheet import as_csv


def print_table(table: Table, form: str) -> None:
    print({"table": _for_terminal, "markdown": _as_markdown, "latex": latex.table}[form](table))


def print_csv(lines: Sequence[Sequence[object]], notes: Sequence[str]) -> None:
    print(as_csv(lines), end="")
    for note in notes:
        console.warn(note, "note")


def _for_terminal(table: Table) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Column
    from rich.table import Table as Grid
    from rich.text import Text

    def text(cell: Cell) -> Text:
        return Text(cell.text + (" *" if cell.is_best else "") + cell.plain_marks)

    titles = ["\n".join(filter(None, levels)) for levels in table.columns]
    columns = [Column(Text(title), overflow="fold") for title in titles]
    grid = Grid(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in [*table.rows, *table.summary_rows]:
        grid.add_row(*map(text, row))
    output = io.StringIO()
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 1000
    Console(file=output, width=width).print(grid)
    return "\n".join([*map(str.rstrip, output.getvalue().splitlines()), *table.lines_below])


def _as_markdown(table: Table) -> str:
    def text(cell: Cell) -> str:
        escaped = _escape_markdown(cell.text)
        return (f"**{escaped}**" if cell.is_best else escaped) + cell.plain_marks

    header = [_escape_markdown(", ".join(filter(None, levels))) for levels in table.columns]
    rows = [list(map(text, row)) for row in [*table.rows, *table.summary_rows]]
    lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]]
    return "\n".join([*lines, *(f"\n{_escape_markdown(line)}" for line in table.lines_below)])


def _escape_markdown(text: str) -> str:
    # An underscore inside a word is not emphasis, so it stays as it is.
    return re.sub(r"([\\`*\[\]<>|~$&#!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)
