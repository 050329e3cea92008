"""What a user waits for besides rounds: a shared machine, start-up, and a sweep's other work."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from measuring import HERE, Comparison, Sample, compared, fedrun, row, spread, table, unpack
from workloads import overrides

from fedrun.config.compose import Composer

RELEASE = "24fb303"  # It runs a sweep's jobs one after another.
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
    shared = [
        Comparison(
            name,
            partial(beside_a_busy_process, settings),
            "`threads=1`",
            partial(beside_a_busy_process, [*settings, "threads=1"]),
        )
        for name, settings in runs.items()
    ]
    compared("beside one busy process", "seconds per round", repeats, shared)

    start, twelve = "-m fedrun rounds=0", "-m fedrun -m seed=range(12) rounds=20"
    burn_in = "-m fedrun -m model=mlp model.width=200 rounds=200 algo.burn_in_rounds=180 algo="
    with tempfile.TemporaryDirectory() as folder:
        unpack(RELEASE, Path(folder))
        in_release = partial(timed, source=Path(folder))
        in_release(start)  # This compiles its modules.
        commands = [
            Comparison(
                "`fedrun rounds=0`",
                partial(timed, start),
                "importing torch",
                partial(timed, "-c __import__('torch')"),
            ),
            Comparison(
                "`fedrun -m 'seed=range(12)' rounds=20`",
                partial(timed, twelve),
                f"the same in {RELEASE}",
                partial(in_release, twelve),
            ),
            Comparison(
                "One sweep of FedAvg and FedPA, with 180 of 200 rounds in common",
                partial(timed, f"{burn_in}fedavg,fedpa"),
                "a sweep for each",
                partial(timed, f"{burn_in}fedavg", f"{burn_in}fedpa"),
            ),
        ]
        compared("command", "seconds", 2 * repeats + 1, commands)
    composing()


def composing() -> None:
    def seconds(lines: list[str]) -> Sample:
        durations = []
        for line in lines:
            began = time.perf_counter()
            Composer().run(line.split())
            durations.append(time.perf_counter() - began)
        return Sample(durations, 0)

    algorithms = "fedpa", "fedprox", "scaffold", "feddyn", "fednova", "ditto", "moon"
    seconds(["seed=0"])
    table("composing a further job's settings", "seconds")
    row("with other values, as `seed=1`", spread(seconds([f"seed={n}" for n in range(1, 20)])))
    row("with another file, as `algo=fedpa`", spread(seconds([f"algo={x}" for x in algorithms])))
