"""Memory that lasts from chunk to chunk, since allocating it is dear and a graph needs it fixed."""

import torch
from torch import Tensor

from fedrun.engine.local.graphs import Replays
from fedrun.engine.state import Named


class Workspace:
    def __init__(self) -> None:
        self._vectors = torch.empty(3, 0)
        self._buffers: Named = {}
        self.replays = Replays()  # of steps on this memory

    def vectors(self, clients: int, start: Tensor) -> list[Tensor]:
        """Room for the weights, gradients and momenta, each [clients, parameters]."""
        needed = clients * len(start)
        if self._vectors.shape[1] < needed:
            # Whole cache lines, so that alignment never depends on the chunks that came before.
            self._vectors = start.new_empty(3, -(-needed // 64) * 64)
            self.replays = Replays()
        return [row[:needed].view(clients, -1) for row in self._vectors]

    def buffers(self, clients: int, start: Named) -> Named:
        """A copy of the module's buffers for each client."""
        for name, own in start.items():
            if len(self._buffers.get(name, ())) < clients:
                self._buffers[name] = own.new_empty(clients, *own.shape)
                self.replays = Replays()
        return {name: self._buffers[name][:clients].copy_(own) for name, own in start.items()}
