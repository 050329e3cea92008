"""Read the rows of a workbook from Excel or LibreOffice."""

import io
import re
from typing import Any

from fedrun.data.sheets.grid import SAMPLE_ROWS, Row, TableFinder
from fedrun.data.sheets.sheet import value_to_text
from fedrun.errors import UsageError

SUFFIXES = {".ods", ".xls", ".xlsb", ".xlsm", ".xlsx"}


def read_workbook(content: bytes, finder: TableFinder, sheet_name: str | None) -> list[Row]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        if sheet_name is not None and sheet_name not in book.sheet_names:
            raise ValueError(f"data.sheet must be one of: {', '.join(book.sheet_names)}")
        names = book.sheet_names if sheet_name is None else [sheet_name]
        all_sheets = {name: _worksheet_rows(book.get_sheet_by_name(name)) for name in names}
    except CalamineError as error:
        raise ValueError(error) from None
    sheets = {name: rows for name, rows in all_sheets.items() if rows}
    with_header = []
    for name, rows in sheets.items():
        if finder.find_header([cells for _, cells in rows if any(cells)][:SAMPLE_ROWS]) is not None:
            with_header.append(name)
    first, *others = with_header or list(sheets) or [""]
    if others:
        message = f"{finder.path} has the sheets {', '.join(sheets)}. Choose one with data.sheet."
        raise UsageError(message, {"data.sheet": first})
    if len(sheets) > 1:
        finder.findings.warn(f"{finder.path}: of its {len(sheets)} sheets, '{first}' is read.")
    return sheets.get(first, [])


def _worksheet_rows(sheet: Any) -> list[Row]:
    first_row = sheet.start[0] + 1 if sheet.start else 1
    rows = [list(map(_cell_to_text, row)) for row in sheet.to_python()]
    return list(enumerate(rows, first_row)) if any(map(any, rows)) else []


def _cell_to_text(value: Any) -> str:
    if not isinstance(value, float):
        return value_to_text(value)
    text = repr(value).removesuffix(".0")
    # The float 1.234 is written as 1.2340, so that the point cannot be read as grouping thousands.
    return text + "0" if re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text) else text
