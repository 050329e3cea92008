"""What a user waits for besides rounds: a shared machine, start-up, and a sweep's other work."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from measuring import HERE, Sample, compared, fedrun, unpack
from workloads import overrides

FIRST_RELEASE = "a373975"
_QUESTIONS = (
    "data=text data.text=title data.label=tags data.client=user_id data.min_client_size=10 "
    "data.max_words=5000 data.max_tags=100 rounds=40"
)


def timed(*lines: str, source: Path = HERE.parent) -> Sample:
    """Run Python with each line of arguments in turn, in an empty folder, and time it all."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        for line in lines:
            subprocess.run(
                [sys.executable, *line.split(" ")],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": str(source)},
                check=True,
                capture_output=True,
            )
        return Sample([time.perf_counter() - began], 0)


def beside_a_busy_process(settings: list[str]) -> Sample:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            return fedrun(settings)
        finally:
            busy.kill()


def whole_job(repeats: int) -> None:
    runs = {f"`{name}`": [*overrides(name), "rounds=20"] for name in ("lr_tags", "mlp")}
    if folder := os.environ.get("FEDRUN_TEST_DATA"):
        path = Path(folder, "physics_questions.parquet").resolve()
        runs["the physics questions"] = [*_QUESTIONS.split(), f"data.path={path}"]
    shared = {
        f"default threads / `threads=1` on {name}": (
            partial(beside_a_busy_process, settings),
            partial(beside_a_busy_process, [*settings, "threads=1"]),
        )
        for name, settings in runs.items()
    }
    compared("seconds per round, beside one busy process", repeats, shared)

    twelve = "-m fedrun -m seed=range(12) rounds=20 threads=1"
    burn_in = "-m fedrun -m model=mlp rounds=200 algo.burn_in_rounds=180 algo="
    with tempfile.TemporaryDirectory() as release:
        unpack(FIRST_RELEASE, Path(release))
        timed("-m fedrun rounds=0", source=Path(release))  # compiles its modules
        commands = {
            "`fedrun rounds=0` / importing torch": (
                partial(timed, "-m fedrun rounds=0"),
                partial(timed, "-c __import__('torch')"),
            ),
            f"12 jobs of 20 rounds, now / at {FIRST_RELEASE}": (
                partial(timed, twelve),
                partial(timed, twelve, source=Path(release)),
            ),
            "FedAvg and FedPA with 180 of 200 rounds in common, as one sweep / as two": (
                partial(timed, f"{burn_in}fedavg,fedpa"),
                partial(timed, f"{burn_in}fedavg", f"{burn_in}fedpa"),
            ),
        }
        compared("seconds for the command", repeats + 1, commands)
