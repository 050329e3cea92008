"""Excel's and OpenDocument's workbooks."""

import io
import re
from collections.abc import Iterator
from typing import Any

from fedrun.data.sheets.grid import SAMPLE, Grid, Row
from fedrun.data.sheets.sheet import spelled
from fedrun.errors import UsageError


def rows(content: bytes, grid: Grid, chosen: str | None) -> Iterator[Row]:
    """Of the chosen sheet, or of the only one that can be meant."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        if chosen is not None and chosen not in book.sheet_names:
            raise ValueError(f"data.sheet must be one of: {', '.join(book.sheet_names)}")
        names = book.sheet_names if chosen is None else [chosen]
        sheets = {name: own for name in names if (own := _rows(book.get_sheet_by_name(name)))}
    except CalamineError as error:
        raise ValueError(error) from None
    named = [
        name
        for name, own in sheets.items()
        if grid.named_row([cells for _, cells in own if any(cells)][:SAMPLE]) is not None
    ]
    first, *others = named or list(sheets) or [""]
    if others:
        raise UsageError(
            f"{grid.path} has the sheets {', '.join(sheets)}. Choose one with data.sheet.",
            {"data.sheet": first},
        )
    if len(sheets) > 1:
        grid.findings.warn(f"{grid.path}: of its {len(sheets)} sheets, '{first}' is read.")
    return iter(sheets.get(first, []))


def _rows(sheet: Any) -> list[Row]:
    top = sheet.start[0] + 1 if sheet.start else 1
    rows = [[_cell(value) for value in row] for row in sheet.to_python()]
    return list(enumerate(rows, top)) if any(map(any, rows)) else []


def _cell(value: Any) -> str:
    if not isinstance(value, float):
        return spelled(value)
    text = repr(value).removesuffix(".0")
    # A stored 1.234 is certain, and with another digit nothing can take it for thousands.
    return text + "0" if re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text) else text
