"""Memory for local training that is reused from one chunk of clients to the next."""

from collections import defaultdict

from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.engine.gradients.graphs import GraphCache


class Workspace:
    """Keeps tensors by purpose, because allocating is slow and CUDA graphs need fixed addresses."""

    def __init__(self) -> None:
        self._vectors: Named = {}
        self._buffers: dict[str, Named] = defaultdict(dict)
        self.replays = (
            GraphCache()
        )  # the graphs that use this memory; dropped if a tensor must grow

    def vectors(self, purpose: str, clients: int, like: Tensor) -> Tensor:
        """Return uninitialised memory for one vector per client, each the size of `like`."""
        needed = clients * len(like)
        if len(self._vectors.get(purpose, ())) < needed:
            self._vectors[purpose] = like.new_empty(needed)
            self.replays = GraphCache()
        return self._vectors[purpose][:needed].view(clients, -1)

    def buffers(self, purpose: str, like: Named) -> Named:
        """Return uninitialised tensors with the shapes of the buffers `like`, [clients, ...]."""
        memory = self._buffers[purpose]
        for name, buffer in like.items():
            if len(memory.get(name, ())) < len(buffer):
                memory[name] = buffer.new_empty(buffer.shape)
                self.replays = GraphCache()
        return {name: memory[name][: len(buffer)] for name, buffer in like.items()}
