"""Which path trains which clients. Rules decide, never timings, so two runs cannot differ."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fedrun.config.schema import Settings
from fedrun.data.examples import FederatedData
from fedrun.engine.local.batches import batch_rows, epoch_bytes
from fedrun.engine.network.network import Network
from fedrun.models.small import Perceptron

_CACHE_BYTES = 32e6  # On a CPU, batching pays while a step's tensors stay in the cache.
_CONVOLUTION_BYTES = 2e6  # Past this step, grouped convolutions lose more than batching saves.
_LARGEST_SUBSPACE = 2048  # Factoring grows with the cube.


@dataclass(frozen=True)
class Plan:
    settings: Settings
    data: FederatedData
    network: Network
    memory: float  # bytes that one chunk may take
    why_dense: str  # empty if the subspace is exact here
    why_alone: str  # empty if clients can be batched
    padded: bool  # whether rows of weight 0 leave the others' results alone

    @property
    def subspace_rows(self) -> int:
        """Clients up to this size train in their subspace; for larger ones it would not pay."""
        if self.why_dense:
            return 0
        features = math.prod(self.data.input_shape)
        if self.data.is_sparse:
            return min(features, _LARGEST_SUBSPACE)
        repays_gram = 2 * self.data.outputs * self.settings.client.epochs
        return min(features // 4, repays_gram, _LARGEST_SUBSPACE)

    @property
    def flops_per_example(self) -> float:
        """In their subspace, sparse rows meet only as many weights as their client has rows."""
        size = float(self.data.sizes.mean())
        if self.data.is_sparse and size <= self.subspace_rows:
            return 6 * size * self.data.outputs
        return self.network.cost.flops

    @property
    def is_replayed(self) -> bool:
        """A CUDA graph holds the model and the task's loss, so both must be built in.

        It would freeze whatever a user's code does in Python, and cannot wait for the host.
        """
        is_built_in = self.network.is_trusted and self.settings.task.is_built_in
        return self.network.inputs.device.type == "cuda" and is_built_in

    @property
    def holds_data(self) -> bool:
        """Whether the training rows stay on the GPU, where they may take half a chunk's memory."""
        data, inputs = self.data, self.network.inputs
        if inputs.device.type != "cuda" or data.is_sparse:
            return False
        width = 8 if inputs.tokens else 1 if data.images else inputs.dtype.itemsize
        return len(data.train) * math.prod(data.stored_shape) * width <= self.memory / 2

    @property
    def has_closed_form(self) -> bool:
        network = self.network
        is_on_cpu = network.inputs.device.type == "cpu"
        return type(network.module) is Perceptron and is_on_cpu and not network.bf16

    def at_once(self, size: int) -> int:
        """How many clients of this size train as one model."""
        config, network = self.settings, self.network
        if self.why_alone:
            return 1
        if isinstance(config.engine.batch_clients, int):
            return config.engine.batch_clients
        step, held = self.bytes_per_client(size)
        most = self.memory / max(held, epoch_bytes(config.client, size))
        if network.inputs.device.type == "cpu":
            most = min(most, _CACHE_BYTES / step)
            if "conv2d" in network.cost.functions and step > _CONVOLUTION_BYTES:
                return 1
        return max(1, int(most))

    def bytes_per_client(self, size: int) -> tuple[float, float]:
        """What one step touches, and what a round holds at most, FedPA's samples included."""
        network, outputs = self.network, self.data.outputs
        features = math.prod(self.data.input_shape)
        weights, row = network.layout.size, 0 if self.data.is_sparse else features
        if size <= self.subspace_rows:
            weights, features, row = size * outputs, size, 3 * row + 6 * size
        rows = batch_rows(self.settings.client.batch_size, size)
        step = 3 * weights + rows * (features + 3 * network.cost.activations)
        targets = features if network.inputs.per_position else outputs
        held = step + (self.settings.client.epochs + 5) * weights + size * (row + 2 * targets)
        if self.is_replayed and not network.is_linear:
            held += 2 * weights  # The graphs work on a copy of the weights and gradients.
        return step * network.inputs.dtype.itemsize, held * network.inputs.dtype.itemsize

    def chunks(self, clients: Sequence[int]) -> Iterator[list[int]]:
        """Split clients, given in falling order of size, into those that train as one model."""
        chunk: list[int] = []
        most = smallest = 0
        for client in clients:
            size = int(self.data.sizes[client])
            if chunk and (len(chunk) == most or size < smallest):
                yield chunk
                chunk = []
            if not chunk:
                most, smallest = self.at_once(size), self._smallest_beside(size)
            chunk.append(client)
        if chunk:
            yield chunk

    def _smallest_beside(self, size: int) -> int:
        """A chunk takes one path, and is not padded to more than twice a client's rows."""
        if size <= self.subspace_rows:
            return size // 2 if size > 64 else 0
        rows = batch_rows(self.settings.client.batch_size, size)
        return max(rows // 2 if rows > 64 else 0, self.subspace_rows + 1)

    def describe(self, cohort: int) -> str:
        sizes = self.data.sizes
        most = min(cohort, self.at_once(int(np.median(sizes))))
        parts = [f"up to {most} clients batched" if most > 1 else "one client at a time"]
        if self.why_alone:
            parts[0] += f" ({self.why_alone})"
        if self.has_closed_form:
            parts.append("in closed form")
        share = float(np.mean(sizes <= self.subspace_rows))
        if share == 1:
            parts.append("each in its subspace")
        elif share:
            parts.append(f"in their subspace up to {self.subspace_rows} examples, else dense")
        elif self.network.is_linear or self.data.is_sparse:
            parts.append(
                f"dense ({self.why_dense or 'too many examples per client for a subspace'})"
            )
        return ", ".join(parts)


def first_plan(
    settings: Settings,
    data: FederatedData,
    network: Network,
    *,
    memory: float,
    claims_subspace: bool,
    keeps_state: bool,
) -> Plan:
    """What the rules allow. A trial of the user's code may restrict it."""
    obstacles = {
        "engine.subspace=false": not settings.engine.subspace,
        "only model=lr has a subspace": not network.is_linear,
        "the algorithm does not declare a subspace exact": not claims_subspace,
        "the algorithm keeps state": keeps_state,
        "only SGD stays in a subspace": settings.client.optimizer != "sgd",
        "weight decay moves every weight": settings.client.weight_decay,
        "augmentation changes the rows": data.is_augmented,
    }
    habits = network.habits
    against_batching = {
        "a parameter without a gradient must not decay": (
            habits.has_unused and settings.client.weight_decay
        ),
        "the model draws from Python's or NumPy's generator": habits.draws_in_python,
    }
    return Plan(
        settings,
        data,
        network,
        memory=memory,
        why_dense=next(filter(obstacles.get, obstacles), ""),
        why_alone=next(filter(against_batching.get, against_batching), ""),
        padded=not network.has_batch_norm,
    )


def share_of(rank: int, ranks: int, cohort: Sequence[int], work: np.ndarray) -> list[int]:
    """This rank's clients. Each in turn goes to the least loaded rank."""
    loads = [(0, other) for other in range(ranks)]
    own = []
    for client, cost in zip(cohort, work.tolist(), strict=True):
        load, taker = loads[0]
        heapq.heapreplace(loads, (load + cost, taker))
        if taker == rank:
            own.append(client)
    return own
