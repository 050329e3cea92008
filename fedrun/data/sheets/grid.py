"""Finds the table in a file's rows of cells: which row is the header, and where the data begins."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice, zip_longest
from pathlib import Path
from statistics import multimode
from typing import Any

import numpy as np
import pyarrow as pa

from fedrun.config.schema import Data
from fedrun.data.sheets.findings import Findings
from fedrun.data.sheets.sheet import MISSING_NUMBER, Origin, Sheet, normalise_name, setting_as_list

Row = tuple[int, list[str]]  # the row's number in the file, and its stripped cells

SAMPLE_ROWS = 60  # The layout is decided from this many rows at the top.
_BLOCK_CELLS = 2_000_000  # About this many cells are held as Python objects at a time.
_NUMBER = re.compile(r"[-+]?[\d.,]*\d\.?([eE][-+]?\d+)?")


class TableFinder:
    """Turns the rows of one delimited file or workbook into a `Sheet`, without titles and notes."""

    def __init__(self, path: Path, config: Data, findings: Findings) -> None:
        self.path, self.config, self.findings = path, config, findings
        names = [*setting_as_list(config.client), *setting_as_list(config.text)]
        names.append(config.label or "label")
        if config.task == "next_token":
            names += ["text", *setting_as_list(config.prompt or config.messages)]
        self._expected_names = set(map(normalise_name, names))
        for setting in (config.event, config.group, config.time, config.split, config.exclude):
            names += [] if isinstance(setting, bool) else setting_as_list(setting)
        self._names_with_roles = set(map(normalise_name, names))

    def is_expected_name(self, cell: str) -> bool:
        return normalise_name(cell) in self._expected_names and not _NUMBER.fullmatch(cell)

    def find_header(self, sample: list[list[str]]) -> int | None:
        """Return the index of the first full row that names the label, client or text column."""
        for row in find_full_rows(sample):
            for column, cell in enumerate(sample[row]):
                if self.is_expected_name(cell) and _header_votes(sample[row], sample)[column] >= 0:
                    return row
        return None

    def build_sheet(self, all_rows: Iterator[Row], separator: str = "") -> Sheet:
        empty_rows: list[Row] = []
        rows = _skip_empty_rows(all_rows, empty_rows)
        sample = list(islice(rows, SAMPLE_ROWS))
        if not sample:
            return Sheet.from_columns(Origin(self.path), [], [])
        start, header, names = self._find_layout([cells for _, cells in sample])
        above = sample[: start - 1 if header else start]
        if skipped := [line for line, cells in above if sum(map(bool, cells)) > 1]:
            message = f"{self.path}: row {skipped[0]} stands above the table, and is left out."
            self.findings.warn(message)
        lines, blocks = [], []
        body = _data_rows(chain(sample[start:], rows), header, len(names), separator)
        while block := list(islice(body, _BLOCK_CELLS // len(names) + 1000)):
            lines += [line for line, _ in block]
            block_columns = zip(*(cells for _, cells in block), strict=True)
            blocks.append([pa.array(column) for column in block_columns])
        arrays = map(pa.chunked_array, zip(*blocks, strict=True))
        columns = self._rename_repeats(zip(names, arrays, strict=False))
        top = sample[start - 1][0] if start else 0
        # A blank line is a row only within a table of one column, where it is an empty cell.
        blanks_end = max(lines, default=0) if len(names) == 1 else 0
        empty = [line for line, cells in empty_rows if line > top and (cells or line < blanks_end)]
        origin = Origin(self.path, separator, tuple(empty))
        return Sheet.from_columns(origin, columns.items(), lines)

    def _rename_repeats(self, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        """Drop exact copies of a column. If two columns only share a name, add .1 to the second."""
        columns: dict[str, Any] = {}
        for name, column in pairs:
            if name not in columns:
                columns[name] = column
            elif column.equals(columns[name]):
                self.findings.warn(f"{self.path} has the column '{name}' twice; one is read.")
            elif normalise_name(name) in self._names_with_roles:
                raise ValueError(f"several columns are called '{name}'. Rename them")
            else:
                free = next(f"{name}.{n}" for n in count(1) if f"{name}.{n}" not in columns)
                self.findings.warn(f"{self.path}: a further column '{name}' is read as '{free}'.")
                columns[free] = column
        return columns

    def _find_layout(self, sample: list[list[str]]) -> tuple[int, list[str], list[str]]:
        """Return the index of the first data row, the header's cells (if any), and column names."""
        user_names = setting_as_list(self.config.columns)
        header_row = self.find_header(sample)
        top = min(find_full_rows(sample), default=0) if header_row is None else header_row
        header, below = sample[top], sample[top + 1 :]
        has_header = self.config.header
        if has_header == "auto":
            has_header = header_row is not None or _looks_like_header(header, below)
            if not has_header and not user_names:
                self.findings.problem(
                    f"{self.path} seems to have no header: its first row, "
                    f"{', '.join(header[:5])[:60]}…, is like the others. With data.header=false "
                    "the columns are c1, c2, …, or data.columns. If it is a header, set "
                    "data.header=true.",
                    header=False,
                )
        if has_header:
            start = top + 1
            header = ["", *header] if _has_row_names(header, below) else header
            names = [name or f"Unnamed: {index}" for index, name in enumerate(header)]
        else:
            widths = [len(cells) for cells in sample]
            width = max(multimode(widths))
            candidates = range(widths.index(width), top)
            start = next((row for row in candidates if not self._is_title(sample[row])), top)
            while not any(cells[width - 1] for cells in sample if len(cells) >= width):
                width -= 1  # Every row ends with a separator.
            header, names = [], [f"c{index + 1}" for index in range(width)]
        if user_names and len(user_names) != len(names):
            named = len(user_names)
            raise ValueError(f"it has {len(names)} columns, and data.columns names {named}")
        return start, header, user_names or names

    def _is_title(self, cells: list[str]) -> bool:
        """Return whether a row is a title: one value, and not a number unless data.verbatim."""
        first, *others = filter(None, cells)
        return not others and (self.config.verbatim or not _NUMBER.fullmatch(first))


def _skip_empty_rows(rows: Iterable[Row], empty_rows: list[Row]) -> Iterator[Row]:
    for row in rows:
        if any(row[1]):
            yield row
        else:
            empty_rows.append(row)


def find_full_rows(sample: list[list[str]]) -> list[int]:
    """Return the indices of the rows that have about the usual number of values, unlike titles."""
    counts = [sum(map(bool, cells)) for cells in sample]
    usual = max(multimode(counts), default=0)
    return [row for row, filled in enumerate(counts) if filled >= max(2, usual - 1)]


def _header_votes(row: list[str], sample: list[list[str]]) -> list[int]:
    """Score each cell: 1 if it looks like a column name, -1 if it looks like data, 0 if unsure."""
    votes = []
    other_rows = [other for other in sample if other != row]
    for cell, *column in zip_longest(row, *other_rows, fillvalue=""):
        values = [value for value in column if value.lower() not in MISSING_NUMBER]
        if cell.lower() in MISSING_NUMBER:
            votes.append(0)
        elif 2 * sum(bool(_NUMBER.fullmatch(value)) for value in values) > len(values):
            votes.append(-1 if _NUMBER.fullmatch(cell) else 1)
        elif cell in values:
            votes.append(-1)
        else:  # A new text stands out only in a column whose texts repeat.
            votes.append(1 if 2 * len(set(values)) <= len(values) else 0)
    return votes


def _looks_like_header(row: list[str], below: list[list[str]]) -> bool:
    integers = [int(cell) for cell in row if cell.isdecimal()]
    steps = set(np.diff(integers).tolist())
    # Evenly rising integers are names too: pandas writes 0, 1, 2, and other tables have years.
    is_series = len(steps) == 1 and min(steps) > 0 and len(integers) >= max(2, len(row) - 2)
    if is_series and (len(integers) > 2 or row == ["0", "1"]) and row not in below:
        return True
    return sum(_header_votes(row, below)) >= 0


def _has_row_names(header: list[str], below: list[list[str]]) -> bool:
    """Return whether each row starts with a name for which the header has no cell, as in R."""
    row_names = {cells[0] for cells in below if not re.fullmatch(r"-?\d*[.,]\d+", cells[0])}
    are_longer = all(len(cells) == len(header) + 1 and cells[-1] for cells in below)
    return are_longer and len(row_names) == len(below) > 1


def _data_rows(rows: Iterable[Row], header: list[str], width: int, separator: str) -> Iterator[Row]:
    """Yield the rows with `width` cells each. Raise if a row has too many or too few values."""
    names = [name for name in header if name]
    for line, cells in rows:
        # Where files were concatenated, the header is repeated, perhaps after a byte-order mark.
        if names and names[-1] in cells and [c.strip('\ufeff"') for c in cells if c] == names:
            continue
        if any(cells[width:]) or len(cells) < (len(names) or width):
            advice = f", or quote the values that hold {separator!r}" if separator else ""
            mismatch = f"row {line} has {len(cells)} values, and the table has {width} columns"
            raise ValueError(f"{mismatch}. Remove that row{advice}")
        yield line, cells if len(cells) == width else (cells + [""] * width)[:width]
