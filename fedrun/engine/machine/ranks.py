"""The processes of one run, on `torch.distributed`.

Rank 0 reads the command line and owns the folder. The others, whether it started them or
torchrun did, only follow the jobs that it broadcasts.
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
_PICKLED_BYTES = 2**16


@dataclass
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    in_step: bool = True  # false once this rank has left a job that the others are still in
    _nccl: Any = None

    def broadcast(self, value: Any = None) -> Any:
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            with self._together():
                dist.broadcast_object_list(box)
        return box[0]

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            with self._together():
                dist.all_gather_object(values, value)
        return values

    def each_rank(self, tensors: dict[Any, Tensor]) -> Iterator[tuple[Any, Tensor]]:
        """All ranks' host tensors. Large ones go as they are, which pickling would copy thrice."""
        if self.size == 1:
            yield from tensors.items()
            return
        forms = {k: v.to("meta") if v.nbytes > _PICKLED_BYTES else v for k, v in tensors.items()}
        for rank, of_rank in enumerate(self.gather(forms)):
            for key, form in of_rank.items():
                value = tensors[key] if rank == self.rank else form
                yield key, self._sent_by(rank, value) if form.is_meta else value

    def _sent_by(self, rank: int, value: Tensor) -> Tensor:
        """That rank's tensor, of which the others give only the shape and type."""
        is_own = rank == self.rank
        value = value.contiguous() if is_own else torch.empty(value.shape, dtype=value.dtype)
        with _lost_rank_explained():
            dist.broadcast(value.view(-1).view(torch.uint8), rank)
        return value

    def sum(self, groups: Sequence[Named], device: torch.device) -> list[Named]:
        """Add up each group's tensors by name. A rank that had no work holds none of them."""
        if self.size == 1:
            return list(groups)
        own = {
            (at, name): value for at, group in enumerate(groups) for name, value in group.items()
        }
        forms = self.gather({key: (value.shape, value.dtype) for key, value in own.items()})
        if device.type == "cuda" and self._nccl is None:
            self._nccl = dist.new_group(backend="nccl", timeout=_TIMEOUT)
        known = {key: form for of_rank in forms for key, form in of_rank.items()}
        sums: list[Named] = [{} for _ in groups]
        with _lost_rank_explained():
            for (at, name), (shape, dtype) in sorted(known.items()):
                if (value := own.get((at, name))) is None:
                    value = torch.zeros(shape, dtype=dtype, device=device)
                sums[at][name] = value.contiguous()
                dist.all_reduce(sums[at][name], group=self._nccl if device.type == "cuda" else None)
        return sums

    @contextmanager
    def _together(self) -> Iterator[None]:
        """Wait for the others in Python, where signals arrive, and not inside a collective."""
        if not self.in_step:
            raise WorkerLost("An earlier job failed and left the ranks out of step.")
        with _lost_rank_explained():
            arrival = dist.all_reduce(torch.zeros(1, dtype=torch.int32), async_op=True)
            began = time.monotonic()
            while not arrival.is_completed():
                time.sleep(min(0.05, (time.monotonic() - began) / 100))
            arrival.wait()
            yield


@contextmanager
def _lost_rank_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
            raise  # The cause lies with this rank.
        cause = str(error).partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
        raise WorkerLost(f"Another rank has died or cannot be reached ({cause}).") from None


def under_torchrun() -> bool:
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def joined(store_path: str | None = None) -> Ranks:
    """This process's place among the ranks that its environment describes."""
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
    local_rank, local_size = (
        os.environ.get("LOCAL_RANK", rank),
        os.environ.get("LOCAL_WORLD_SIZE", size),
    )
    return Ranks(rank, size, int(local_rank), int(local_size))


def leave() -> None:
    """Without this, gloo's threads can abort the process while Python shuts down."""
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def started(size: int) -> Iterator[Ranks]:
    """Become rank 0 of `size` local processes. None of the others outlives the block."""
    if size == 1:
        yield Ranks()
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    ranks = Ranks(0, size, 0, size)
    workers: list[subprocess.Popen] = []

    def check(_signal: int = 0) -> None:
        for rank, worker in enumerate(workers, 1):
            if (status := worker.poll()) is not None:
                how = (
                    f"was killed by signal {-status}"
                    if status < 0
                    else f"ended with status {status}"
                )
                workers.remove(worker)
                signals.throw(WorkerLost(f"Worker {rank} {how}."))

    def stop() -> None:
        for worker in workers:
            with worker:
                worker.kill()
        if ranks._nccl is not None:  # An orderly shutdown would wait for the dead workers.
            private_torch.abort_group(ranks._nccl)
        leave()

    with ExitStack() as stack:
        store_path = f"{stack.enter_context(tempfile.TemporaryDirectory(prefix='fedrun-'))}/store"
        store = dist.FileStore(store_path, size)
        stack.callback(stop)
        stack.enter_context(signals.handling(signal.SIGCHLD, check))
        environment = os.environ | {
            **startup.thread_variables(),
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),  # A torchrun of one rank has set it to 1.
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        for rank in range(1, size):
            command = [sys.executable, "-P", "-m", "fedrun.engine.worker", store_path]
            own = environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            # The pipe closes when this process dies, however it dies, and the worker then exits.
            workers.append(
                subprocess.Popen(command, stdin=subprocess.PIPE, env=own, process_group=0)
            )
        while not store.check([f"ready {rank}" for rank in range(1, size)]):
            check()
            time.sleep(0.02)
        # A new group wraps this hook, and would label the caller's later tracebacks as a rank's.
        stack.callback(setattr, sys, "excepthook", sys.excepthook)
        dist.init_process_group("gloo", store=store, rank=0, world_size=size, timeout=_TIMEOUT)
        yield ranks
