"""Run a commit and the working tree side by side, and compare their weights and metrics.

Each case must equal the commit's bit for bit, both when it runs from the start and when it resumes
the commit's own folder, and `report` must put the two sides in one group. The plug-ins are the
commit's too. FEDRUN_TEST_DATA adds the cases on real data. With --fp64 the cases run in that
precision and may differ by 1e-8, which suits a commit that rounds otherwise.
"""

import argparse
import io
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import torch
from cases import ORIGIN, cases, write_files

ROOT = Path(__file__).resolve().parents[1]
ROUNDS = 3


def prepare(commit: str, work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    archive = subprocess.run(
        ["git", "archive", commit], cwd=ROOT, capture_output=True, check=True
    ).stdout
    (work / "source").mkdir()
    subprocess.run(["tar", "-x", "-C", work / "source"], input=archive, check=True)
    shutil.copytree(work / "source/examples", work / "examples")
    for plug_in in [*work.glob("examples/*.py"), work / "source/tests/toys.py"]:
        shutil.copy(plug_in, work)
    write_files(work)


def start(side: str, source: Path, work: Path, options: argparse.Namespace) -> subprocess.Popen:
    """Start this script in a new process that imports fedrun from `source`."""
    environment = os.environ | {"PYTHONPATH": str(source), "FEDRUN_DATA": f"{work}/{side}-cache"}
    with (work / f"{side}.log").open("w") as log:
        command = [sys.executable, __file__, "--side", side, "--only", options.only]
        if options.fp64:
            command.append("--fp64")
        return subprocess.Popen(command, cwd=work, env=environment, stdout=log, stderr=log)


def train_side(side: str, chosen: dict[str, str], fp64: bool) -> None:
    from fedrun.cli import main as fedrun

    def train(name: str, line: str) -> None:
        settings = f"device=cpu workers=1 threads=1 {line} hydra.run.dir={side}/{name}"
        if fp64:
            settings += " precision=fp64"
        fedrun(settings.replace("SIDE", side).split())

    if side != "resumed":
        train("origin", ORIGIN)
    for name, line in chosen.items():
        if side == "old" and not Path("shorter", name).exists():
            train(name, f"{line} rounds={ROUNDS - 1}")
            if Path("old", name).exists():  # The commit may lack this case's part or setting.
                shutil.copytree(f"old/{name}", f"shorter/{name}")
        if side != "new" and not Path("shorter", name).exists():
            continue
        if side == "resumed":
            shutil.copytree(f"shorter/{name}", f"resumed/{name}")
            fedrun(["resume", f"resumed/{name}", f"rounds={ROUNDS}"])
        else:
            train(name, f"{line} rounds={ROUNDS}")


def differences(old: Path, new: Path, rounds: int = ROUNDS, tolerance: float = 0) -> list[str]:
    """Return what differs between two runs, ignoring timings and tags that only `new` logs."""
    is_close = partial(math.isclose, rel_tol=tolerance, abs_tol=tolerance)
    old_rows, new_rows = metrics_of(old), metrics_of(new)
    if not len(old_rows) == len(new_rows) == rounds + 1:
        return ["did not finish"]
    tags = {
        tag
        for old_row, new_row in zip(old_rows, new_rows, strict=True)
        for tag in old_row
        if not tag.startswith("time/") and not is_close(old_row[tag], new_row.get(tag, math.nan))
    }
    old_model, new_model = (torch.load(side / "model.pt") for side in (old, new))
    same_weights = old_model.keys() == new_model.keys() and all(
        torch.allclose(old_model[name], new_model[name], 0, tolerance) for name in old_model
    )
    return sorted(tags) if same_weights else ["weights", *sorted(tags)]


def metrics_of(folder: Path) -> list[dict]:
    path = folder / "metrics.jsonl"
    return [*map(json.loads, path.read_text().splitlines())] if path.exists() else []


def is_one_group(old: Path, new: Path) -> bool:
    from fedrun.cli import main as fedrun

    with redirect_stdout(io.StringIO()) as table, redirect_stderr(io.StringIO()):
        status = fedrun(["report", str(old), str(new), "--metric=train/loss", "--format=csv"])
    return status == 0 and len(table.getvalue().splitlines()) == 2


def compare(options: argparse.Namespace, work: Path, names: list[str]) -> int:
    commit = options.commit
    tolerance = 1e-8 if options.fp64 else 0.0
    if not (work / "source").exists():
        prepare(commit, work)
    for side in ("new", "resumed"):
        shutil.rmtree(work / side, ignore_errors=True)
    old, new = start("old", work / "source", work, options), start("new", ROOT, work, options)
    old.wait()
    start("resumed", ROOT, work, options).wait()
    new.wait()

    if refused := [name for name in names if not (work / "shorter" / name).exists()]:
        print(f"Not compared, because {commit} refuses them: {', '.join(refused)}")
    names = [name for name in names if name not in refused]
    failed = 0
    for name in names:
        problems = []
        for side in ("new", "resumed"):
            if differing := differences(work / "old" / name, work / side / name, ROUNDS, tolerance):
                problems.append(f"{side}: {', '.join(differing)}")
        if not problems and not is_one_group(work / "old" / name, work / "new" / name):
            problems.append("report splits the two sides")
        if problems:
            failed += 1
            print(f"{name}: {'; '.join(problems)}")
    print(f"{len(names) - failed} of {len(names)} cases equal {commit}. The logs are in {work}.")
    return 1 if failed or not names else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="HEAD")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the matching cases")
    parser.add_argument("--fp64", action="store_true", help="compare to 1e-8 in that precision")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    chosen = {name: line for name, line in cases().items() if re.search(options.only, name)}
    if options.side:
        train_side(options.side, chosen, options.fp64)
        return 0
    # The commit's runs are kept, so that a second comparison trains only the working tree's.
    commit = subprocess.check_output(["git", "rev-parse", "--short", options.commit], cwd=ROOT)
    suffix = "-fp64" if options.fp64 else ""
    work = Path(tempfile.gettempdir(), f"fedrun-compare-{commit.decode().strip()}{suffix}")
    return compare(options, work, list(chosen))


if __name__ == "__main__":
    sys.exit(main())
