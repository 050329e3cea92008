"""The process that calls fedrun, and the machine that it runs on."""

import os
import random
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import SoftFileLock
from hydra.core.config_store import ConfigStore
from support import cli, record_of, refused, settings_of, uneven

import fedrun
from fedrun.engine.machine import hardware, process
from fedrun.support import limits, signals


def global_state():
    return {
        "random": random.getstate(),
        "numpy": np.random.get_state()[1].tolist(),
        "torch": torch.get_rng_state().tolist(),
        "dtype": torch.get_default_dtype(),
        "threads": torch.get_num_threads(),
        "path": list(sys.path),
        "environment": dict(os.environ),
        "user modules": "user_code" in sys.modules,
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGHUP)],
        "schema": ConfigStore.instance().load("schema.yaml").node,
    }


@pytest.mark.slow
def test_the_callers_state_is_as_it_was(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    ConfigStore.instance().store("schema", {"mine": 1})
    Path("user_code.py").write_text("from odd_models import Meddles")
    model = "model=custom model._target_=user_code.Meddles"
    line = f"{uneven()} {model} rounds=1 workers=2 threads=2"
    before = global_state()
    with torch.no_grad():
        assert fedrun.run([*line.split(), "device=cpu"]).status == "finished"
    assert global_state() == before


def test_a_hang_up_is_left_alone_under_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with signals.interruptible():
            assert signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_driver_that_is_too_old(monkeypatch, capsys):
    def fails():
        warnings.warn("The NVIDIA driver on your system is too old (Triggered at x)", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", fails)
    assert cli(f"{uneven()} rounds=0 name=run") == 0
    assert "too old Update the driver" in capsys.readouterr().err.replace(".", "")
    assert record_of("outputs/run")["device"] == "cpu"
    assert "or set device=cpu" in refused("device=cuda", capsys)


def pretend_cards(monkeypatch, cards, builds):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", cards.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda gpu: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_arch_list", builds.split)


def test_a_card_that_torch_has_no_kernels_for(monkeypatch, capsys):
    pretend_cards(monkeypatch, [(7, 0)], "sm_75 sm_80")
    reason = "no kernels for the Tesla V100, which is sm_70. It was built for sm_75, sm_80."
    assert cli(f"{uneven()} rounds=1 name=run") == 0
    assert reason in capsys.readouterr().err
    assert record_of("outputs/run")["device"] == "cpu"
    assert reason in refused("device=cuda", capsys)


@pytest.mark.parametrize(
    ("builds", "usable"),
    [
        ("sm_75 sm_80 sm_90", [1, 2, 3]),
        ("sm_86 sm_100 sm_120", [2, 4]),
        ("sm_70 compute_90", [0, 3, 4]),
        ("sm_90a", [3]),
        ("gfx90a gfx942", [0, 1, 2, 3, 4]),
    ],
)
def test_only_cards_with_kernels_are_used(builds, usable, monkeypatch):
    pretend_cards(monkeypatch, [(7, 0), (8, 0), (8, 9), (9, 0), (12, 0)], builds)
    assert hardware.find_resources(settings_of("device=auto")).gpus == usable


def test_on_a_gpu_attention_is_deterministic_and_anything_else_says_that_it_is_not(capsys):
    """These are torch's flags alone, which need no GPU."""
    with process.deterministic_cuda(), warnings.catch_warnings(action="default"):
        assert not torch.backends.cuda.flash_sdp_enabled()
        assert not torch.backends.cuda.mem_efficient_sdp_enabled()
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
    assert "put_ has no deterministic kernel" in capsys.readouterr().err
    assert torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize("allowed", [False, True])
def test_a_model_may_set_cudnn_flags(allowed):
    before = torch.backends.cudnn.conv.fp32_precision
    with process.tf32(allowed):
        with torch.backends.cudnn.flags(enabled=False):
            pass
        assert torch.backends.cudnn.allow_tf32 == torch.backends.cuda.matmul.allow_tf32 == allowed
    assert torch.backends.cudnn.conv.fp32_precision == before


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/step", {"job/memory.max": "4000", "job/cpu.max": "350000 100000"}),
        (
            "4:memory:/slurm/job/step\n1:cpu,cpuacct:/slurm/job\n0::/",
            {
                "memory/slurm/job/memory.limit_in_bytes": "4000",
                "cpu/slurm/job/cpu.cfs_quota_us": "350000",
                "cpu/slurm/job/cpu.cfs_period_us": "100000",
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_control_groups_of_either_version_limit_cores_and_memory(groups, files, monkeypatch):
    for name, content in (files | {"cgroup": groups}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(limits, "CGROUP_FILE", Path("cgroup"))
    monkeypatch.setattr(limits, "CGROUP_ROOT", Path())
    assert (limits.cores(), limits.memory()) == (3, 4000)


def test_a_lock_that_a_killed_run_has_left_names_the_file_to_delete(monkeypatch, capsys):
    monkeypatch.setattr("fedrun.runs.storage.FileLock", SoftFileLock)
    Path("outputs/run").mkdir(parents=True)
    Path("outputs/run/.lock").write_text("12345\nanother-node\n")
    assert f"delete {Path('outputs/run/.lock').resolve()}" in refused("name=run", capsys)


def test_windows_is_pointed_to_wsl(monkeypatch, capsys):
    monkeypatch.setattr(limits, "sys", type("Windows", (), {"platform": "win32"}))
    assert refused("rounds=1", capsys).count("\n") == 1
    with pytest.raises(fedrun.UsageError, match="WSL"):
        fedrun.run([])
