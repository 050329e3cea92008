"""Reads table files of any supported format, and joins them into one `Sheet`."""

import codecs
import csv
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import chardet
import numpy as np
import pyarrow as pa

from fedrun.config.schema import Data
from fedrun.data.io import files
from fedrun.data.io.other_programs import refuse_if_foreign
from fedrun.data.sheets import delimited, records, typed_files, workbooks
from fedrun.data.sheets.findings import Findings
from fedrun.data.sheets.grid import TableFinder
from fedrun.data.sheets.sheet import Sheet, as_text, normalise_name
from fedrun.errors import UsageError

_JSON = {".json", ".jsonl", ".ndjson"}
SUFFIXES = {".arff", ".csv", ".dat", ".data", ".parquet", ".tab", ".tsv", ".txt"}
SUFFIXES |= _JSON | workbooks.SUFFIXES
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


def read_sheet(paths: list[Path], config: Data) -> Sheet:
    """Read the files as one sheet. Problems that do not stop the reading stay in its `findings`."""
    findings = Findings()
    errors = pa.ArrowException, csv.Error, ElementTree.ParseError, LookupError
    sheets = []
    for path in paths:
        with findings.collect_errors(), files.reading(path, "a table", *errors):
            sheet = _read_file(path, config, findings)
            if not len(sheet):
                raise UsageError(f"{path} has no rows of data.")
            sheets.append(replace(sheet, findings=findings))
    if len(sheets) < len(paths):
        findings.raise_if_problems()
    sheet = sheets[0] if len(sheets) == 1 else _join_sheets(sheets, config)
    return sheet.without_codes(config.missing_values) if config.missing_values else sheet


def _read_file(path: Path, config: Data, findings: Findings) -> Sheet:
    refuse_if_foreign(path)
    name, content = files.read_decompressed(path)
    suffix = name.suffix.lower()
    if content.startswith(b"PAR1"):
        return typed_files.read_parquet(path, content)
    if suffix == ".xml":
        return records.build_sheet(path, records.parse_stack_exchange_questions(content))
    finder = TableFinder(path, config, findings)
    if suffix in workbooks.SUFFIXES:
        return finder.build_sheet(iter(workbooks.read_workbook(content, finder, config.sheet)))
    text = _decode(content, config.encoding, path, findings)
    if suffix in _JSON or text.startswith('{"'):
        return records.build_sheet(path, records.parse_json(text))
    if suffix == ".arff":
        return typed_files.read_arff(path, text)
    return delimited.read_delimited(text, finder)


def detect_encoding(content: bytes) -> str | None:
    result = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    return result["encoding"]


def _decode(content: bytes, user_encoding: str | None, path: Path, findings: Findings) -> str:
    encoding = user_encoding or detect_encoding(content)
    if encoding is None:
        raise ValueError("it is not text. Give a workbook or an archive its usual suffix")
    try:  # Unlike utf-8, the codec utf-8-sig also accepts a byte-order mark.
        text = content.decode("utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding)
    except UnicodeError as error:
        raise ValueError(f"{error}. Name its encoding with data.encoding") from None
    if not user_encoding and not encoding.lower().startswith("utf") and not text.isascii():
        index = next(index for index, letter in enumerate(text) if not letter.isascii())
        findings.warn(
            f"{path} is read as {encoding}, which gives {text[max(0, index - 10) : index + 15]!r}. "
            "If that is garbled, set data.encoding."
        )
    return text


def _join_sheets(sheets: list[Sheet], config: Data) -> Sheet:
    """Stack the sheets, matching columns by name. A column that a file lacks gets empty cells."""
    findings = sheets[0].findings
    # The first file that has a column decides how its name is spelled.
    names = {normalise_name(name): name for sheet in reversed(sheets) for name in sheet.columns}
    keys = [normalise_name(name) for sheet in sheets for name in sheet.columns]
    parts: dict[str, list[Any]] = {key: [] for key in keys}
    for sheet in sheets:
        columns = {normalise_name(name): column for name, column in sheet.columns.items()}
        if len(columns) < len(sheet.columns):
            [(repeated, _)] = Counter(map(normalise_name, sheet.columns)).most_common(1)
            raise UsageError(f"{sheet.title} has several columns like '{repeated}'. Rename them.")
        if absent := [names[key] for key in parts if key not in columns]:
            is_by_position = config.header is False or "c1" in parts
            report = findings.problem if is_by_position else findings.warn
            report(f"{sheet.title} lacks the columns {', '.join(absent[:10])} of other files.")
        for key, arrays in parts.items():
            arrays.append(columns.get(key, pa.nulls(len(sheet))))
    joined = {names[key]: _concatenate(arrays) for key, arrays in parts.items()}
    lines = np.concatenate([sheet.lines for sheet in sheets])
    origin_of_row = np.repeat(np.arange(len(sheets)), [len(sheet) for sheet in sheets])
    return Sheet(joined, lines, [sheet.origins[0] for sheet in sheets], origin_of_row, findings)


def _concatenate(arrays: list[Any]) -> Any:
    """Concatenate Arrow arrays. If their types differ, all of them are converted to text."""
    if len({array.type for array in arrays}) > 1:
        arrays = [as_text(array) for array in arrays]
    return pa.concat_tables([pa.table({"": array}) for array in arrays])[""]
