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
    blocks = re.findall(r"```(sh|console|python)\n(.*?)```", page, re.DOTALL)
    scripts = (code for language, code in blocks if language == "python")
    for name, code in zip(["mine.py", "clipped.py", "script.py"], scripts, strict=True):
        Path(name).write_text(code)
    commands = [PRELUDE]
    for language, code in blocks:
        if language != "python":
            commands.append(code if language == "sh" else code.splitlines()[0].removeprefix("$ "))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-c", "\n".join([*commands, "python script.py"])],
        env=os.environ | {"PATH": path, "PYTHONPATH": ""},
        text=True,
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    rows = re.findall(
        r"^(\w+)(?: & [^&]*\\pm[^&]*){4}$", Path("table.tex").read_text(), re.MULTILINE
    )
    assert rows == ["FedAvg", "FedProx", "SCAFFOLD", "FedPer"]
    assert re.search(r"^Clipped &.*\\pm", Path("tuned.tex").read_text(), re.MULTILINE)
    assert "worst client" in Path("paper.html").read_text()
    assert re.search(r"round 30/30 .* test/macro_f1 0\.[789]", done.stdout)
