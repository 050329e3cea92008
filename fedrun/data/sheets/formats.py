"""From the files that data.path names to one sheet."""

import csv
import io
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedrun.config.schema import Data
from fedrun.data.io import files
from fedrun.data.sheets import delimited, records, workbook
from fedrun.data.sheets.findings import Findings
from fedrun.data.sheets.grid import Grid
from fedrun.data.sheets.sheet import Origin, Sheet, among, as_text, folded, names_in
from fedrun.errors import UsageError

_JSON = {".json", ".jsonl", ".ndjson"}
_WORKBOOKS = {".ods", ".xls", ".xlsb", ".xlsm", ".xlsx"}
SUFFIXES = {".csv", ".dat", ".data", ".parquet", ".tab", ".tsv", ".txt", *_JSON, *_WORKBOOKS}
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


def read_sheet(paths: list[Path], config: Data, findings: Findings) -> Sheet:
    """`findings` may hold problems afterwards that did not stop the reading."""
    errors = pa.ArrowException, csv.Error, ElementTree.ParseError, LookupError
    sheets = []
    for path in paths:
        with findings.gathering(), files.reading(path, "a table", *errors):
            sheet = _read(path, config, findings)
            if not len(sheet):
                raise UsageError(f"{path} has no rows of data.")
            sheets.append(replace(sheet, findings=findings))
    if len(sheets) < len(paths):
        findings.refuse_if_any()
    sheet = sheets[0] if len(sheets) == 1 else _joined(sheets, config)
    return _blanked(sheet, names_in(config.missing_values)) if config.missing_values else sheet


def _read(path: Path, config: Data, findings: Findings) -> Sheet:
    name, content = files.unpacked_content(path)
    suffix = name.suffix.lower()
    if content.startswith(b"PAR1"):
        return _parquet(path, content)
    if suffix == ".xml":
        return records.questions(path, content)
    grid = Grid(path, config, findings)
    if suffix in _WORKBOOKS:
        return grid.sheet(workbook.rows(content, grid, config.sheet))
    text = _decoded(content, config.encoding, path, findings)
    if suffix in _JSON or text.startswith('{"'):
        return records.from_json(path, text)
    separator = delimited.separator_of(text, grid)
    return grid.sheet(delimited.rows(text, separator), separator)


def detected_encoding(content: bytes) -> str | None:
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    return found["encoding"]


def _decoded(content: bytes, given: str | None, path: Path, findings: Findings) -> str:
    encoding = given or detected_encoding(content)
    if encoding is None:
        raise ValueError("it is not text. Give a workbook or an archive its usual suffix")
    try:
        text = content.decode(encoding)
    except UnicodeError as error:
        raise ValueError(f"{error}. Name its encoding with data.encoding") from None
    if not given and not encoding.lower().startswith("utf") and not text.isascii():
        at = next(at for at, letter in enumerate(text) if not letter.isascii())
        findings.warn(
            f"{path} is read as {encoding}, which gives {text[max(0, at - 10) : at + 15]!r}. "
            "If that is garbled, set data.encoding."
        )
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")  # as in files that were joined


def _parquet(path: Path, content: bytes) -> Sheet:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(io.BytesIO(content)).read().flatten()
    columns = zip(map(str.strip, table.column_names), table.columns, strict=True)
    return Sheet.of_file(Origin(path), columns, np.arange(len(table)) + 1)


def _joined(sheets: list[Sheet], config: Data) -> Sheet:
    """Columns are matched by name. One that a file lacks is missing in its rows."""
    first = sheets[0]
    names = {folded(name): name for sheet in reversed(sheets) for name in sheet.columns}
    order = dict.fromkeys(folded(name) for sheet in sheets for name in sheet.columns)
    parts: dict[str, list[Any]] = {key: [] for key in order}
    for sheet in sheets:
        own = {folded(name): column for name, column in sheet.columns.items()}
        if len(own) < len(sheet.columns):
            [(twice, _)] = Counter(map(folded, sheet.columns)).most_common(1)
            raise UsageError(f"{sheet.title} has several columns like '{twice}'. Rename them.")
        if lacking := [names[key] for key in order if key not in own]:
            text = f"{sheet.title} lacks the columns {', '.join(lacking[:10])} of other files."
            is_by_place = config.header is False or "c1" in order
            (first.findings.problem if is_by_place else first.findings.warn)(text)
        for key in order:
            parts[key].append(own.get(key, pa.nulls(len(sheet))))
    return Sheet(
        {names[key]: _concatenated(own) for key, own in parts.items()},
        np.concatenate([sheet.lines for sheet in sheets]),
        [sheet.origins[0] for sheet in sheets],
        np.repeat(np.arange(len(sheets)), [len(sheet) for sheet in sheets]),
        first.findings,
    )


def _concatenated(parts: list[Any]) -> Any:
    is_alike = len({part.type for part in parts}) == 1
    tables = [pa.table({"": part if is_alike else as_text(part)}) for part in parts]
    return pa.concat_tables(tables)[""]


def _blanked(sheet: Sheet, codes: list[str]) -> Sheet:
    words = [code.lower() + end for code in codes for end in ("", ".0")]
    columns = dict(sheet.columns)
    for name, column in columns.items():
        if (is_code := among(sheet.text(name), words)).any():
            columns[name] = pc.if_else(is_code, pa.scalar(None, column.type), column)
    return replace(sheet, columns=columns)
