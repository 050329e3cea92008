"""Choose how many of a sweep's jobs run at once. Each gets an equal share of the machine, a slot.

The choice follows from sizes and never from a timing, because a job's share decides its rounding.
"""

import math
import resource
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fedrun.config import values
from fedrun.engine.machine import hardware, process
from fedrun.engine.setup.experiment import Experiment
from fedrun.runs.folder import Job, working_in
from fedrun.runs.shared import CommonRounds
from fedrun.support import limits, private_torch, signals

_SCALING = 0.7  # A job runs about c^0.7 times as fast on c cores as on one.
_NOT_ABOUT_SIZE = ("seed", "partition.seed", "label", "stop.", "logger.")


class Footprint(NamedTuple):
    """What a job needs. A unit is a GPU if the job has any, and otherwise a core."""

    flops: float  # per round
    memory: float  # bytes
    units: int  # that the machine has
    useful_units: int  # that the job would take if it ran alone
    least_units: int  # that `workers` and `threads` ask for


def kind_of(job: Job) -> str:
    """Return a text that is equal for jobs which differ only in seeds and rates."""
    used = values.used(job.settings).items()
    kept = {key: value for key, value in used if not key.startswith(_NOT_ABOUT_SIZE)}
    return repr({key: value for key, value in kept.items() if not _is_rate(key, value)})


def _is_rate(key: str, value: object) -> bool:
    return isinstance(value, float) and not key.startswith(("data.", "model.", "cohort"))


def can_run_here(job: Job) -> bool:
    """Return false in a fork of a process that has started CUDA, if the job wants a GPU."""
    wants_gpu = job.settings.device != "cpu" and torch.cuda.device_count() > 0
    return not (wants_gpu and private_torch.is_fork_of_cuda_process())


def measure(job: Job) -> Footprint:
    """Set the job up, and return its footprint."""
    settings = job.settings
    try:
        with signals.interruptible(), working_in(job.workdir), process.restore_global_state():
            resources, needs = hardware.find_resources(settings), Experiment(settings).needs
            workers = needs.workers(resources)
    except Exception:  # The job will fail at once, and say why.
        return Footprint(0, 0, limits.cores(), 1, 1)
    # The peak so far covers the libraries, the model and the data, even inside a user's Dataset.
    loaded = math.ceil(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20) * 2**30
    least_workers = 1 if settings.workers == "auto" else settings.workers
    memory = least_workers * (loaded + needs.training_bytes)
    if resources.gpus:
        return Footprint(needs.flops_per_round, memory, len(resources.gpus), workers, least_workers)
    threads = least_threads = settings.threads
    if threads == "auto" or least_threads == "auto":
        threads, least_threads = resources.threads(needs.flops_per_round, workers), 1
    useful, least = workers * threads, least_workers * least_threads
    return Footprint(needs.flops_per_round, memory, resources.cores, useful, least)


def count_slots(jobs: Sequence[Job], footprints: Sequence[Footprint]) -> int:
    """Return the number of jobs at a time with which the sweep should end soonest."""
    _, memories, all_units, all_useful, all_least = zip(*footprints, strict=True)
    units, useful = min(all_units), max(all_useful)
    most = min(len(jobs), units // max(all_least), limits.memory() // max(*memories, 1))

    # A long job, or one that others wait for, keeps the sweep from using many slots.
    common = CommonRounds(jobs)
    whole = [size.flops * job.settings.rounds for job, size in zip(jobs, footprints, strict=True)]
    saved = sum(size.flops * common.with_earlier(at) for at, size in enumerate(footprints))
    width = max(round((sum(whole) - saved) / max(*whole, 1)), min(len(jobs), units // useful), 1)

    def duration(slots: int) -> float:
        return math.ceil(width / slots) / min(useful, max(units // slots, 1)) ** _SCALING

    return min(range(1, max(int(most), 1) + 1), key=duration)
