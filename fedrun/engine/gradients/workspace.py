"""Memory that lasts from chunk to chunk, since allocating it is dear and a graph needs it fixed."""

from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.engine.gradients.graphs import Replays


class Workspace:
    def __init__(self) -> None:
        self._vectors: Named = {}
        self._buffers: Named = {}
        self.replays = Replays()  # of steps on this memory

    def vectors(self, purpose: str, clients: int, start: Tensor) -> Tensor:
        """Room for [clients, parameters] values."""
        needed = clients * len(start)
        if len(self._vectors.get(purpose, ())) < needed:
            self._vectors[purpose] = start.new_empty(needed)
            self.replays = Replays()
        return self._vectors[purpose][:needed].view(clients, -1)

    def buffers(self, first: Named) -> Named:
        """A copy of each client's buffers."""
        for name, own in first.items():
            if len(self._buffers.get(name, ())) < len(own):
                self._buffers[name] = own.new_empty(own.shape)
                self.replays = Replays()
        return {name: self._buffers[name][: len(own)].copy_(own) for name, own in first.items()}
