"""Run a reading function over many requests, here or ahead of time in other processes."""

import fcntl
import io
import multiprocessing
import os
import pickle
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fedrun.data.streaming.items import ItemBatch, ItemReader, Request
from fedrun.errors import UsageError
from fedrun.support import signals

T = TypeVar("T")
_MAX_AUTO_PROCESSES = 8
_LEAST_SECONDS = 1.0  # Processes would cost more than they save on less reading than this.
_LEAST_SECONDS_PER_ITEM = 2e-4  # Passing a batch between processes takes a few milliseconds.


def count_processes(setting: int | str, seconds_per_item: float, items: float, cores: int) -> int:
    """Resolve engine.loaders. A timing may decide, because the number changes no result."""
    if multiprocessing.current_process().daemon:  # Such a process may not start others.
        return 0
    if isinstance(setting, int):
        return setting
    is_slow = seconds_per_item > max(_LEAST_SECONDS_PER_ITEM, _LEAST_SECONDS / max(items, 1))
    return min(cores, _MAX_AUTO_PROCESSES) if is_slow and cores > 1 else 0


class Loader(Generic[T]):
    """Calls `read` for each request, either directly or ahead of time in other processes.

    Use it in a `with` block. The processes stop when the block ends.
    """

    def __init__(self, read: Callable[[Any], T], processes: int = 0) -> None:
        self._read, self.processes = read, processes
        self._requests: list[Any] = []
        self._loader: DataLoader | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self._loader = None  # PyTorch stops the processes when the loader is freed.

    def map(self, requests: Sequence[Any]) -> Iterator[T]:
        """Yield the results in order. Starting another `map` abandons this one."""
        if not self.processes or len(requests) < 2:
            yield from map(self._read, requests)
            return
        self._requests[:] = requests
        with warnings.catch_warnings(action="ignore"):  # It warns of more processes than cores.
            self._loader = self._loader if self._loader is not None else self._start()
            results = iter(self._loader)
        try:
            for result in map(pickle.loads, results):
                if isinstance(result, UsageError):
                    raise result
                yield result
        finally:
            del results  # An error's traceback would keep the processes alive.

    def _start(self) -> DataLoader:
        return DataLoader(
            _Results(self._read),
            batch_size=None,
            sampler=self._requests,
            num_workers=self.processes,
            collate_fn=lambda result: result,
            worker_init_fn=_prepare_process,
            multiprocessing_context="fork",  # So the Dataset is neither pickled nor copied.
            generator=torch.Generator(),  # Otherwise it would draw from the global one.
            persistent_workers=True,
        )


class BatchLoader(Loader[ItemBatch]):
    def __init__(self, reader: ItemReader, processes: int = 0) -> None:
        super().__init__(reader.read, processes)
        self.not_finite = ""  # names the latest item that held NaN or infinity

    def batches(self, requests: Sequence[Request]) -> Iterator[ItemBatch]:
        for batch in self.map(requests):
            self.not_finite = batch.not_finite or self.not_finite
            yield batch


class _Results(Dataset):
    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read = read

    def __getitem__(self, request: Any) -> bytes:
        try:
            result = self._read(request)
        except UsageError as error:  # If it were raised, PyTorch would put a traceback in its text.
            result = error
        file = (
            io.BytesIO()
        )  # Unpickled, tensors would go through /dev/shm, which is often too small.
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(result)
        return file.getvalue()


class _Pickler(pickle.Pickler):
    """Sends a plain tensor as a NumPy array, which is several times as fast."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.is_contiguous():
            with suppress(TypeError, RuntimeError):  # NumPy lacks some types and layouts.
                return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def _prepare_process(_number: int) -> None:
    # The parent decides when to stop, so that it can save the last whole round first.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signals.exit_with_parent()
    _reopen_files()


def _reopen_files() -> None:
    """Open anew each file that is open for reading. Forked processes would share its position."""
    for link in list(Path("/proc/self/fd").glob("*")):
        descriptor = int(link.name)
        with suppress(OSError):
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            if link.is_file() and mode == os.O_RDONLY:
                reopened = os.open(link, os.O_RDONLY)
                os.lseek(reopened, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(reopened, descriptor)
                os.close(reopened)
