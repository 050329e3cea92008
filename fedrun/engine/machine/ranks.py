"""Start the processes (ranks) of a run, and exchange values between them with `torch.distributed`.

Rank 0 reads the command line and writes the run's folder. The other ranks, whether rank 0 or
torchrun started them, only run the jobs that rank 0 broadcasts.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.engine.machine.process import is_out_of_memory
from fedrun.errors import UsageError, WorkerLost
from fedrun.support import private_torch, signals, startup

# A dead rank closes its sockets and is noticed at once. This only bounds a silent network failure.
_TIMEOUT = timedelta(hours=6)
_MAX_PICKLED_BYTES = 2**16  # Larger tensors are sent raw, since pickling copies them three times.


@dataclass
class Ranks:
    """This process's place among the ranks. Every rank must call the same methods in order."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    in_step: bool = True  # false once this rank has left a job that the others are still in
    _nccl: Any = None

    def broadcast(self, value: Any = None) -> Any:
        box = [value]
        if self.size > 1:
            with self._after_barrier():
                dist.broadcast_object_list(box)
        return box[0]

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            with self._after_barrier():
                dist.all_gather_object(values, value)
        return values

    def gather_tensors(self, tensors: dict[Any, Tensor]) -> Iterator[tuple[Any, Tensor]]:
        if self.size == 1:
            yield from tensors.items()
            return
        sent = {k: v.to("meta") if v.nbytes > _MAX_PICKLED_BYTES else v for k, v in tensors.items()}
        for rank, received in enumerate(self.gather(sent)):
            for key, tensor in received.items():
                value = tensors[key] if rank == self.rank else tensor
                yield key, self._broadcast_tensor(rank, value) if tensor.is_meta else value

    def _broadcast_tensor(self, sender: int, value: Tensor) -> Tensor:
        """Return the sender's tensor. On the other ranks, `value` only gives the shape and type."""
        is_sender = sender == self.rank
        value = value.contiguous() if is_sender else torch.empty(value.shape, dtype=value.dtype)
        with _explain_lost_rank():
            dist.broadcast(value.view(-1).view(torch.uint8), sender)
        return value

    def sum(self, groups: Sequence[Named], device: torch.device) -> list[Named]:
        """Sum each dict's tensors over the ranks, by name. A missing tensor counts as zero."""
        if self.size == 1:
            return list(groups)
        local_specs: dict[tuple[int, str], tuple] = {}
        for index, group in enumerate(groups):
            local_specs |= {(index, name): (x.shape, x.dtype) for name, x in group.items()}
        all_specs = {key: spec for specs in self.gather(local_specs) for key, spec in specs.items()}
        if device.type == "cuda" and self._nccl is None:
            self._nccl = dist.new_group(backend="nccl", timeout=_TIMEOUT)
        sums: list[Named] = [{} for _ in groups]
        with _explain_lost_rank():
            for (index, name), (shape, dtype) in sorted(all_specs.items()):
                if (value := groups[index].get(name)) is None:
                    value = torch.zeros(shape, dtype=dtype, device=device)
                total = sums[index][name] = value.contiguous()
                dist.all_reduce(total, group=self._nccl if device.type == "cuda" else None)
        return sums

    @contextmanager
    def _after_barrier(self) -> Iterator[None]:
        """Wait for all ranks before a collective call. Poll, so that signal handlers can run."""
        if not self.in_step:
            raise WorkerLost("An earlier job failed and left the ranks out of step.")
        with _explain_lost_rank():
            barrier = dist.all_reduce(torch.zeros(1, dtype=torch.int32), async_op=True)
            began = time.monotonic()
            while not barrier.is_completed():
                time.sleep(min(0.05, (time.monotonic() - began) / 100))
            barrier.wait()
            yield


@contextmanager
def _explain_lost_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
            raise  # The cause lies with this rank.
        cause = str(error).partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
        raise WorkerLost(f"Another rank has died or cannot be reached ({cause}).") from None


def under_torchrun() -> bool:
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def join_ranks(store_path: str | None = None) -> Ranks:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if not dist.is_initialized():
        store = None if store_path is None else dist.FileStore(store_path, size)
        if store:
            store.set(f"ready {rank}", "")
        elif missing := {"MASTER_ADDR", "MASTER_PORT"} - os.environ.keys():
            raise UsageError(
                f"RANK and WORLD_SIZE make this one of {size} ranks, but {min(missing)} is not "
                "set. Start the ranks with torchrun, or unset RANK to run alone."
            )
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
    local_rank = int(os.environ.get("LOCAL_RANK", rank))
    return Ranks(rank, size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", size)))


def leave_ranks() -> None:
    """Leave the process group, or gloo's threads may abort the process while Python exits."""
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def start_workers(size: int) -> Iterator[Ranks]:
    if size == 1:
        yield Ranks()
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    ranks = Ranks(0, size, 0, size)
    workers: list[subprocess.Popen] = []

    def check_workers(_signal: int = 0) -> None:
        for rank, worker in enumerate(workers, 1):
            if (status := worker.poll()) is not None:
                workers.remove(worker)
                how = "was killed by signal" if status < 0 else "ended with status"
                signals.raise_or_defer(WorkerLost(f"Worker {rank} {how} {abs(status)}."))

    def stop_workers() -> None:
        for worker in workers:
            with worker:
                worker.kill()
        if ranks._nccl is not None:  # An orderly shutdown would wait for the dead workers.
            private_torch.abort_group(ranks._nccl)
        leave_ranks()

    with ExitStack() as stack:
        store_path = stack.enter_context(tempfile.TemporaryDirectory(prefix="fedrun-")) + "/store"
        store = dist.FileStore(store_path, size)
        stack.callback(stop_workers)
        stack.enter_context(signals.use_handler(signal.SIGCHLD, check_workers))
        environment = os.environ | {
            **startup.thread_variables(),
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),  # A torchrun of one rank has set it to 1.
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        command = [sys.executable, "-P", "-m", "fedrun.engine.worker", store_path]
        for rank in range(1, size):
            env = environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            # The pipe closes when this process dies, however it dies, and the worker then exits.
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, env=env, process_group=0)
            workers.append(worker)
        while not store.check([f"ready {rank}" for rank in range(1, size)]):
            check_workers()
            time.sleep(0.02)
        # A new group wraps this hook, and would label the caller's later tracebacks as a rank's.
        stack.callback(setattr, sys, "excepthook", sys.excepthook)
        dist.init_process_group("gloo", store=store, rank=0, world_size=size, timeout=_TIMEOUT)
        yield ranks
