"""Files of named values: JSON in its usual layouts, and a Stack Exchange dump's Posts.xml."""

import html
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pyarrow as pa

from fedrun.data.sheets.sheet import Origin, Sheet, spelled

Record = tuple[int, Any]  # its number in the file, and its values by name
_CONTROL_REFERENCE = re.compile(rb"&#x0*(1?[0-8BCEFbcef]|1[9ADad]);")  # XML 1.0 forbids them.


def from_json(path: Path, text: str) -> Sheet:
    """One object per line, a list of objects, or an object of columns."""
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise ValueError(f"row {error.lineno} is not JSON ({error.msg})") from None
        return _sheet(path, _lines(text))
    return _sheet(path, enumerate(_by_row(whole) if isinstance(whole, dict) else whole, 1))


def questions(path: Path, content: bytes) -> Sheet:
    def posts() -> Iterator[Record]:
        file = io.BytesIO(_CONTROL_REFERENCE.sub(b" ", content))
        for number, (_, post) in enumerate(ElementTree.iterparse(file), 1):
            if post.get("PostTypeId") == "1":
                record = {name: post.get(name) for name in ("Title", "Tags", "OwnerUserId")}
                body = html.unescape(re.sub(r"<[^>]*>", " ", post.get("Body", "")))
                yield number, {**record, "Body": body}
            post.clear()

    return _sheet(path, posts())


def _lines(text: str) -> Iterator[Record]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"row {number} is not JSON ({error.msg})") from None


def _by_row(whole: dict[str, Any]) -> list[Any]:
    if "user_data" in whole:
        raise ValueError("it is in LEAF's layout. Use data=leaf")
    if not all(isinstance(own, list | dict) for own in whole.values()):
        return [whole]
    # pandas keys each column's values by the row's index.
    columns = {k: v if isinstance(v, dict) else dict(enumerate(v)) for k, v in whole.items()}
    keys = dict.fromkeys(key for column in columns.values() for key in column)
    if len(columns) < 2 or any(len(column) != len(keys) for column in columns.values()):
        raise ValueError(
            f"it is one object, of {', '.join(list(whole)[:5])}, and those are no columns of one "
            "length. Save a list of objects, one for each row"
        )
    return [{name: column[key] for name, column in columns.items()} for key in keys]


def _sheet(path: Path, records: Iterable[Record]) -> Sheet:
    """Every value becomes text, as in a CSV file, since one key may hold several types."""
    numbers: list[int] = []
    empty_rows: list[int] = []
    columns: dict[str, list[str]] = {}
    with_text: set[str] = set()
    for number, record in records:
        if not isinstance(record, dict):
            raise ValueError(f"row {number} is not an object with named values")
        for name, value in record.items():
            column = columns.setdefault(name.strip(), [])
            column += [""] * (len(numbers) - len(column))
            column.append(spelled(value))
            if value and isinstance(value, str):
                with_text.add(name.strip())
        (numbers if record else empty_rows).append(number)
    padded = (pa.array(own + [""] * (len(numbers) - len(own))) for own in columns.values())
    origin = Origin(path, "", tuple(empty_rows), frozenset(columns.keys() - with_text))
    return Sheet.of_file(origin, zip(columns, padded, strict=True), numbers)
