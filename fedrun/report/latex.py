"""Escape any text so that it compiles with pdfLaTeX, XeLaTeX and LuaLaTeX, without packages."""

import re
import unicodedata

# This command wraps the characters that pdfLaTeX has no font for. A document may redefine it.
UNICODE_COMMAND = r"\unicodetext"
UNICODE_DEFINITION = [
    r"% Scripts such as Chinese need XeLaTeX or LuaLaTeX and a font. pdfLaTeX shows code points.",
    r"\providecommand{\unicodetext}[2]{\ifdefined\Umathchar#1\else#2\fi}%",
]

_GREEK = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδεζηθικλμνξπρστυφχψω"
}
_LOOK_ALIKES = dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧ", "ABEZHIKMNOPTX", strict=True))  # from Greek to Latin
_MATH = {
    **{letter: f"\\{name}" for letter, name in _GREEK.items()},
    **{letter: f"\\{_GREEK[letter.lower()].title()}" for letter in "ΓΔΘΛΞΠΣΥΦΨΩ"},
    **{greek: rf"\mathrm{{{latin}}}" for greek, latin in _LOOK_ALIKES.items()},
    **{digit: f"_{value}" for value, digit in enumerate("₀₁₂₃₄₅₆₇₈₉")},
    **{digit: f"^{value}" for value, digit in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
    "ο": "o",
    "ς": r"\varsigma",
    "±": r"\pm",
    "−": "-",
    "⁻": "^-",
    "≤": r"\leq",
    "≥": r"\geq",
    "≠": r"\neq",
    "≈": r"\approx",
    "∞": r"\infty",
    "∈": r"\in",
    "√": r"\surd",
    "∑": r"\sum",
    "∇": r"\nabla",
    "∂": r"\partial",
    "‖": r"\|",
    "ℓ": r"\ell",
    "→": r"\rightarrow",
    "←": r"\leftarrow",
    "↑": r"\uparrow",
    "↓": r"\downarrow",
}
_ESCAPES = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"${command}$" for char, command in _MATH.items()},
    # pdfLaTeX's default font encoding lacks these.
    **{
        char: rf"{{\ifdefined\Umathchar\else\fontencoding{{T1}}\selectfont\fi {char}}}"
        for char in '"«»‚„‹›ÐÞðþĄąĐđĘęĮįŊŋŲų'
    },
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
}
# pdfLaTeX knows ASCII, Latin-1, most of Latin Extended-A and some punctuation.
_KNOWN = " -ĥĨ-ķĹ-ľŁ-ňŊ-ťŨ-žȘ-ț–—‘’“”†‡•…‰€™"
_UNKNOWN_TEXT = re.compile(f"([^{_KNOWN}{re.escape(''.join(_ESCAPES))}]+)")
_LIGATURE = re.compile(r"([-',])(?=\1)")  # TeX would join -- into a dash.


def escape(text: str) -> str:
    """Return the text as LaTeX source. It must have no control characters."""
    parts = _UNKNOWN_TEXT.split(unicodedata.normalize("NFC", text))
    parts[::2] = map(_escape_known, parts[::2])
    parts[1::2] = map(_wrap_unknown, parts[1::2])  # `split` puts the matches at the odd indices.
    return "".join(parts)


def _escape_known(text: str) -> str:
    return _LIGATURE.sub(r"\1\\kern0pt", text.translate(str.maketrans(_ESCAPES)))


def _wrap_unknown(text: str) -> str:
    code_points = " ".join(f"U+{ord(char):04X}" for char in text)
    return f"{UNICODE_COMMAND}{{{text}}}{{({code_points})}}"
