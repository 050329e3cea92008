"""What this process may use, how much of it pays, and setting torch up for it."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fedrun.config.schema import Settings
from fedrun.errors import UsageError
from fedrun.support import private_torch

# Arithmetic per round below which one more process, or one more thread, costs more than it saves.
_FLOPS_PER_WORKER = {"cpu": 1e10, "cuda": 1e12}
_FLOPS_PER_THREAD = 1e8
_BYTES_PER_WORKER = 1.5e9


@dataclass(frozen=True)
class Allowance:
    cores: int
    gpus: list[int]  # empty for a run on the CPU
    memory: float  # of the host
    gpu_share: float = 1.0

    def device(self, local_rank: int) -> torch.device:
        if self.gpus and local_rank >= len(self.gpus):
            raise UsageError(
                f"There are more workers on this machine than its {len(self.gpus)} GPUs. "
                "Lower workers (or torchrun's --nproc-per-node), or set device=cpu."
            )
        return torch.device(f"cuda:{self.gpus[local_rank]}" if self.gpus else "cpu")

    def workers(self, flops: float, cohort: int) -> int:
        pays = flops / _FLOPS_PER_WORKER["cuda" if self.gpus else "cpu"]
        fits = self.memory / _BYTES_PER_WORKER
        return max(1, int(min(len(self.gpus) or self.cores, cohort, pays, fits)))

    def threads(self, flops: float, workers: int) -> int:
        asked = os.environ.get("OMP_NUM_THREADS", "")
        most = int(asked) if asked.isdigit() else self.cores
        return max(1, int(min(self.cores // workers, most, flops / workers / _FLOPS_PER_THREAD)))

    def chunk_memory(self, device: torch.device) -> float:
        if device.type != "cuda":
            return 512e6
        # Of the card's total, since what is free differs from run to run.
        return 0.4 * self.gpu_share * torch.cuda.get_device_properties(device).total_memory


def allowance(settings: Settings, slot: int = 0, slots: int = 1) -> Allowance:
    """This job's part of the machine, as one of `slots` jobs side by side."""
    count = 0 if settings.device == "cpu" else torch.cuda.device_count()
    _, _, index = settings.device.partition(":")
    if settings.device.startswith("cuda") and int(index or 0) >= count:
        raise UsageError(
            f"device={settings.device}, but PyTorch {torch.__version__} sees {count} GPUs. "
            "Set device=cpu, or check the driver and CUDA_VISIBLE_DEVICES."
        )
    visible = [int(index)] if index else list(range(count))
    gpus = visible[slot % len(visible) :: slots] if visible else []
    _check_precision(settings.precision, gpus)
    jobs_per_gpu = -(-slots // max(len(visible), 1))
    return Allowance(max(1, cores() // slots), gpus, _memory() / slots, 1 / jobs_per_gpu)


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [limit.split() for limit in _cgroup("cpu.max")]
    quotas += map(
        list, zip(_cgroup("cpu/cpu.cfs_quota_us"), _cgroup("cpu/cpu.cfs_period_us"), strict=False)
    )
    limits = [int(quota) // int(period) for quota, period in quotas if quota.isdigit()]
    return max(1, min([allowed or 1, *limits]))


def _memory() -> float:
    limits = [*_cgroup("memory.max"), *_cgroup("memory/memory.limit_in_bytes")]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def _cgroup(name: str, root: Path = Path("/sys/fs/cgroup")) -> list[str]:
    """That file's content in this process's control group and in each one above it."""
    own = Path()
    with suppress(OSError, IndexError):
        own = Path(Path("/proc/self/cgroup").read_text().split("0::/")[1].strip())
    paths = [root / folder / name for folder in (own, *own.parents)]
    return [path.read_text().strip() for path in paths if path.is_file()]


def _check_precision(precision: str, gpus: list[int]) -> None:
    if precision not in ("tf32", "bf16"):
        return
    if gpus:
        native = all(torch.cuda.get_device_capability(gpu) >= (8, 0) for gpu in gpus)
    else:
        native = precision == "bf16" and private_torch.cpu_has_bf16()
    if not native:
        cpus = ", or a CPU with AVX-512 BF16" if precision == "bf16" else ""
        raise UsageError(
            f"precision={precision} needs an NVIDIA GPU from Ampere on{cpus}. Here it would be "
            "emulated, slowly, or ignored. Use precision=fp32."
        )


@contextmanager
def configured(device: torch.device, precision: str, threads: int) -> Iterator[None]:
    """Torch's global settings for one run, put back afterwards."""
    _keep_freed_memory()
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        if device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.enter_context(torch.cuda.device(device))
            # Autograd's own thread starts without a CUDA context, and cuBLAS warns of that.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            was_deterministic = torch.are_deterministic_algorithms_enabled()
            stack.callback(torch.use_deterministic_algorithms, was_deterministic)
            torch.use_deterministic_algorithms(True, warn_only=True)
            # That mode also fills every new tensor with NaN, to show reads of unwritten memory.
            filling: Any = torch.utils.deterministic
            stack.callback(
                setattr, filling, "fill_uninitialized_memory", filling.fill_uninitialized_memory
            )
            filling.fill_uninitialized_memory = False
            backends: Any = torch.backends  # whose stubs lack these settings
            for backend in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "tf32" if precision == "tf32" else "ieee"
        yield


def _keep_freed_memory() -> None:
    """By default glibc hands large blocks back at once, and every step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**28)
