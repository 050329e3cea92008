"""Replay a step as one CUDA graph, because launching its kernels takes longer than running them."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedrun.support import signals, startup

_WARMUP_CALLS = 2  # A step is recorded only after this many calls, so rare shapes get no graph.
_MAX_GRAPHS = 256

_Recording = tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]  # a graph, its inputs, its result


class GraphCache:
    """Calls a function, and replays repeated calls as a CUDA graph that runs the same kernels."""

    def __init__(self) -> None:
        self._calls: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, _Recording] = {}

    def __call__(self, key: Hashable, step: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        """Return `step(*arguments)`. The next call may overwrite the result.

        Calls with the same key must do the same work on the same memory, except for `arguments`.
        """
        if key not in self._recordings:
            self._calls[key] += 1
            if self._calls[key] <= _WARMUP_CALLS or len(self._recordings) == _MAX_GRAPHS:
                return self._call_directly(step, arguments)
            self._recordings[key] = self._record(step, [tensor.clone() for tensor in arguments])
        graph, graph_inputs, result = self._recordings[key]
        for graph_input, argument in zip(graph_inputs, arguments, strict=True):
            graph_input.copy_(argument)
        graph.replay()
        return result

    def _record(self, step: Callable[..., Tensor], inputs: list[Tensor]) -> _Recording:
        graph = torch.cuda.CUDAGraph()
        with (
            signals.uninterrupted(),
            startup.collection_paused(),  # It may free old graphs, which a capture forbids.
            # The capture covers only this thread, because NCCL's watchdog calls CUDA at any time.
            torch.cuda.graph(graph, self._pool, self._stream, "thread_local"),
        ):
            return graph, inputs, step(*inputs)

    def _call_directly(self, step: Callable[..., Tensor], arguments: tuple[Tensor, ...]) -> Tensor:
        """Run the step without a graph. Use the graphs' stream, so that cuBLAS is set up on it."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = step(*arguments)
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    @cached_property
    def _pool(self) -> Any:
        """The scratch memory of all graphs. They can share it, because no two run at once."""
        return torch.cuda.graph_pool_handle()
