"""Compare fedrun with pfl, then with other settings of fedrun. docs/performance.md has the method.

python benchmarks/bench.py [--repeats N] [PART ...]
"""

import argparse
import json
import tempfile
import time
from contextlib import ExitStack, chdir
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
import torch
from measuring import (
    HERE,
    Comparison,
    Sample,
    alternating,
    compared,
    fedrun,
    launch,
    row,
    spread,
    table,
)
from torch.utils.flop_counter import FlopCounterMode
from whole_job import whole_job
from workloads import WORKLOADS, overrides

from fedrun.config.compose import Composer
from fedrun.engine.gradients import graphs
from fedrun.engine.loop import run_rounds
from fedrun.engine.machine import hardware
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.setup.engine import start_engine
from fedrun.engine.setup.experiment import Experiment
from fedrun.models.kernels import winograd
from fedrun.support import limits

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SLOW_WORKLOADS = {"own_wide", "own_dataset", "cnn", "resnet18", "resnet56", "lstm", "lora"}
PROCESSES = torch.cuda.device_count() or limits.cores()


def fedrun_on(workload: str, *settings: str) -> Sample:
    # Rounds of milliseconds need more of them for a steady median.
    count = WORKLOADS[workload].rounds * (2 if workload in SLOW_WORKLOADS else 5)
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
        peak = launch(torchrun + script if processes > 1 else script, threads)
        return Sample(json.loads(Path(result.name).read_text()), peak)


def matrix_rate() -> float:
    side = 8192 if DEVICE == "cuda" else 2048
    a, best = torch.randn(side, side, device=DEVICE), float("inf")
    for _ in range(8):
        began = time.perf_counter()
        (a @ a)[0, 0].item()
        best = min(best, time.perf_counter() - began)
    return 2 * side**3 / best * (PROCESSES if DEVICE == "cuda" else 1)


def count_flops(workload: str) -> int:
    """Count the FLOPs of the matrix products and convolutions that fedrun runs in a round.

    The counter cannot see into compiled code. For that, it counts what PyTorch would have run.
    """

    def in_place_product(_into: tuple, a: tuple, b: tuple, **_: object) -> int:
        return 2 * int(np.prod(a)) * b[-1]

    def lstm_layer(x: tuple, of_input: tuple, of_state: tuple, *_: object, **__: object) -> int:
        return 2 * x[0] * x[1] * of_input[0] * (of_input[1] + of_state[1])

    aten = torch.ops.aten
    counted = {
        aten.baddbmm_: in_place_product,
        aten.addmm_: in_place_product,
        aten.mkldnn_rnn_layer: lstm_layer,
        aten.mkldnn_rnn_layer_backward: lambda *shapes, **_: 2 * lstm_layer(*shapes),
    }
    settings = Composer().run([*overrides(workload), "rounds=1", "engine.loaders=0"]).settings
    with chdir(HERE):
        experiment = Experiment(settings)
    with ExitStack() as stack:
        stack.enter_context(patch.object(graphs, "_MAX_GRAPHS", 0))  # Nor can it see into a graph.
        resources = hardware.find_resources(settings)
        engine = stack.enter_context(start_engine(experiment, resources, Ranks(), None))
        trainer = engine.runner.trainer
        if trainer.plan.compiled:
            trainer.plan = replace(trainer.plan, compiled=None, why_no_subspace="counting")
            stack.enter_context(winograd.switched_off())
        with FlopCounterMode(display=False, custom_mapping=counted) as counter:
            list(run_rounds(experiment, engine))
    return counter.get_total_flops()


def beside_pfl(workloads: list[str], repeats: int) -> None:
    rate = matrix_rate()
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else DEVICE
    print(f"{device}, {limits.cores()} cores, torch {torch.__version__}, {rate / 1e9:.0f} GFLOP/s")
    layouts = sorted({1, PROCESSES})
    pfl_columns = [f"pfl, {count} process{'es' if count > 1 else ''}" for count in layouts]
    sizes = "pfl's peak MB", "fedrun's peak MB"
    speed = "fedrun", "times as fast as pfl"
    table("seconds per round", *pfl_columns, *speed, *sizes, "share of the machine's rate")
    for name in workloads:
        sides = [partial(pfl_on, name, count) for count in layouts]
        *pfl_samples, fedrun_sample = alternating(repeats, *sides, partial(fedrun_on, name))
        better = min(pfl_samples, key=lambda sample: median(sample.seconds))
        seconds = median(fedrun_sample.seconds)
        ratio = median(better.seconds) / seconds
        share = count_flops(name) / seconds / rate
        memory = f"{better.megabytes:.0f}", f"{fedrun_sample.megabytes:.0f}"
        row(
            f"`{name}`",
            *map(spread, pfl_samples),
            spread(fedrun_sample),
            f"{ratio:.3g}×",
            *memory,
            f"{share:.0%}",
        )


def beside_itself(repeats: int) -> None:
    mlp, resnet = partial(fedrun_on, "mlp"), partial(fedrun_on, "resnet18", "rounds=4")
    thin = partial(fedrun_on, "own_thin")
    fedpa = "algo=fedpa", "algo.burn_in_rounds=0"
    own_loss = "task=custom", "task._target_=torch.nn.CrossEntropyLoss"
    tags = ["data=synthetic_tags", "rounds=40", "eval.every=40"]
    scored = [*overrides("own_thin"), "data.test_fraction=0.3", "cohort=1", "rounds=8"]
    one_thread = "threads=1", "device=cpu"

    def variant(name: str, plain: partial, baseline_name: str, *settings: str) -> Comparison:
        return Comparison(name, partial(plain, *settings), baseline_name, plain)

    comparisons = [
        variant("`mlp` with momentum", mlp, "plain SGD", "client.momentum=0.9"),
        variant("`mlp` with FedProx", mlp, "FedAvg", "algo=fedprox"),
        variant("`mlp` with SCAFFOLD", mlp, "FedAvg", "algo=scaffold"),
        variant("`mlp` with FedPA, 3 epochs", partial(mlp, "client.epochs=3"), "FedAvg", *fedpa),
        variant("`own_thin` with `nn.CrossEntropyLoss()`", thin, "the built-in task", *own_loss),
        variant(
            "`own_thin` with AdamW", thin, "SGD", "client.optimizer=adamw", "client.momentum=0"
        ),
        Comparison(
            "An evaluation of `own_thin` on 1,920 rows",
            partial(fedrun, [*scored, "engine.compile=true"], "time/eval_s"),
            "`engine.trace=false`",
            partial(fedrun, [*scored, "engine.trace=false"], "time/eval_s"),
        ),
        variant("`resnet18` with FedPA", resnet, "FedAvg", *fedpa),
        Comparison(
            "`resnet18` on two workers of one thread",
            partial(resnet, "workers=2", *one_thread),
            "one worker",
            partial(resnet, "workers=1", *one_thread),
        ),
        Comparison(
            "`synthetic_tags` with 3,424,770 clients",
            partial(fedrun, [*tags, "data.clients=3424770"]),
            "342,477 clients",
            partial(fedrun, tags),
        ),
    ]
    compared("run", "seconds per round", repeats, comparisons)


def stages(repeats: int) -> None:
    settings = {
        "privacy": ["privacy=gaussian", "privacy.noise=1"],
        "top-k": ["compress=topk"],
        "median": ["aggregate=median"],
    }
    table("a round's time, over that without the stage", *settings)
    for name in ("cnn", "lr_tags"):
        # With all clients in every round, privacy's Poisson sampling does the same work.
        plain = partial(fedrun_on, name, "+data.cohorts=1")
        sides = [partial(plain, *stage) for stage in settings.values()]
        base, *staged = (median(side.seconds) for side in alternating(repeats, plain, *sides))
        row(f"`{name}`", *(f"{seconds / base:.2f}" for seconds in staged))


def memory() -> None:
    base = ["model=mlp", "model.width=1000", "partition=iid", "client.epochs=1", "workers=1"]
    table("clients", "cohort", "rounds", "peak MB", "over the first row's")
    first = None
    for clients, cohort, count in [(10, 10, 20), (1000, 10, 20), (1000, 100, 20), (1000, 10, 200)]:
        case = [f"partition.clients={clients}", f"cohort={cohort}", f"rounds={count}"]
        peak = fedrun(base + case).megabytes
        first = first or peak
        row(clients, cohort, count, f"{peak:.0f}", f"{peak / first:.2f}")


def main() -> None:
    known = [*WORKLOADS, "pfl", "job", "stages", "itself", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(known)}; by default all")
    parser.add_argument("--repeats", type=int, default=2, help="launches of each side")
    options = parser.parse_args()
    parts = options.parts or known
    if unknown := set(parts) - set(known):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    if workloads := [name for name in WORKLOADS if {name, "pfl"} & set(parts)]:
        beside_pfl(workloads, options.repeats)
    for name, part in {"job": whole_job, "stages": stages, "itself": beside_itself}.items():
        if name in parts:
            part(options.repeats)
    if "memory" in parts:
        memory()


if __name__ == "__main__":
    main()
