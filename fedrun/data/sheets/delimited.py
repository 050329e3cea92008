"""Text whose values stand between commas, tabs, semicolons, bars or spaces."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice

from fedrun.data.sheets.grid import SAMPLE, Grid, Row, full_rows
from fedrun.support import console


def separator_of(text: str, grid: Grid) -> str:
    """The one that brings out a column that is asked for, and else the most regular table."""
    start = "".join(islice(io.StringIO(text[: 2**24], newline=None), 10 * SAMPLE))

    def merit(separator: str) -> tuple[bool, bool, bool, int]:
        filled = (cells for _, cells in rows(start, separator, strict=False) if any(cells))
        sample = list(islice(filled, SAMPLE))
        full = full_rows(sample)
        is_table = 2 * len(full) > len(sample)
        named = grid.named_row(sample)
        width = len(sample[full[0] if named is None else named]) if full else 0
        regular = sum(len(cells) == width for cells in sample)
        return named is not None, is_table, separator != " ", regular

    if re.match(r"[-+\d.,]+( +\d+:[-+\d.eE]+){2}", start):
        raise ValueError("it looks like LIBSVM's format. Use data=libsvm")
    first_line = start.partition("\n")[0]
    if grid.is_wanted(first_line.rstrip(",;").strip('" ')):  # one column, which may hold spaces
        return first_line[-1] if first_line.endswith((",", ";")) else "\t"
    return max("\t;,| ", key=merit)


def rows(text: str, separator: str, strict: bool = True) -> Iterator[Row]:
    """A blank line is a row without cells."""
    csv.field_size_limit(2**30)
    lines = io.StringIO(text, newline=None).readlines()
    if separator == " ":
        lines = [line.replace("\t", " ").strip() + "\n" for line in lines]
    shown = console.track(lines, "reading line", len(lines)) if strict else lines
    reader = csv.reader(shown, delimiter=separator, skipinitialspace=True)
    last = 0
    for cells in reader:
        first, last = last + 1, reader.line_num
        if strict and last > first:
            _refuse_swallowed_rows(lines[first - 1 : last], cells, separator, first)
        yield first, [cell.strip() for cell in cells] if lines[first - 1].strip(" \n") else []


def _refuse_swallowed_rows(lines: list[str], cells: list[str], separator: str, row: int) -> None:
    """A stray quote turns the rows after it into one value, and would lose them in silence."""
    stray = ValueError(f'a quote opens in row {row} and runs over other rows. Double it: ""')
    try:
        list(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        raise stray from None
    for cell in cells:
        inner = [part for part in cell.split("\n")[1:] if part]
        like_rows = [part.count(separator) == len(cells) - 1 for part in inner[:-1]]
        holds_tabs = separator == "\t" and inner and "\t" in cell
        if holds_tabs or (len(like_rows) > 4 and all(like_rows)):
            raise stray
