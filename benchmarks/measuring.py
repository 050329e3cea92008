"""Launching the sides of a comparison, and printing their times."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import psutil

HERE = Path(__file__).resolve().parent


class Sample(NamedTuple):
    seconds: list[float]  # of each round
    megabytes: float  # the peak resident memory of all its processes together


def launch(command: list[str], threads: int | None = None) -> float:
    """Run a command to its end, and return its peak memory."""
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(
            [sys.executable, *command],
            cwd=HERE,
            env=environment,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        peak = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.25)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read()}")
    return peak / 1e6


def fedrun(settings: list[str], tag: str = "time/train_s") -> Sample:
    with tempfile.TemporaryDirectory() as folder:
        peak = launch(["-m", "fedrun", *settings, f"hydra.run.dir={folder}"])
        rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return Sample([row[tag] for row in rows if row["round"] > 1], peak)


def alternating(repeats: int, *sides: Callable[[], Sample]) -> list[Sample]:
    """Run the sides in turn, so that a busy spell of the machine slows all of them alike."""
    turns = [[side() for side in sides] for _ in range(repeats)]
    pooled = []
    for samples in zip(*turns, strict=True):
        seconds = [duration for sample in samples for duration in sample.seconds]
        pooled.append(Sample(seconds, max(sample.megabytes for sample in samples)))
    return pooled


def spread(sample: Sample) -> str:
    low, middle, high = np.quantile(sample.seconds, [0.25, 0.5, 0.75])
    return f"{middle:.3g} s ±{(high - low) / 2 / middle:.0%}"


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


class Comparison(NamedTuple):
    name: str
    side: Callable[[], Sample]
    baseline_name: str
    baseline: Callable[[], Sample]


def compared(title: str, unit: str, repeats: int, comparisons: list[Comparison]) -> None:
    table(title, unit, "compared with", f"its {unit}", "time, over that one's")
    for name, side, baseline_name, baseline in comparisons:
        a, b = alternating(repeats, side, baseline)
        ratio = median(a.seconds) / median(b.seconds)
        row(name, spread(a), baseline_name, spread(b), f"{ratio:.2f}")


def unpack(commit: str, folder: Path) -> None:
    archive = subprocess.check_output(["git", "archive", commit], cwd=HERE.parent)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
