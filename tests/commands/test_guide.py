"""Run the commands of docs/getting-started.md as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

# The wheel's test covers the installation, and a server would never end.
PRELUDE = """
set -e
python3() { [ "$*" = "-m venv .venv" ] && mkdir -p .venv/bin && touch .venv/bin/activate; }
pip() { :; }
tensorboard() { command tensorboard --inspect "$@"; }
"""


@pytest.mark.slow
def test_every_command_of_the_guide_works_as_written():
    page = (ROOT / "docs/getting-started.md").read_text()
    blocks = re.findall(r"```(sh|python)\n(.*?)```", page, re.DOTALL)
    first, algorithm, script = (code for language, code in blocks if language == "python")
    Path("first.py").write_text(first)
    Path("mine.py").write_text(algorithm)
    Path("script.py").write_text(script)
    commands = [
        PRELUDE,
        "python first.py",
        *(code for language, code in blocks if language == "sh"),
        "python script.py",
    ]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-c", "\n".join(commands)],
        env=os.environ | {"PATH": path, "PYTHONPATH": ""},
        text=True,
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    table = Path("table.tex").read_text()
    assert re.search(r"^FedAvg &.*\\pm", table, re.MULTILINE)
    assert re.search(r"^clipped &.*\\pm", table, re.MULTILINE)
    assert Path("paper.pdf").read_bytes().startswith(b"%PDF")
    assert re.search(r"round 10/10 .* test/macro_f1 0\.[89]", done.stdout)
