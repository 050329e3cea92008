"""Save Matplotlib figures whose labels may hold any characters."""

import io
import warnings
from functools import cache
from typing import Any

from matplotlib import rcParams
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.text import Text

from fedrun.support import console

_UNICODE_FONTS = "Noto Sans", "Source Han Sans", "WenQuanYi", "Droid Sans Fallback", "Arial Unicode"


def save(figure: Figure, target: Any, **options: Any) -> None:
    fallbacks = sorted(name for name in get_font_names() if name.startswith(_UNICODE_FONTS))
    for text in figure.findobj(Text):
        text.set_text(console.printable(text.get_text()))  # XML has no control characters.
        if not text.get_text().isascii():
            text.set_fontfamily([*rcParams["font.family"], *fallbacks])
    with warnings.catch_warnings(record=True, action="always") as caught:
        figure.savefig(target, **options)
    if any("missing from" in str(warning.message) for warning in caught):
        _warn_once_of_missing_font()


def png(figure: Figure) -> io.BytesIO:
    file = io.BytesIO()
    save(figure, file, format="png", pil_kwargs={"compress_level": 3})
    return file


@cache
def _warn_once_of_missing_font() -> None:
    console.notify(
        "No installed font has all the characters of the labels, so figures show boxes for some. "
        "Install Noto Sans, and delete Matplotlib's cache."
    )
