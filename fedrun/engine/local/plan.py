"""Choose how clients train. The choice uses fixed rules, not timings, so runs are reproducible."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fedrun.config.schema import Settings
from fedrun.contracts.task import Task
from fedrun.data.federated import FederatedData
from fedrun.data.streaming.loader import BatchLoader
from fedrun.engine.compiled.runner import CompiledNetwork
from fedrun.engine.local.batches import epoch_bytes, rows_per_batch
from fedrun.engine.network.network import Network
from fedrun.engine.network.trace import Form, Trace

_CACHE_BYTES = 32e6  # On a CPU, batching pays while a step's tensors stay in the cache.
_CONVOLUTION_BYTES = 2e6  # For a larger step, batched convolutions are slower than plain ones.
_LARGEST_SUBSPACE = 2048  # The time to find a subspace grows with the cube of the client's size.
MAX_RAGGED_ROWS = 32  # A batch that is padded to its longest item may be far larger than usual.


@dataclass(frozen=True)
class Plan:
    """Decides how many clients train together, and by which of the paths in `gradients/`."""

    settings: Settings
    data: FederatedData
    network: Network
    memory: float  # bytes that one chunk may take
    why_no_subspace: str  # empty if a linear model may train in the span of a client's rows
    why_not_batched: str  # empty if clients can be batched
    padded: bool  # whether a short batch may be filled up with rows of weight 0
    takes_trees: bool  # whether the data, the model's outputs or the loss need `TreeObjective`
    loader: BatchLoader | None  # None if the rows are in memory
    trace: Trace | None  # None if the module must run as it is written
    couples_rows: bool  # whether a row's loss depends on the other rows of its batch
    compiled: CompiledNetwork | None = None
    threads: int = 1
    hides_sizes: bool = False  # whether the clients' numbers of rows are private
    may_batch_examples: bool = True  # false if no trial has shown that the code can be batched

    @property
    def form(self) -> Form | None:
        return self.trace.form if self.trace else None

    @property
    def is_linear(self) -> bool:
        return self.form is not None and self.form.is_linear

    @property
    def relies_on_trace(self) -> bool:
        """Whether results would be wrong if the module did something else than it was seen to."""
        skips_module = self.compiled or self.is_linear or self.has_closed_form
        return bool(skips_module or self.uses_cuda_graphs or self.network.wide_layers.count)

    @property
    def subspace_rows(self) -> int:
        """The largest client size at which training in the client's subspace saves time."""
        if self.why_no_subspace:
            return 0
        features = math.prod(self.data.input_shape)
        if self.data.is_sparse:
            return min(features, _LARGEST_SUBSPACE)
        epochs = self.settings.client.epochs
        # Against compiled steps, the subspace must save half of the arithmetic.
        worth_factoring = self.data.outputs * (max(epochs - 2, 0) if self.compiled else 2 * epochs)
        return min(features // 4, worth_factoring, _LARGEST_SUBSPACE)

    @property
    def flops_per_example(self) -> float:
        size = float(self.data.sizes.mean())
        if self.data.is_sparse and size <= self.subspace_rows:
            return 6 * size * self.data.outputs  # In the subspace, an example has `size` features.
        return self.network.cost.flops

    @property
    def uses_cuda_graphs(self) -> bool:
        """Whether steps are recorded as CUDA graphs. The code must be fedrun's own, or traced.

        A graph would not repeat what other code does in Python, and cannot wait for the host.
        """
        if self.settings.task.is_built_in:
            is_repeatable = (self.network.is_trusted or self.trace) and not self.couples_rows
        else:
            is_repeatable = self.form and self.form.has_traced_loss
        is_ragged = self.data.items and not self.data.items.reader.has_fixed_shapes
        return self.network.inputs.device.type == "cuda" and bool(is_repeatable) and not is_ragged

    @property
    def keeps_data_on_gpu(self) -> bool:
        """Whether all training rows stay on the GPU. They must fit in half of `self.memory`."""
        data, inputs = self.data, self.network.inputs
        if inputs.device.type != "cuda" or data.is_sparse or data.items:
            return False
        if self.network.ignores_padding:  # The host finds each batch's length, without waiting.
            return False
        width = 1 if data.images else inputs.dtype.itemsize
        if inputs.tokens:
            width = 8
        return len(data.train) * math.prod(data.stored_shape) * width <= self.memory / 2

    @property
    def has_closed_form(self) -> bool:
        is_plain = self.network.inputs.device.type == "cpu" and not self.takes_trees
        return is_plain and self.form is not None and self.form.is_perceptron

    @property
    def rows_at_once(self) -> int:
        """How many rows of one client run through the model at once, outside of training."""
        reader = self.data.items.reader if self.data.items else None
        if reader and not reader.has_fixed_shapes:
            return 1 if reader.shape_error else MAX_RAGGED_ROWS
        values = max(self.network.cost.largest_activation, math.prod(self.data.input_shape), 1)
        return int(np.clip(4e6 / values, 1, 4096))

    @property
    def examples_at_once(self) -> int:
        """How many examples get their gradients at once, if each needs its own."""
        if self.why_not_batched or not self.may_batch_examples:
            return 1
        network = self.network
        step = (
            2 * network.layout.size + 3 * network.cost.activations
        ) * network.inputs.dtype.itemsize
        room = _CACHE_BYTES if network.inputs.device.type == "cpu" else self.memory / 2
        return int(np.clip(room / step, 1, 256))

    def clients_per_chunk(self, size: int) -> int:
        config, network = self.settings, self.network
        if self.why_not_batched:
            return 1
        if isinstance(config.engine.batch_clients, int):
            return config.engine.batch_clients
        step, held = self.bytes_per_client(size)
        most = self.memory / max(held, epoch_bytes(config.client, size))
        if self.compiled and size > self.subspace_rows:
            # The kernels take one client after another, so only the weights must stay in the cache.
            most = min(most, _CACHE_BYTES / (3 * network.initial_weights.nbytes))
            return self.threads * max(1, int(most / self.threads))
        if network.inputs.device.type == "cpu":
            most = min(most, _CACHE_BYTES / step)
            if "conv2d" in network.cost.functions and step > _CONVOLUTION_BYTES:
                return 1
        return max(1, int(most))

    def bytes_per_client(self, size: int) -> tuple[float, float]:
        """Estimate the bytes that a client uses in one step, and its peak memory in a round."""
        network, outputs = self.network, self.data.outputs
        features = math.prod(self.data.input_shape)
        weights = network.layout.size
        row = 0 if self.data.is_sparse else features
        if size <= self.subspace_rows:
            weights, features, row = size * outputs, size, 3 * row + 6 * size
        rows = rows_per_batch(self.settings.client.batch_size, size)
        step = 3 * weights + rows * (features + 3 * network.cost.activations)
        targets = network.target_values
        if self.data.items:  # Only one batch is in memory at a time.
            row, targets = 0, 0 if self.data.has_live_targets else targets
        # An algorithm may keep one sample of the weights for each epoch.
        held = step + (self.settings.client.epochs + 5) * weights + size * (row + 2 * targets)
        if self.uses_cuda_graphs and not self.is_linear:
            held += 2 * weights  # The graphs work on a copy of the weights and gradients.
        return step * network.inputs.dtype.itemsize, held * network.inputs.dtype.itemsize

    def chunks(self, clients: Sequence[int]) -> Iterator[list[int]]:
        """Split the clients into chunks. They must be sorted from the largest to the smallest."""
        chunk: list[int] = []
        most = smallest = 0
        for client in clients:
            size = int(self.data.sizes[client])
            if chunk and (len(chunk) == most or size < smallest):
                yield chunk
                chunk = []
            if not chunk:
                most, smallest = self.clients_per_chunk(size), self._smallest_in_chunk_with(size)
            chunk.append(client)
        if chunk:
            yield chunk

    def _smallest_in_chunk_with(self, size: int) -> int:
        """Return the smallest client size that may share a chunk with a client of this size.

        All of a chunk's clients take the same path, and padding should at most double their work.
        """
        if size <= self.subspace_rows:
            return size // 2 if size > 64 else 0
        rows = rows_per_batch(self.settings.client.batch_size, size)
        return max(rows // 2 if rows > 64 else 0, self.subspace_rows + 1)

    def describe(self, cohort: int) -> str:
        sizes = self.data.sizes
        most = min(cohort, self.clients_per_chunk(int(np.median(sizes))))
        parts = [f"up to {most} clients batched" if most > 1 else "one client at a time"]
        if self.why_not_batched:
            parts[0] += f" ({self.why_not_batched})"
        if self.data.items:
            parts.append("read batch by batch")
        share = float(np.mean(sizes <= self.subspace_rows))
        if self.compiled and share < 1:
            parts.append("compiled")
        elif self.has_closed_form and not self.is_linear:
            parts.append("in closed form")
        if share == 1:
            parts.append("each in its subspace")
        elif share:
            parts.append(f"in their subspace up to {self.subspace_rows} examples, else dense")
        elif (self.is_linear and not self.compiled) or self.data.is_sparse:
            reason = self.why_no_subspace or "too many examples per client for a subspace"
            parts.append(f"dense ({reason})")
        return ", ".join(parts)


def make_plan(
    settings: Settings,
    data: FederatedData,
    network: Network,
    task: Task,
    trace: Trace | None,
    *,
    memory: float,
    claims_subspace: bool,
    keeps_state: bool,
    changes_steps: bool = False,
) -> Plan:
    """Make the fastest plan that the rules allow. A trial of the user's code may restrict it."""
    why_no_subspace = why_not_batched = ""
    takes_trees = bool(data.items or task.couples_rows)
    if not settings.engine.subspace:
        why_no_subspace = "engine.subspace=false"
    elif not (trace and trace.form.is_linear):
        why_no_subspace = "only a linear model has a subspace"
    elif takes_trees:
        why_no_subspace = "a Dataset, or a loss of a whole batch, needs autograd"
    elif not claims_subspace:
        why_no_subspace = "the algorithm does not declare a subspace exact"
    elif keeps_state:
        why_no_subspace = "the algorithm keeps state"
    elif changes_steps:
        why_no_subspace = "a part changes the batches or their gradients"
    elif settings.client.optimizer != "sgd":
        why_no_subspace = "only SGD stays in a subspace"
    elif settings.client.weight_decay:
        why_no_subspace = "weight decay moves every weight"
    elif data.is_augmented:
        why_no_subspace = "augmentation changes the rows"

    if network.behaviour.has_unused_parameters and settings.client.weight_decay:
        why_not_batched = "a parameter without a gradient must not decay"
    elif network.behaviour.draws_in_python:
        why_not_batched = "the model draws from Python's or NumPy's generator"
    elif data.items and not data.items.reader.has_fixed_shapes:
        why_not_batched = "the batches differ in shape, or hold more than tensors"
    padded = not (network.has_batch_norm or takes_trees)
    loader = BatchLoader(data.items.reader) if data.items else None
    limits = why_no_subspace, why_not_batched, padded
    return Plan(
        settings, data, network, memory, *limits, takes_trees, loader, trace, task.couples_rows
    )
