"""Reads text files whose values are separated by commas, tabs, semicolons, bars or spaces."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice

from fedrun.data.sheets.grid import SAMPLE_ROWS, Row, TableFinder, find_full_rows
from fedrun.data.sheets.sheet import Sheet
from fedrun.support import console

_UNUSUAL_SEPARATORS = ["::", "^", "~", "\x01"]
_STAND_IN = "\x1f"  # It replaces a separator of several characters, which `csv` cannot take.


def read_delimited(text: str, finder: TableFinder) -> Sheet:
    config = finder.config
    row_end, separator = config.row_end, (config.separator or "").replace("\\t", "\t")
    lines = [line.strip() for line in text[: 2**20].splitlines()[:SAMPLE_ROWS] if line.strip()]
    if len(lines) > 1 and not config.verbatim:
        # The file is read as the message suggests, so that its other problems show too.
        if not row_end and ";" not in separator:
            row_end = _ask_about_row_end(lines, finder)
        separator = separator or _ask_about_separator(lines, finder)
    if row_end:
        text = re.sub(rf"(?:{re.escape(row_end)})+[ \t]*(\r\n|\r|\n)?", "\n", text)
    separator = separator or _find_separator(text, finder)
    if len(separator) > 1:
        text, separator = text.replace(separator, _STAND_IN), _STAND_IN
    return finder.build_sheet(_read_rows(text, separator), separator)


def _ask_about_row_end(lines: list[str], finder: TableFinder) -> str:
    ending = [line for line in lines if line.endswith(";") and ";" not in line.rstrip(";")]
    if lines[0] not in ending or sum(line.count(",") > 1 for line in ending) <= 0.9 * len(lines):
        return ""
    finder.findings.problem(
        f"{finder.path} has commas between its values, and each row ends in a semicolon, which "
        "would spoil the last column. Name it as data.row_end.",
        row_end=";",
    )
    return ";"


def _ask_about_separator(lines: list[str], finder: TableFinder) -> str:
    def is_regular(separator: str) -> bool:
        counts = {line.count(separator) for line in lines[:-1]}  # The last line may be cut short.
        return len(counts) == 1 and min(counts) > 0

    separator = next(filter(is_regular, [*",;\t", *_UNUSUAL_SEPARATORS]), "")
    if separator not in _UNUSUAL_SEPARATORS:
        return ""
    finder.findings.problem(
        f"{finder.path} seems to have {separator!r} between its values, which is no usual "
        "separator. Name it as data.separator.",
        separator=separator,
    )
    return separator


def _find_separator(text: str, finder: TableFinder) -> str:
    """Prefer a separator that gives an expected column name, then one that gives equal widths."""
    start = "".join(islice(io.StringIO(text[: 2**24], newline=None), 10 * SAMPLE_ROWS))

    def score(separator: str) -> tuple[bool, bool, bool, int]:
        non_empty = (cells for _, cells in _read_rows(start, separator, strict=False) if any(cells))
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


def _read_rows(text: str, separator: str, strict: bool = True) -> Iterator[Row]:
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
