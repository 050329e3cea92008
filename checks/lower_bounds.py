"""Run the tests with the oldest release of each library that pyproject.toml allows.

    python checks/lower_bounds.py FOLDER [PYTEST ARGUMENTS]

FOLDER becomes a virtual environment of about 8 GB, which later calls use again. Run this with the
oldest supported Python, since old releases have no wheels for newer ones.
"""

import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def oldest_releases() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    bounds = (re.match(r"([\w-]+)>=([\w.]+)", line) for group in groups for line in group)
    # The tests need only MLflow's client, which has the same version numbers.
    return [
        f"{bound[1].replace('mlflow', 'mlflow-skinny')}=={bound[2]}" for bound in bounds if bound
    ]


def main(folder: str, *arguments: str) -> int:
    venv.create(folder, with_pip=True)
    python = Path(folder, "bin", "python").absolute()
    install = [python, "-m", "pip", "install", "--editable", f"{ROOT}[dev]", *oldest_releases()]
    subprocess.run(install, check=True)
    tests = [python, "-m", "pytest", "-m", "not slow", *arguments]
    return subprocess.run(tests, cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
