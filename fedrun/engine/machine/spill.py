"""Keep the clients' state in memory-mapped files, when it is too large for memory."""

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
_SMALL_BYTES = 4096  # A tensor smaller than a page stays in memory.

StoreTensor = Callable[[Tensor], Tensor]  # makes the copy of a tensor that a client keeps


def store_in_memory(value: Tensor) -> Tensor:
    return value.to("cpu", copy=True)


class DiskStore:
    """Store tensors in temporary files. These have no names, so they vanish even after a crash."""

    def __init__(self, max_bytes: float) -> None:
        self._folder = cache_folder()  # /tmp may itself be in memory.
        self._folder.mkdir(parents=True, exist_ok=True)
        if max_bytes > (free := shutil.disk_usage(self._folder).free):
            raise UsageError(
                f"The clients' state grows to {console.size(max_bytes)}, too much for memory, "
                f"and {self._folder} has {console.size(free)} free. Set FEDRUN_DATA to a larger "
                "disk, or use fewer clients or a smaller model."
            )
        self._free_slots: dict[int, list[np.ndarray]] = defaultdict(list)  # by size in bytes

    def __call__(self, value: Tensor) -> Tensor:
        """Return a copy of the tensor on disk. Its space is reused once the copy is freed."""
        if value.nbytes < _SMALL_BYTES:
            return store_in_memory(value)
        free_slots = self._free_slots[value.nbytes]
        if not free_slots:
            shape = max(1, _BLOCK_BYTES // value.nbytes), value.nbytes
            with tempfile.TemporaryFile(dir=self._folder) as file:
                free_slots.extend(np.asarray(np.memmap(file, np.uint8, "w+", shape=shape)))
        slot = free_slots.pop()
        view = slot[:]  # The tensor keeps this view alive, so its end shows that the slot is free.
        weakref.finalize(view, free_slots.append, slot)
        return torch.from_numpy(view).view(value.dtype).view(value.shape).copy_(value)
