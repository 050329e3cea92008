"""Find the cores, GPUs and memory that a job may use, and how many are worth using."""

import math
import os
import re
import warnings
from dataclasses import dataclass, field

import torch

from fedrun.config.schema import Settings
from fedrun.errors import UsageError
from fedrun.support import console, limits, private_torch

# With less arithmetic per round, one more worker or thread costs more time than it saves.
_FLOPS_PER_WORKER = {"cpu": 5e9, "cuda": 1e12}
_FLOPS_PER_THREAD = 1e8
_BYTES_PER_WORKER = 1.5e9


@dataclass(frozen=True)
class Resources:
    cores: int
    gpus: list[int]  # empty for a run on the CPU
    memory: float  # bytes of host memory
    gpu_share: float = 1.0  # below 1 if several jobs share a GPU
    ulimit: limits.Ulimit = field(default_factory=limits.Ulimit)
    slots: int = 1  # the number of jobs that share the machine

    def summary(self) -> list:
        """Return all of this that can change a result."""
        cards = [torch.cuda.get_device_name(gpu) for gpu in self.gpus]
        return [self.cores, cards, self.memory, self.gpu_share]

    def device(self, local_rank: int) -> torch.device:
        if self.gpus and local_rank >= len(self.gpus):
            raise UsageError(
                f"There are more workers on this machine than its {len(self.gpus)} GPUs. "
                "Lower workers (or torchrun's --nproc-per-node), or set device=cpu."
            )
        return torch.device(f"cuda:{self.gpus[local_rank]}" if self.gpus else "cpu")

    def workers(self, flops: float, cohort: int) -> int:
        useful = flops / _FLOPS_PER_WORKER["cuda" if self.gpus else "cpu"]
        fit_in_memory = self.memory / _BYTES_PER_WORKER
        return max(1, int(min(len(self.gpus) or self.cores, cohort, useful, fit_in_memory)))

    def threads(self, flops: float, workers: int) -> int:
        requested = os.environ.get("OMP_NUM_THREADS", "")
        limit = int(requested) if requested.isdigit() else self.cores
        return max(1, int(min(self.cores // workers, limit, flops / workers / _FLOPS_PER_THREAD)))

    def chunk_memory(self, device: torch.device) -> float:
        """Return how many bytes the clients that train together may take."""
        if device.type != "cuda":
            return 512e6
        # Use the total memory, because the free memory differs from run to run.
        return 0.4 * self.gpu_share * torch.cuda.get_device_properties(device).total_memory


def find_resources(settings: Settings, slot: int = 0, slots: int = 1) -> Resources:
    usable = _usable_gpus(settings.device)
    gpus = usable[slot % len(usable) :: slots] if usable else []
    _check_precision(settings.precision, gpus)
    jobs_per_gpu = math.ceil(slots / max(len(usable), 1))
    cores, memory = max(1, limits.cores() // slots), limits.memory() / slots
    return Resources(cores, gpus, memory, 1 / jobs_per_gpu, limits.remaining_ulimit(), slots)


def _usable_gpus(device: str) -> list[int]:
    count = 0 if device == "cpu" else torch.cuda.device_count()
    with warnings.catch_warnings(record=True, action="always") as caught:
        cuda_fails = count > 0 and not torch.cuda.is_available()
    if cuda_fails:
        cause = str(caught[0].message) if caught else "CUDA does not start."
        _refuse_or_warn(
            device,
            f"cannot use this machine's GPU. {cause.partition(' (Triggered')[0]} Update the "
            "driver, or install a PyTorch build for its CUDA version",
        )
        return []

    _, _, index = device.partition(":")
    if device.startswith("cuda") and int(index or 0) >= count:
        raise UsageError(
            f"device={device}, but PyTorch {torch.__version__} sees {count} GPUs. "
            "Set device=cpu, or check the driver and CUDA_VISIBLE_DEVICES."
        )
    selected = [int(index)] if index else list(range(count))
    usable = [gpu for gpu in selected if _has_kernels(gpu)]
    if selected and not usable:
        major, minor = torch.cuda.get_device_capability(selected[0])
        _refuse_or_warn(
            device,
            f"has no kernels for the {torch.cuda.get_device_name(selected[0])}, which is "
            f"sm_{major}{minor}. It was built for {', '.join(torch.cuda.get_arch_list())}. "
            "Install a PyTorch build for this card",
        )
    return usable


def _has_kernels(gpu: int) -> bool:
    """Return whether PyTorch was built for this GPU.

    A binary (sm_80) also runs on later cards of its major version, and PTX (compute_80) on all
    later cards. A build that lists neither, such as one for AMD, is assumed to work.
    """
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns of this too, and goes on.
        card = torch.cuda.get_device_capability(gpu)
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not builds or any(
        card >= (int(major), int(minor)) and (kind == "compute" or card[0] == int(major))
        for kind, major, minor in builds
    )


def _refuse_or_warn(device: str, problem: str) -> None:
    problem = f"PyTorch {torch.__version__} {problem}"
    if device != "auto":
        raise UsageError(f"{problem}, or set device=cpu.")
    console.warn(f"{problem}. This run uses the CPU, as device=cpu would.")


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
