"""Reads text files whose values are separated by commas, tabs, semicolons, bars or spaces."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice

from fedrun.data.sheets.grid import SAMPLE_ROWS, Row, TableFinder, find_full_rows
from fedrun.support import console


def find_separator(text: str, finder: TableFinder) -> str:
    """Prefer a separator that gives an expected column name, then one that gives equal widths."""
    start = "".join(islice(io.StringIO(text[: 2**24], newline=None), 10 * SAMPLE_ROWS))

    def score(separator: str) -> tuple[bool, bool, bool, int]:
        non_empty = (cells for _, cells in read_rows(start, separator, strict=False) if any(cells))
        sample = list(islice(non_empty, SAMPLE_ROWS))
        full_rows = find_full_rows(sample)
        is_table = 2 * len(full_rows) > len(sample)
        header = finder.find_header(sample)
        width = len(sample[full_rows[0] if header is None else header]) if full_rows else 0
        rows_of_that_width = sum(len(cells) == width for cells in sample)
        return header is not None, is_table, separator != " ", rows_of_that_width

    if re.match(r"[-+\d.,]+( +\d+:[-+\d.eE]+){2}", start):
        raise ValueError("it looks like LIBSVM's format. Use data=libsvm")
    first_line = start.partition("\n")[0]
    if finder.is_expected_name(first_line.rstrip(",;").strip('" ')):  # The file has one column.
        return first_line[-1] if first_line.endswith((",", ";")) else "\t"
    return max("\t;,| ", key=score)


def read_rows(text: str, separator: str, strict: bool = True) -> Iterator[Row]:
    """Yield the rows; a blank line has no cells. `strict` checks quotes and shows progress."""
    csv.field_size_limit(2**30)
    lines = io.StringIO(text, newline=None).readlines()
    if separator == " ":
        lines = [line.replace("\t", " ").strip() + "\n" for line in lines]
    tracked = console.track(lines, "reading line", len(lines)) if strict else lines
    reader = csv.reader(tracked, delimiter=separator, skipinitialspace=True)
    last = 0
    for cells in reader:
        first, last = last + 1, reader.line_num  # A quoted value can span several lines.
        if strict and last > first:
            _check_quotes(lines[first - 1 : last], cells, separator, first)
        yield first, [cell.strip() for cell in cells] if lines[first - 1].strip(" \n") else []


def _check_quotes(lines: list[str], cells: list[str], separator: str, row: int) -> None:
    """Check that a row of several lines is not due to an unclosed quote, which would hide rows."""
    error = ValueError(f'a quote opens in row {row} and runs over other rows. Double it: ""')
    try:
        list(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        raise error from None
    for cell in cells:
        later_lines = [line for line in cell.split("\n")[1:] if line]
        look_like_rows = [line.count(separator) == len(cells) - 1 for line in later_lines[:-1]]
        hides_tab = separator == "\t" and later_lines and "\t" in cell
        if hides_tab or (len(look_like_rows) > 4 and all(look_like_rows)):
            raise error
