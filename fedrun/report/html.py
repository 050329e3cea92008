"""Write one HTML page that needs no other file and no network. All text in it is escaped."""

import base64
import io
from dataclasses import dataclass, field
from importlib.resources import files
from typing import NamedTuple

import jinja2
from matplotlib import rc_context
from matplotlib.figure import Figure

from fedrun.report.drawing import STYLE
from fedrun.report.table import Table
from fedrun.support import drawing
from fedrun.support.console import printable


class Picture(NamedTuple):
    description: str  # for readers who cannot see it
    source: str  # a data: address
    caption: str = ""

    @classmethod
    def of_figure(cls, description: str, figure: Figure) -> "Picture":
        file = io.BytesIO()
        with rc_context(STYLE):
            drawing.save(figure, file, format="svg", metadata=_NO_METADATA)
        return cls(description, _address("image/svg+xml", file.getvalue()))

    @classmethod
    def of_png(cls, caption: str, content: bytes) -> "Picture":
        return cls(caption, _address("image/png", content), caption)


_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])


@dataclass
class Section:
    """A part of the page. Its contents appear in the order of these fields."""

    title: str
    text: str = ""
    tables: list[Table] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    folded_tables: list[tuple[str, Table]] = field(default_factory=list)  # with their titles
    items: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)


def page(title: str, subtitle: str, sections: list[Section]) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(source).render(title=title, subtitle=subtitle, sections=sections)


def _address(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
