"""Real processes on loopback."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    arrays,
    assert_same_run,
    cli,
    exit_status,
    metrics_of,
    processes_in,
    record_of,
    refused,
    small_cifar,
    start,
    torchrun,
    uneven,
    wait_for_round,
)

import fedrun
from fedrun.engine.machine import process as machine
from fedrun.engine.machine.ranks import Ranks
from fedrun.errors import FedrunError

NET = "model=custom model._target_=toys.conv_net"


@pytest.mark.slow
def test_all_ways_to_spread_the_work_agree_and_each_repeats_itself():
    """With dropout, augmentation and BatchNorm. A cohort of 2 leaves a rank with no client."""
    split = "partition.convention=per_class partition.clients=5 client.batch_size=4"
    line = (
        f"{small_cifar()} {NET} {split} algo=fedpa algo.burn_in_rounds=1 rounds=3 "
        "precision=fp64 device=cpu"
    )
    # checkpoint.every changes no result, so sweeping it runs everything twice.
    sweep = f"-m {line} cohort=2,5 checkpoint.every=1,2"
    ranks = torchrun(3, f"{sweep} name=torchrun")
    assert cli(f"{sweep} name=alone engine.batch_clients=1") == 0
    assert cli(f"{sweep} name=batched engine.batch_clients=5") == 0
    assert cli(f"{sweep} name=workers workers=2 cohort=5") == 0
    output = ranks.communicate(timeout=300)[0]
    assert ranks.returncode == 0, output
    assert output.count("workers=3") == output.count("[4/4]") == 1  # Only rank 0 speaks.
    for way in ("alone", "batched", "workers", "torchrun"):
        for first in Path("outputs", way).glob("*every=1"):
            cohort = record_of(first)["settings"]["cohort"]
            assert_same_run(first, first.with_name(first.name[:-1] + "2"))
            assert_same_run(first, f"outputs/alone/cohort={cohort},checkpoint.every=1", 1e-8)
    assert len(list(Path("outputs").glob("*/*/model.pt"))) == 14


@pytest.mark.slow
def test_large_client_states_reach_every_rank():
    line = (
        "algo=scaffold compress=topk model=mlp model.width=100 rounds=3 precision=fp64 device=cpu"
    )
    assert cli(f"{line} workers=1 name=one") == cli(f"{line} workers=2 name=two") == 0
    assert_same_run("outputs/one", "outputs/two", 1e-8)


@pytest.mark.slow
def test_f1_is_pooled_over_two_ranks():
    x, y = np.eye(2)[[0, 0, 1, 0]], [0, 0, 1, 1]
    line = (
        f"{arrays(x, y, [0, 0, 1, 1], x_test=x, y_test=y)} model=custom model._target_=toys.Fixed"
    )
    hook = sys.excepthook
    result = fedrun.run(f"{line} rounds=0 workers=2 device=cpu".split())
    assert sys.excepthook is hook
    assert result.metrics[0]["test/macro_f1"] == pytest.approx(0.7333, abs=1e-4)


def eventually_gone():
    deadline = time.monotonic() + 60
    while processes_in(".") and time.monotonic() < deadline:
        time.sleep(0.05)
    return not processes_in(".")


@pytest.mark.skipif(not Path("/proc").is_dir(), reason="needs /proc")
@pytest.mark.slow
def test_a_dead_worker_ends_the_run_with_a_message_and_a_checkpoint():
    process = start(
        f"{uneven()} workers=2 device=cpu rounds=1000000 name=run", LOCAL_WORLD_SIZE="1"
    )
    wait_for_round("outputs/run", 3)
    [worker] = [
        p
        for p in processes_in(".")
        if "fedrun.engine.worker" in Path(f"/proc/{p}/cmdline").read_text()
    ]
    assert "LOCAL_WORLD_SIZE=2" in Path(f"/proc/{worker}/environ").read_text().split("\0")
    os.kill(worker, signal.SIGKILL)
    assert exit_status(process) == 1
    message = Path("stderr.txt").read_text()
    assert "Traceback" not in message
    assert "Worker 1 was killed" in message or "rank has died" in message
    record = record_of("outputs/run")
    assert (record["status"], record["round"]) == ("failed", metrics_of("outputs/run")[-1]["round"])
    assert eventually_gone()


@pytest.mark.skipif(not Path("/proc").is_dir(), reason="needs /proc")
@pytest.mark.slow
def test_a_dead_rank_under_torchrun_leaves_no_process():
    job = torchrun(2, f"{uneven()} device=cpu rounds=1000000 name=run")
    wait_for_round("outputs/run", 3)
    [rank] = [
        p
        for p in processes_in(".")
        if "\0RANK=1\0" in "\0" + Path(f"/proc/{p}/environ").read_text()
    ]
    os.kill(rank, signal.SIGKILL)
    job.communicate(timeout=120)
    assert job.returncode != 0
    assert record_of("outputs/run")["round"] >= 3
    assert eventually_gone()


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 GiB"), "^Out of memory.*2 GiB"),
        (torch.distributed.DistBackendError("NCCL error\nCuda failure 'out of memory'"), "^Out of"),
        (torch.AcceleratorError("CUDA error: an illegal memory access"), "^CUDA error"),
        (RuntimeError("[pair.cc:1] Connection closed by peer"), "^Another rank has died"),
    ],
)
def test_a_reduction_that_fails_names_the_true_cause(error, message, monkeypatch):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(Ranks, "gather", lambda ranks, value: [value, value])
    monkeypatch.setattr(torch.distributed, "all_reduce", fail)
    with pytest.raises((FedrunError, RuntimeError), match=message), machine.explain_out_of_memory():
        Ranks(size=2).sum([{"delta": torch.ones(3)}], torch.device("cpu"))


def test_a_rank_without_room_for_another_ranks_sum_is_out_of_memory(monkeypatch):
    too_large = {(0, "delta"): ((2**58,), torch.float32)}
    monkeypatch.setattr(Ranks, "gather", lambda ranks, value: [value, too_large])
    with pytest.raises(FedrunError, match=r"^Out of memory"), machine.explain_out_of_memory():
        Ranks(size=2).sum([{}], torch.device("cpu"))


@pytest.mark.slow
def test_a_worker_that_runs_out_of_memory_says_so(capfd):
    algo = "algo=custom algo._target_=gpu_parts.ShortOfMemory"
    assert cli(f"{uneven()} {algo} workers=2 device=cpu rounds=1") == 1
    message = capfd.readouterr().err
    assert "error in a worker: Out of memory" in message and "Traceback" not in message


def test_a_rank_without_a_meeting_point_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    assert "MASTER_ADDR is not set" in refused("rounds=1", capsys)
