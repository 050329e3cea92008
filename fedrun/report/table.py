"""A table of texts, before it is laid out in any format."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from fedrun.support.console import printable


class Cell(NamedTuple):
    text: str
    is_best: bool = False
    marks: tuple[str, ...] = ()  # These refer to lines below the table.

    @property
    def plain_marks(self) -> str:
        return "".join(f" ({mark})" if mark.isdigit() else f" {mark}" for mark in self.marks)


class Span(NamedTuple):
    """A title above some adjacent columns."""

    text: str
    start: int
    width: int


class Table:
    """A column has one title, or a title for each level of the header, from the top.

    The `footer` belongs to the table. The `remarks` follow it, and are comments in LaTeX.
    A table for a paper says how many columns hold labels, and its other columns are centred.
    """

    def __init__(
        self,
        columns: Sequence[str | tuple[str, ...]],
        rows: Iterable[Iterable[str | Cell]],
        footer: Iterable[str] = (),
        remarks: Iterable[str] = (),
        summary_rows: Iterable[Iterable[str | Cell]] = (),
        label_columns: int | None = None,
    ) -> None:
        titles = [(title,) if isinstance(title, str) else title for title in columns]
        depth = max(map(len, titles))
        self.columns = [("",) * (depth - len(x)) + tuple(map(_one_line, x)) for x in titles]
        self.rows = [list(map(_cell, row)) for row in rows]
        self.summary_rows = [list(map(_cell, row)) for row in summary_rows]
        self.footer, self.remarks = list(map(_one_line, footer)), list(map(_one_line, remarks))
        self.label_columns = label_columns

    @property
    def lines_below(self) -> list[str]:
        return [*self.footer, *self.remarks]

    @property
    def header(self) -> list[list[Span]]:
        """Each level's titles. Adjacent columns share one if it and those above it are equal."""
        levels = []
        for level in range(len(self.columns[0]) - 1):
            spans: list[Span] = []
            for titles, same in groupby(column[: level + 1] for column in self.columns):
                start = spans[-1].start + spans[-1].width if spans else 0
                spans.append(Span(titles[-1], start, len(list(same))))
            levels.append(spans)
        return [*levels, [Span(column[-1], at, 1) for at, column in enumerate(self.columns)]]


def _cell(content: str | Cell) -> Cell:
    cell = Cell(content) if isinstance(content, str) else content
    return cell._replace(text=_one_line(cell.text))


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ")
