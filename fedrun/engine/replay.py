"""A step as one CUDA graph, since launching its hundreds of kernels takes longer than they run."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from fedrun import signals

_PLAIN_CALLS = 2  # They warm the libraries up, and a shape that comes no more often is not kept.
_MOST_GRAPHS = 256
LANES = 10  # streams for work side by side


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
                # On the stream that records, for which cuBLAS must be warmed up.
                return _on_streams(self._streams[:1], [partial(function, *arguments)])[0]
            graph, own = torch.cuda.CUDAGraph(), [argument.clone() for argument in arguments]
            # By thread, because NCCL's watchdog calls CUDA at any time.
            capture = torch.cuda.graph(graph, self._pool, self._streams[0], "thread_local")
            with signals.uninterrupted(), capture:
                result = function(*own)
            self._recordings[key] = _Recording(graph, own, result)
        recording = self._recordings[key]
        for place, argument in zip(recording.arguments, arguments, strict=True):
            place.copy_(argument)
        recording.graph.replay()
        return recording.result

    def side_by_side(self, calls: Sequence[Callable[[], Tensor]]) -> list[Tensor]:
        """Spread independent calls over streams, so that their small kernels overlap."""
        return _on_streams(self._streams[1:], calls)

    @cached_property
    def _streams(self) -> list[torch.cuda.Stream]:
        """The one that records, and the lanes."""
        return [torch.cuda.Stream() for _ in range(1 + LANES)]

    @cached_property
    def _pool(self) -> Any:
        """No two graphs run at once, so they share their scratch memory."""
        return torch.cuda.graph_pool_handle()


def _on_streams(
    streams: Sequence[torch.cuda.Stream], calls: Sequence[Callable[[], Tensor]]
) -> list[Tensor]:
    """The calls take the streams in turn, after all earlier work and before all later work."""
    current, used, results = torch.cuda.current_stream(), streams[: len(calls)], []
    for stream in used:
        stream.wait_stream(current)
    for stream, call in zip(cycle(used), calls):
        with torch.cuda.stream(stream):
            results.append(call())
    for stream in used:
        current.wait_stream(stream)
    return results
