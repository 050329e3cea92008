import shutil
import subprocess
from pathlib import Path

import pytest
from support import cli

from fedrun.cli import main
from fedrun.report import latex


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Σ ≥ 2", r"$\Sigma$ $\geq$ 2"),
        ("Köln--Nord", r"Köln-\kern0pt-Nord"),
        ("Ko\N{COMBINING DIAERESIS}ln", "Köln"),
        ("in 北京_1", r"in \unicodetext{北京}{(U+5317 U+4EAC)}\_1"),
    ],
)
def test_text_is_escaped(text, expected):
    assert latex.escape(text) == expected


@pytest.mark.parametrize("engine", ["pdflatex", "xelatex", "lualatex"])
def test_a_table_with_any_text_compiles(engine, capsys):
    if not shutil.which(engine):
        pytest.skip(f"{engine} is not installed")
    assert (
        main(["rounds=0", "attack=noise", "attack.share=0.01", "label='Σ ≥ 北京'", "name=r"]) == 0
    )
    capsys.readouterr()
    assert (
        cli("report outputs/r --format latex") == cli("report outputs/r --format latex --wide") == 0
    )
    codes = [*range(0x20, 0x7F), *range(0xA0, 0x500), *range(0x2000, 0x2300), 0x1F600]
    letters = "\n\n".join(latex.escape(chr(code)) for code in codes)
    body = f"{capsys.readouterr().out}\n{letters}"
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    Path("table.tex").write_text(f"{preamble}\n{body}\n\\end{{document}}", encoding="utf-8")
    done = subprocess.run([engine, "-interaction=nonstopmode", "table.tex"], capture_output=True)
    assert done.returncode == 0, done.stdout.decode(errors="replace")
