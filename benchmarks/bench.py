"""fedrun beside pfl, then fedrun beside itself. See docs/performance.md for the method.

python benchmarks/bench.py [--repeats N] [PART ...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import psutil
import torch
from torch.utils.flop_counter import FlopCounterMode
from workloads import WORKLOADS, overrides

from fedrun.config.compose import Composer
from fedrun.engine.gradients import graphs
from fedrun.engine.loop import rounds
from fedrun.engine.machine import hardware
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.setup import Experiment
from fedrun.support import limits

HERE = Path(__file__).parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROCESSES = torch.cuda.device_count() or limits.cores()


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


def fedrun(settings: list[str]) -> Sample:
    with tempfile.TemporaryDirectory() as folder:
        peak = launch(["-m", "fedrun", *settings, f"hydra.run.dir={folder}"])
        rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return Sample([row["time/train_s"] for row in rows if row["round"] > 1], peak)


def fedrun_on(workload: str, *settings: str) -> Sample:
    # Rounds of milliseconds need more of them for a steady median.
    count = WORKLOADS[workload].rounds * (8 if workload.startswith("lr") else 2)
    return fedrun([*overrides(workload), f"rounds={count + 1}", *settings])


def pfl_on(workload: str, processes: int) -> Sample:
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--nproc-per-node={processes}",
    ]
    with tempfile.NamedTemporaryFile() as result:
        script = ["pfl_rounds.py", workload, result.name]
        threads = max(1, limits.cores() // processes)
        peak = launch(torchrun * (processes > 1) + script, threads)
        return Sample(json.loads(Path(result.name).read_text()), peak)


def alternating(repeats: int, *sides: Callable[[], Sample]) -> list[Sample]:
    """The sides in turn, so that a busy spell of the machine hits all of them."""
    turns = [[side() for side in sides] for _ in range(repeats)]
    return [
        Sample([s for one in own for s in one.seconds], max(one.megabytes for one in own))
        for own in zip(*turns, strict=True)
    ]


def spread(sample: Sample) -> str:
    low, middle, high = np.quantile(sample.seconds, [0.25, 0.5, 0.75])
    return f"{middle:.3g} s ±{(high - low) / 2 / middle:.0%}"


def matrix_rate() -> float:
    side = 8192 if DEVICE == "cuda" else 2048
    a, best = torch.randn(side, side, device=DEVICE), float("inf")
    for _ in range(8):
        began = time.perf_counter()
        (a @ a)[0, 0].item()
        best = min(best, time.perf_counter() - began)
    return 2 * side**3 / best * (PROCESSES if DEVICE == "cuda" else 1)


def arithmetic(workload: str) -> int:
    """The matrix products and convolutions that fedrun really executes in a round."""

    def in_place_product(_into: tuple, a: tuple, b: tuple, **_: object) -> int:
        return 2 * int(np.prod(a)) * b[-1]

    aten = torch.ops.aten
    counted = {aten.baddbmm_: in_place_product, aten.addmm_: in_place_product}
    settings = Composer().run([*overrides(workload), "rounds=1"]).settings
    with chdir(HERE):
        experiment = Experiment(settings)
    with (
        patch.object(graphs, "_MOST_GRAPHS", 0),  # The counter cannot see into a graph.
        experiment.engine(hardware.allowance(settings), Ranks(), None) as engine,
        FlopCounterMode(display=False, custom_mapping=counted) as counter,
    ):
        list(rounds(experiment, engine))
    return counter.get_total_flops()


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


def beside_pfl(workloads: list[str], repeats: int) -> None:
    rate = matrix_rate()
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else DEVICE
    print(f"{device}, {limits.cores()} cores, torch {torch.__version__}, {rate / 1e9:.0f} GFLOP/s")
    layouts = sorted({1, PROCESSES})
    pfl_columns = [f"pfl, {count} process{'es' * (count > 1)}" for count in layouts]
    table(
        "workload", *pfl_columns, "fedrun", "ratio", "pfl MB", "fedrun MB", "share of matmul rate"
    )
    for name in workloads:
        sides = [partial(pfl_on, name, count) for count in layouts]
        *theirs, ours = alternating(repeats, *sides, partial(fedrun_on, name))
        better, seconds = min(theirs, key=lambda one: median(one.seconds)), median(ours.seconds)
        ratio, share = median(better.seconds) / seconds, arithmetic(name) / seconds / rate
        memory = f"{better.megabytes:.0f}", f"{ours.megabytes:.0f}"
        row(
            f"`{name}`",
            *map(spread, theirs),
            spread(ours),
            f"{ratio:.3g}×",
            *memory,
            f"{share:.0%}",
        )


def beside_itself(repeats: int) -> None:
    resnet = partial(fedrun_on, "resnet18")
    fedpa, long = ["algo=fedpa", "algo.burn_in_rounds=0"], ["client.epochs=10", "rounds=3"]
    tags = ["data=synthetic_tags", "rounds=40", "eval.every=40"]
    comparisons = {
        "FedPA / FedAvg on `resnet18`": (partial(resnet, *fedpa), resnet),
        "the same with 10 epochs (9 samples)": (
            partial(resnet, *fedpa, *long),
            partial(resnet, *long),
        ),
        "one worker / two, one thread each, on `resnet18`": (
            partial(resnet, "workers=1", "threads=1", "device=cpu"),
            partial(resnet, "workers=2", "threads=1", "device=cpu"),
        ),
        "3,424,770 / 342,477 clients of `synthetic_tags`": (
            partial(fedrun, [*tags, "data.clients=3424770"]),
            partial(fedrun, tags),
        ),
    }
    table("seconds per round", "first", "second", "ratio")
    for name, sides in comparisons.items():
        a, b = alternating(repeats, *sides)
        row(name, spread(a), spread(b), f"{median(a.seconds) / median(b.seconds):.2f}")


def memory() -> None:
    base = ["model=mlp", "model.width=1000", "partition=iid", "client.epochs=1", "workers=1"]
    table("clients", "cohort", "rounds", "peak MB", "ratio")
    first = None
    for clients, cohort, count in [(10, 10, 20), (1000, 10, 20), (1000, 100, 20), (1000, 10, 200)]:
        case = [f"partition.clients={clients}", f"cohort={cohort}", f"rounds={count}"]
        peak = fedrun(base + case).megabytes
        first = first or peak
        row(clients, cohort, count, f"{peak:.0f}", f"{peak / first:.2f}")


def main() -> None:
    known = [*WORKLOADS, "itself", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(known)}; by default all")
    parser.add_argument("--repeats", type=int, default=2, help="launches of each side")
    options = parser.parse_args()
    parts = options.parts or known
    if unknown := set(parts) - set(known):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    if workloads := [part for part in parts if part in WORKLOADS]:
        beside_pfl(workloads, options.repeats)
    if "itself" in parts:
        beside_itself(options.repeats)
    if "memory" in parts:
        memory()


if __name__ == "__main__":
    main()
