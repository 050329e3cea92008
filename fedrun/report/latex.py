"""Write LaTeX tables in which any text compiles with pdfLaTeX, XeLaTeX and LuaLaTeX."""

import re
import unicodedata

_MAX_UNWRAPPED = 80  # A footnote that has more characters is wrapped.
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
_OTHER_SYMBOLS = {"ο": "o", "ς": r"\varsigma", "⁻": "^-", "∞": r"\infty", "‖": r"\|", "ℓ": r"\ell"}
_MATH = {
    **{letter: f"\\{name}" for letter, name in _GREEK.items()},
    **{letter: f"\\{_GREEK[letter.lower()].title()}" for letter in "ΓΔΘΛΞΠΣΥΦΨΩ"},
    **{greek: rf"\mathrm{{{latin}}}" for greek, latin in _LOOK_ALIKES.items()},
    **{digit: f"_{value}" for value, digit in enumerate("₀₁₂₃₄₅₆₇₈₉")},
    **{digit: f"^{value}" for value, digit in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
    **(_RELATIONS | _OPERATORS | _ARROWS | _OTHER_SYMBOLS),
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


def table(cells: list[list[str]], remarks: list[str], footer: list[str]) -> str:
    head, *body = (" & ".join(row) + r" \\" for row in cells)
    columns = len(cells[0])
    lines = [rf"\begin{{tabular}}{{{'l' * columns}}}", r"\toprule", head, r"\midrule", *body]
    lines.append(r"\bottomrule")
    for text in footer:
        kind = "l" if len(text) <= _MAX_UNWRAPPED else r"p{0.9\linewidth}"
        lines.append(rf"\multicolumn{{{columns}}}{{{kind}}}{{\footnotesize {escape(text)}}} \\")
    opening = [f"% {remark}" for remark in [*remarks, r"Needs \usepackage{booktabs}."]]
    if any(r"\unicodetext" in line for line in lines):
        opening += _UNICODE_DEFINITION
    return "\n".join([*opening, *lines, r"\end{tabular}"])
