"""Write LaTeX tables in which any text compiles with pdfLaTeX, XeLaTeX and LuaLaTeX."""

import re
import unicodedata
from collections.abc import Iterable

from fedrun.report.table import Cell, Span, Table

_SHRINK_TO_FIT = [
    r"% With \usepackage{graphicx}, it shrinks to the width of the line.",
    r"\providecommand{\resizebox}[3]{#3}%",
    r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
]
# This command wraps the characters that pdfLaTeX has no font for. A document may redefine it.
_UNICODE_DEFINITION = [
    r"% Scripts such as Chinese need XeLaTeX or LuaLaTeX and a font. pdfLaTeX shows code points.",
    r"\providecommand{\unicodetext}[2]{\ifdefined\Umathchar#1\else#2\fi}%",
]

_GREEK = {char: unicodedata.name(char).split()[-1].lower() for char in "αβγδεζηθικλμνξπρστυφχψω"}
_GREEK["λ"] = "lambda"  # Unicode spells it "lamda".
_LOOK_ALIKES = dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧ", "ABEZHIKMNOPTX", strict=True))  # from Greek to Latin
_RELATIONS = {"≤": r"\leq", "≥": r"\geq", "≠": r"\neq", "≈": r"\approx", "∈": r"\in"}
_OPERATORS = {"±": r"\pm", "−": "-", "√": r"\surd", "∑": r"\sum", "∇": r"\nabla", "∂": r"\partial"}
_ARROWS = {"→": r"\rightarrow", "←": r"\leftarrow", "↑": r"\uparrow", "↓": r"\downarrow"}
_MARKS = {"†": r"\dagger"}
_OTHER_SYMBOLS = {"ο": "o", "ς": r"\varsigma", "⁻": "^-", "∞": r"\infty", "‖": r"\|", "ℓ": r"\ell"}
_MATH = {
    **{letter: f"\\{name}" for letter, name in _GREEK.items()},
    **{letter: f"\\{_GREEK[letter.lower()].title()}" for letter in "ΓΔΘΛΞΠΣΥΦΨΩ"},
    **{greek: rf"\mathrm{{{latin}}}" for greek, latin in _LOOK_ALIKES.items()},
    **{digit: f"_{value}" for value, digit in enumerate("₀₁₂₃₄₅₆₇₈₉")},
    **{digit: f"^{value}" for value, digit in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
    **(_RELATIONS | _OPERATORS | _ARROWS | _MARKS | _OTHER_SYMBOLS),
}
_ACCENTS = {"~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
_DELIMITERS = {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}"}
# This template is for the characters that pdfLaTeX's default font encoding lacks.
_WITH_T1_ENCODING = r"{\ifdefined\Umathchar\else\fontencoding{T1}\selectfont\fi %s}"
_ESCAPES = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"${command}$" for char, command in _MATH.items()},
    **{char: _WITH_T1_ENCODING % char for char in '"«»‚„‹›ÐÞðþĄąĐđĘęĮįŊŋŲų'},
    "\\": r"\textbackslash{}",
    **(_ACCENTS | _DELIMITERS),
    "*": "{*}",
}
# pdfLaTeX knows ASCII, Latin-1, most of Latin Extended-A and some punctuation.
_KNOWN = " -ĥĨ-ķĹ-ľŁ-ňŊ-ťŨ-žȘ-ț–—‘’“”†‡•…‰€™"
_UNKNOWN_TEXT = re.compile(f"[^{_KNOWN}{re.escape(''.join(_ESCAPES))}]+")
_LIGATURE = re.compile(r"([-',])(?=\1)")  # TeX would join -- into a dash.


def escape(text: str) -> str:
    """Return the text as LaTeX source that needs no package. It must have no control characters."""
    text = unicodedata.normalize("NFC", text).translate(str.maketrans(_ESCAPES))
    text = _LIGATURE.sub(r"\1\\kern0pt", text)
    return _UNKNOWN_TEXT.sub(_wrap_unknown, text)


def _wrap_unknown(match: re.Match[str]) -> str:
    code_points = " ".join(f"U+{ord(char):04X}" for char in match[0])
    return rf"\unicodetext{{{match[0]}}}{{({code_points})}}"


def table(table: Table) -> str:
    opening = [f"% {remark}" for remark in [*table.remarks, r"Needs \usepackage{booktabs}."]]
    lines = _with_footer(_tabular(table), table.footer) if table.footer else _tabular(table)
    if any(r"\unicodetext" in line for line in lines):
        opening += _UNICODE_DEFINITION
    if table.label_columns is None:
        return "\n".join([*opening, *lines])
    return "\n".join([*opening, *_SHRINK_TO_FIT, *lines]) + "}"


def _tabular(table: Table) -> list[str]:
    count = len(table.columns)
    labels = count if table.label_columns is None else table.label_columns
    lines = [rf"\begin{{tabular}}{{{'l' * labels}{'c' * (count - labels)}}}", r"\toprule"]
    *upper_levels, last_level = table.header
    for spans in upper_levels:
        lines.append(_row(map(_title, spans)))
        ends = [(span.start + 1, span.start + span.width) for span in spans if span.text]
        lines.append(" ".join(rf"\cmidrule(lr){{{first}-{last}}}" for first, last in ends))
    lines.append(_row(map(_title, last_level)))
    for rows in filter(None, [table.rows, table.summary_rows]):
        lines += [r"\midrule", *(_row(map(_cell, row)) for row in rows)]
    return [*filter(None, lines), r"\bottomrule", r"\end{tabular}"]


def _with_footer(tabular: list[str], footer: list[str]) -> list[str]:
    """Put the footer below the tabular, wrapped to its width. A longer line would stretch it."""
    return [
        r"{\sbox0{%",
        *tabular[:-1],
        tabular[-1] + "}%",
        r"\begin{minipage}{\ifdim\wd0>0.6\linewidth\wd0\else0.6\linewidth\fi}",
        r"\centering\usebox0\par\smallskip\footnotesize\raggedright",
        *(rf"{escape(line)}\par" for line in footer),
        r"\end{minipage}}",
    ]


def _row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _title(span: Span) -> str:
    text = escape(span.text)
    return rf"\multicolumn{{{span.width}}}{{c}}{{{text}}}" if span.width > 1 else text


def _cell(cell: Cell) -> str:
    text = rf"\textbf{{{escape(cell.text)}}}" if cell.is_best else escape(cell.text)
    # A mark takes no room, so that the numbers of a column stay in line.
    marks = rf"\rlap{{\textsuperscript{{{escape(','.join(cell.marks))}}}}}" if cell.marks else ""
    return text + marks
