"""Reads files of records into a `Sheet`: JSON, JSON Lines, and Stack Exchange's Posts.xml."""

import html
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pyarrow as pa

from fedrun.data.sheets.sheet import Origin, Sheet, value_to_text

Record = tuple[int, Any]  # the record's number in the file, and its values by name
_CONTROL_CHARACTER = re.compile(rb"&#x0*(1?[0-8BCEFbcef]|1[9ADad]);")  # XML 1.0 forbids these.


def parse_json(text: str) -> Iterable[Record]:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise ValueError(f"row {error.lineno} is not JSON ({error.msg})") from None
        return _parse_json_lines(text)
    return enumerate(_columns_to_rows(document) if isinstance(document, dict) else document, 1)


def parse_stack_exchange_questions(content: bytes) -> Iterator[Record]:
    file = io.BytesIO(_CONTROL_CHARACTER.sub(b" ", content))
    for number, (_, post) in enumerate(ElementTree.iterparse(file), 1):
        if post.get("PostTypeId") == "1":
            record = {name: post.get(name) for name in ("Title", "Tags", "OwnerUserId")}
            record["Body"] = html.unescape(re.sub(r"<[^>]*>", " ", post.get("Body", "")))
            yield number, record
        post.clear()


def _parse_json_lines(text: str) -> Iterator[Record]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"row {number} is not JSON ({error.msg})") from None


def _columns_to_rows(document: dict[str, Any]) -> list[Any]:
    if "user_data" in document:
        raise ValueError("it is in LEAF's layout. Use data=leaf")
    if not all(isinstance(value, list | dict) for value in document.values()):
        return [document]  # The object is a single row.
    # A column is a list or, as pandas writes it, an object whose keys are the row indices.
    columns = {k: v if isinstance(v, dict) else dict(enumerate(v)) for k, v in document.items()}
    keys = dict.fromkeys(key for column in columns.values() for key in column)
    if len(columns) < 2 or any(len(column) != len(keys) for column in columns.values()):
        raise ValueError(
            f"it is one object, whose entries ({', '.join(list(document)[:5])}) are not columns of "
            "equal length. Save a list of objects, one for each row"
        )
    return [{name: column[key] for name, column in columns.items()} for key in keys]


def build_sheet(path: Path, records: Iterable[Record]) -> Sheet:
    """Build a sheet in which every value is text, because one key may hold several types."""
    lines: list[int] = []
    empty_rows: list[int] = []
    columns: dict[str, list[str]] = {}
    text_columns: set[str] = set()
    for number, record in records:
        if not isinstance(record, dict):
            raise ValueError(f"row {number} is not an object with named values")
        for name, value in record.items():
            column = columns.setdefault(name.strip(), [])
            column += [""] * (len(lines) - len(column))
            column.append(value_to_text(value))
            if value and isinstance(value, str):
                text_columns.add(name.strip())
        (lines if record else empty_rows).append(number)
    padded = (pa.array(column + [""] * (len(lines) - len(column))) for column in columns.values())
    origin = Origin(path, "", tuple(empty_rows), frozenset(columns.keys() - text_columns))
    return Sheet.from_columns(origin, zip(columns, padded, strict=True), lines)
