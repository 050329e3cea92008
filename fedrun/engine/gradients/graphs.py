"""A step as one CUDA graph, since launching its hundreds of kernels takes longer than they run."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedrun.support import signals

_PLAIN_CALLS = 2  # They warm the libraries up, and a shape that comes no more often is not kept.
_MOST_GRAPHS = 256


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    arguments: list[Tensor]
    result: Tensor


class Replays:
    """Calls functions, and records those that come again. Either way the same kernels run."""

    def __init__(self) -> None:
        self._calls: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, _Recording] = {}

    def __call__(
        self, key: Hashable, function: Callable[..., Tensor], *arguments: Tensor
    ) -> Tensor:
        """`function(*arguments)`, valid until the next call.

        Calls with one key must do the same work, on the same memory but for their arguments.
        """
        if key not in self._recordings:
            self._calls[key] += 1
            if self._calls[key] <= _PLAIN_CALLS or len(self._recordings) == _MOST_GRAPHS:
                return self._plain(function, arguments)
            graph, own = torch.cuda.CUDAGraph(), [argument.clone() for argument in arguments]
            # By thread, because NCCL's watchdog calls CUDA at any time.
            capture = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
            with signals.uninterrupted(), _without_garbage_collection(), capture:
                result = function(*own)
            self._recordings[key] = _Recording(graph, own, result)
        recording = self._recordings[key]
        for place, argument in zip(recording.arguments, arguments, strict=True):
            place.copy_(argument)
        recording.graph.replay()
        return recording.result

    def _plain(self, function: Callable[..., Tensor], arguments: tuple[Tensor, ...]) -> Tensor:
        """On the stream that records, for which cuBLAS must be warmed up."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = function(*arguments)
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    @cached_property
    def _pool(self) -> Any:
        """No two graphs run at once, so they share their scratch memory."""
        return torch.cuda.graph_pool_handle()


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The collector may free an earlier run's graphs, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
