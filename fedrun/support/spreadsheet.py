"""Write CSV in which a spreadsheet cannot take a user's text for a formula."""

import csv
import io
import re
from collections.abc import Iterable

_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NUMBER = re.compile(r"-[\d.]+([eE][-+]?\d+)?")


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    """Return the rows as CSV. Text that looks like a formula gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_escape, row) for row in rows)
    return text.getvalue()


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that `as_csv` may have put before a cell's text."""
    return cell[1:] if cell[:1] == "'" and _escape(cell[1:]) == cell else cell


def _escape(cell: object) -> object:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
