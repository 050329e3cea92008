"""Memory that lasts from chunk to chunk, since allocating it is dear and a graph needs it fixed."""

from collections import defaultdict

from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.engine.gradients.graphs import Replays


class Workspace:
    def __init__(self) -> None:
        self._vectors: Named = {}
        self._buffers: dict[str, Named] = defaultdict(dict)  # by purpose
        self.replays = Replays()  # of steps on this memory

    def vectors(self, purpose: str, clients: int, start: Tensor) -> Tensor:
        """Room for [clients, parameters] values."""
        needed = clients * len(start)
        if len(self._vectors.get(purpose, ())) < needed:
            self._vectors[purpose] = start.new_empty(needed)
            self.replays = Replays()
        return self._vectors[purpose][:needed].view(clients, -1)

    def buffers(self, purpose: str, like: Named) -> Named:
        """Room for these buffers, each [clients, ...]."""
        rooms = self._buffers[purpose]
        for name, buffer in like.items():
            if len(rooms.get(name, ())) < len(buffer):
                rooms[name] = buffer.new_empty(buffer.shape)
                self.replays = Replays()
        return {name: rooms[name][: len(buffer)] for name, buffer in like.items()}
