"""From rows of cells to a sheet: which row names the columns, and where the data begins."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedrun.config.schema import Data
from fedrun.data.sheets.findings import Findings
from fedrun.data.sheets.sheet import NO_NUMBER, Origin, Sheet, folded, names_in

Row = tuple[int, list[str]]  # its number in the file, and its stripped cells

SAMPLE = 60  # rows that decide the layout
_BLOCK = 2_000_000  # cells held as Python objects at a time
_NUMBER = re.compile(r"[-+]?[\d.,]*\d\.?([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Grid:
    path: Path
    config: Data
    findings: Findings

    @cached_property
    def _wanted(self) -> set[str]:
        config = self.config
        names = [config.label or "label", *names_in(config.client), *names_in(config.text)]
        names += ["text"] * (config.task == "next_token")
        return set(map(folded, names))

    def is_wanted(self, cell: str) -> bool:
        return folded(cell) in self._wanted and not _NUMBER.fullmatch(cell)

    def named_row(self, sample: list[list[str]]) -> int | None:
        """The first full row that names a column which the settings ask for."""
        for at in full_rows(sample):
            for place, cell in enumerate(sample[at]):
                if self.is_wanted(cell) and _votes(sample[at], sample)[place] >= 0:
                    return at
        return None

    def sheet(self, all_rows: Iterator[Row], separator: str = "") -> Sheet:
        empty: list[Row] = []
        rows = _filled(all_rows, empty)
        sample = list(islice(rows, SAMPLE))
        if not sample:
            return Sheet.of_file(Origin(self.path), [], [])
        start, header, names = self._layout([cells for _, cells in sample])
        above = sample[: start - bool(header)]
        if skipped := [line for line, cells in above if sum(map(bool, cells)) > 1]:
            self.findings.warn(
                f"{self.path}: row {skipped[0]} stands above the table, and is left out."
            )
        lines, blocks = [], []
        body = _fitted(chain(sample[start:], rows), header, len(names), separator)
        while block := list(islice(body, _BLOCK // len(names) + 1000)):
            lines += [line for line, _ in block]
            blocks.append([*map(pa.array, zip(*(cells for _, cells in block), strict=True))])
        columns = map(pa.chunked_array, zip(*blocks, strict=True))
        top, bottom = sample[start - 1][0] if start else 0, max(lines, default=0)
        # A blank line is a row only within a table of one column, where it is an empty cell.
        empty_rows = tuple(
            line
            for line, cells in empty
            if line > top and (cells or (len(names) == 1 and line < bottom))
        )
        origin = Origin(self.path, separator, empty_rows)
        return Sheet.of_file(origin, zip(names, columns, strict=False), lines)

    def _layout(self, sample: list[list[str]]) -> tuple[int, list[str], list[str]]:
        """The place of the first row of data, the header's cells if any, and the names."""
        given, has_header = names_in(self.config.columns), self.config.header
        named = self.named_row(sample)
        at = next(iter(full_rows(sample)), 0) if named is None else named
        header, below = sample[at], sample[at + 1 :]
        if has_header == "auto":
            has_header = named is not None or _looks_like_names(header, below)
            if not has_header and not given:
                self.findings.problem(
                    f"{self.path} seems to have no header: its first row, "
                    f"{', '.join(header[:5])[:60]}…, is like the others. With data.header=false "
                    "the columns are c1, c2, …, or data.columns. If it is a header, set "
                    "data.header=true.",
                    header=False,
                )
        if has_header:
            header = [""] * _has_row_names(header, below) + header
            start, names = at + 1, [name or f"Unnamed: {n}" for n, name in enumerate(header)]
        else:
            width = _usual(map(len, sample))
            start = next(n for n, cells in enumerate(sample) if len(cells) == width)
            start = next((n for n in range(start, at) if not self._is_title(sample[n])), at)
            while not any(cells[width - 1] for cells in sample if len(cells) >= width):
                width -= 1  # a separator at the end of every row
            header, names = [], [f"c{n + 1}" for n in range(width)]
        if given and len(given) != len(names):
            raise ValueError(f"it has {len(names)} columns, and data.columns names {len(given)}")
        return start, header, given or names

    def _is_title(self, cells: list[str]) -> bool:
        """One value alone is a title, unless it is a number: then its row has gaps."""
        first, *others = filter(None, cells)
        return not others and (self.config.verbatim or not _NUMBER.fullmatch(first))


def _filled(rows: Iterable[Row], empty: list[Row]) -> Iterator[Row]:
    """The rows that hold anything. The others are added to `empty`."""
    for row in rows:
        if any(row[1]):
            yield row
        else:
            empty.append(row)


def full_rows(sample: list[list[str]]) -> list[int]:
    """As opposed to titles and notes."""
    filled = [sum(map(bool, cells)) for cells in sample]
    least = max(2, _usual(filled) - 1)
    return [at for at, count in enumerate(filled) if count >= least]


def _usual(counts: Iterable[int]) -> int:
    return max(Counter(counts).items(), key=lambda item: item[::-1], default=(0, 0))[0]


def _votes(row: list[str], others: list[list[str]]) -> list[int]:
    """For each cell, 1 if it is unlike its column's values, -1 if it is like them, else 0."""
    votes = []
    for cell, *column in zip_longest(row, *(own for own in others if own != row), fillvalue=""):
        values = [value for value in column if value.lower() not in NO_NUMBER]
        if cell.lower() in NO_NUMBER:
            votes.append(0)
        elif 2 * sum(bool(_NUMBER.fullmatch(value)) for value in values) > len(values):
            votes.append(-1 if _NUMBER.fullmatch(cell) else 1)
        else:
            votes.append(-1 if cell in values else int(2 * len(set(values)) <= len(values)))
    return votes


def _looks_like_names(row: list[str], below: list[list[str]]) -> bool:
    counted = [int(cell) for cell in row if cell.isdecimal()]
    steps = set(np.diff(counted).tolist())
    # pandas calls its columns 0, 1, 2, and others are years.
    is_series = len(steps) == 1 and min(steps) > 0 and len(counted) >= max(2, len(row) - 2)
    is_series &= (len(counted) > 2 or row == ["0", "1"]) and row not in below
    return is_series or sum(_votes(row, below)) >= 0


def _has_row_names(header: list[str], below: list[list[str]]) -> bool:
    """R writes a name before each row, and nothing for it in the header."""
    firsts = {cells[0] for cells in below if not re.fullmatch(r"-?\d*[.,]\d+", cells[0])}
    is_longer = all(len(cells) == len(header) + 1 and cells[-1] for cells in below)
    return is_longer and len(firsts) == len(below) > 1


def _fitted(rows: Iterable[Row], header: list[str], width: int, separator: str) -> Iterator[Row]:
    """The rows of data, all of one width."""
    names = [name for name in header if name]
    for line, cells in rows:
        if names and names[0] in cells and [cell for cell in cells if cell] == names:
            continue  # files that were joined
        if any(cells[width:]) or len(cells) < (len(names) or width):
            advice = f", or quote the values that hold {separator!r}" if separator else ""
            raise ValueError(
                f"row {line} has {len(cells)} values, and the table has {width} columns. "
                f"Remove that row{advice}"
            )
        yield line, cells if len(cells) == width else (cells + [""] * width)[:width]
