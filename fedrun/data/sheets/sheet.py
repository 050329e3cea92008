"""A file of rows and named columns, as people really save it."""

import codecs
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa

from fedrun.data import files
from fedrun.errors import UsageError, nearest
from fedrun.support import console

MOST_BYTES = 1e9
_BLOCK = 20_000  # rows held as Python objects at a time


@dataclass(frozen=True, eq=False)
class Sheet:
    path: Path
    table: pa.Table
    rows: np.ndarray  # each row's number in the file, for messages
    separator: str = ""

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, column: str, row: int | None = None) -> str:
        at = "" if row is None else f", row {self.rows[row]}"
        return f"{self.path}{at}, column '{column}'"

    def find(self, name: str, key: str) -> str:
        """The column of that name, whatever its letter case and stray spaces."""
        names = self.table.column_names
        matches = [name] if name in names else [n for n in names if folded(n) == folded(name)]
        if len(matches) != 1:
            raise UsageError(
                f"{self.path} has {'several columns like' if matches else 'no column'} '{name}'."
                f"{nearest(name, names)} Set {key} to one of: {', '.join(names[:60])}."
            )
        return str(matches[0])

    def filter(self, keep: np.ndarray) -> "Sheet":
        return Sheet(self.path, self.table.filter(keep), self.rows[keep], self.separator)


def folded(name: str) -> str:
    return " ".join(name.casefold().split())


def read_sheet(path: Path, label: str) -> Sheet:
    """`label` names a column, which tells the header from a title above it."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Give a CSV, TSV, Parquet or JSON Lines file.")
    with files.reading(path, "a table", pa.ArrowException, csv.Error, ElementTree.ParseError):
        with path.open("rb") as file:
            start = file.read(4)
        if start == b"PAR1":
            sheet = _parquet(path)
        elif start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0") or start[:2] == b"\x1f\x8b":
            raise ValueError("it is a workbook or an archive. Save or unpack it as CSV")
        elif path.suffix.lower() == ".xml":
            sheet = _from_records(path, _questions(path))
        else:
            text = _decoded(path)
            is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or text[:2] == '{"'
            sheet = _from_records(path, _json_lines(text)) if is_json else _csv(path, text, label)
    if not len(sheet):
        raise UsageError(f"{path} has no rows of data.")
    return sheet


def _decoded(path: Path) -> str:
    content = path.read_bytes()
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or content[1:4:2] == b"\0\0":
        return content.decode("utf-16")
    with suppress(UnicodeDecodeError):
        return content.decode("utf-8-sig")
    text = content.decode("cp1252", errors="replace")
    # Nearly any bytes pass as Windows-1252. Other alphabets, and damaged UTF-8, show like this.
    if re.search(r"[À-ÿ]{4}|Ã[\x80-¿]|\ufffd|^ï»¿", text):
        raise ValueError("it is not in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8")
    return text


def _parquet(path: Path) -> Sheet:
    import pyarrow.parquet as pq

    table = pq.read_table(path)
    names = [name.strip() for name in table.column_names]
    return Sheet(path, table.rename_columns(names), np.arange(len(table)) + 1)


def _csv(path: Path, text: str, label: str) -> Sheet:
    csv.field_size_limit(2**30)
    separator, header_row = _layout(text, label)
    records = islice(_records(text, separator, strict=True), header_row, None)
    names = [name.strip() for name in next(records, (0, []))[1]]
    names = [name or f"Unnamed: {number}" for number, name in enumerate(names)]
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} columns are called '{name}'. Rename them")

    blocks, numbers = [], []
    header = [name for name in names if not name.startswith("Unnamed: ")]
    with console.progress(f"reading {path.name}, line", text.count("\n")) as show:
        while block := list(islice(records, _BLOCK)):
            kept = []
            for number, cells in block:
                if [cell for cell in cells if cell] == header:  # files that were joined
                    continue
                if any(cells[len(names) :]) or len(cells) < len(header):
                    raise ValueError(
                        f"row {number} has {len(cells)} values, and the header has {len(names)}. "
                        f"Remove that row, or quote the values that hold '{separator}'"
                    )
                numbers.append(number)
                kept.append((cells + [""] * len(names))[: len(names)])
            if kept:
                blocks.append(pa.table([*map(pa.array, zip(*kept, strict=True))], names))
            show(block[-1][0], "")
    table = pa.concat_tables(blocks) if blocks else pa.table({})
    return Sheet(path, table, np.array(numbers), separator)


def _records(text: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with its line number and its stripped cells."""
    lines = io.StringIO(text, newline=None).readlines()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    last = 0
    for cells in reader:
        first, last = last + 1, reader.line_num
        if strict and last > first:
            _refuse_swallowed_rows(lines[first - 1 : last], cells, separator, first)
        cells = [cell.strip() for cell in cells]
        if any(cells):
            yield first, cells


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
        if (separator == "\t" and inner and "\t" in cell) or (
            len(like_rows) > 4 and all(like_rows)
        ):
            raise stray


def _layout(text: str, label: str) -> tuple[str, int]:
    """The separator, and the header's place among the rows that are not empty."""
    best = (False, False, 0), ",", 0
    for separator in ",\t;|":
        rows = [cells for _, cells in islice(_records(text[:200_000], separator, False), 60)]
        filled = [sum(map(bool, cells)) for cells in rows]
        width = max(Counter(filled).items(), key=lambda item: item[::-1], default=(0, 0))[0]
        wide = [row for row, count in enumerate(filled) if count >= max(2, width - 1)]
        named = [row for row in wide if folded(label) in map(folded, rows[row])]
        if wide:
            header = (named or wide)[0]
            regular = sum(len(cells) == len(rows[header]) for cells in rows[header:])
            score = bool(named), width > 1, regular
            best = max(best, (score, separator, header), key=lambda option: option[0])
    return best[1:]


def _json_lines(text: str) -> Iterator[tuple[int, Any]]:
    if text.lstrip().startswith("["):
        yield from enumerate(json.loads(text), 1)
        return
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"row {number} is not JSON ({error.msg})") from None


def _questions(path: Path) -> Iterator[tuple[int, Any]]:
    """The questions of a Stack Exchange dump's Posts.xml."""
    import html

    for number, (_, post) in enumerate(ElementTree.iterparse(path), 1):
        if post.get("PostTypeId") == "1":
            record = {name: post.get(name) for name in ("Title", "Tags", "OwnerUserId")}
            body = html.unescape(re.sub(r"<[^>]*>", " ", post.get("Body", "")))
            yield number, {**record, "Body": body}
        post.clear()


def _from_records(path: Path, records: Iterable[tuple[int, Any]]) -> Sheet:
    """Every value becomes text, as in a CSV file, since one key may hold several types."""
    numbers: list[int] = []
    columns: dict[str, list[str]] = {}
    for number, record in records:
        if not isinstance(record, dict):
            raise ValueError(f"row {number} is not an object with named values")
        for name, value in record.items():
            column = columns.setdefault(name.strip(), [])
            column += [""] * (len(numbers) - len(column))
            plain = value.strip() if isinstance(value, str) else json.dumps(value)
            column.append("" if value is None else plain)
        if record:
            numbers.append(number)
    padded = {name: _pad(column, len(numbers)) for name, column in columns.items()}
    return Sheet(path, pa.table(padded), np.array(numbers))


def _pad(column: Sequence[str], length: int) -> list[str]:
    return [*column, *[""] * (length - len(column))]
