"""Room on disk for clients' state that would outgrow memory. The system pages it in and out."""

import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedrun.data.io.cache import cache_folder
from fedrun.errors import UsageError
from fedrun.support import console

_BLOCK_BYTES = 2**26
_SMALL_BYTES = 4096  # Less than a page stays in memory.

StoreTensor = Callable[[Tensor], Tensor]  # makes the copy of a tensor that a client keeps


def in_memory(value: Tensor) -> Tensor:
    return value.to("cpu", copy=True)


class Spill:
    """Its files have no names, so they vanish however the process ends."""

    def __init__(self, most_bytes: float) -> None:
        self._folder = cache_folder()  # /tmp may be memory itself.
        self._folder.mkdir(parents=True, exist_ok=True)
        if most_bytes > (free := shutil.disk_usage(self._folder).free):
            raise UsageError(
                f"The clients' state grows to {console.size(most_bytes)}, too much for memory, "
                f"and {self._folder} has {console.size(free)} free. Set FEDRUN_DATA to a larger "
                "disk, or use fewer clients or a smaller model."
            )
        self._free: dict[int, list[np.ndarray]] = defaultdict(list)  # by size

    def __call__(self, value: Tensor) -> Tensor:
        """A copy on disk, whose room is used again once nothing refers to it."""
        if value.nbytes < _SMALL_BYTES:
            return in_memory(value)
        free = self._free[value.nbytes]
        if not free:
            shape = max(1, _BLOCK_BYTES // value.nbytes), value.nbytes
            with tempfile.TemporaryFile(dir=self._folder) as file:
                free.extend(np.asarray(np.memmap(file, np.uint8, "w+", shape=shape)))
        room = free.pop()
        lease = room[:]
        weakref.finalize(lease, free.append, room)
        return torch.from_numpy(lease).view(value.dtype).view(value.shape).copy_(value)
