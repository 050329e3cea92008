"""Call the kernels for some clients, on as many threads as PyTorch has."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.layout import Layout
from fedrun.engine.compiled.formats import Memory, Steps, Vectors, Work
from fedrun.engine.compiled.loading import load_kernels
from fedrun.engine.compiled.program import Program
from fedrun.engine.network.chain import Chain

_PIECES_PER_THREAD = 8  # With several, a thread that is held up leaves its share to the others.
_EVALUATED_ROWS = 32  # for each call of the kernels
_loaded: dict[torch.dtype, Callable[..., None]] = {}


class CompiledNetwork:
    """A chain of layers as machine code. Each client is computed by one thread, from start to end,
    so the number of threads changes no result.

    All weights are flat, [clients, parameters], and all inputs are [clients, rows, ...].
    """

    def __init__(self, chain: Chain, layout: Layout, dtype: torch.dtype) -> None:
        self.chain, self._dtype = chain, dtype
        self._program = Program(chain, layout)
        self._most_rows = 1
        self._layers = self._program.layers(self._most_rows)
        self._memories: list[Memory] = []
        self.unused = torch.empty(0, 0, dtype=dtype).numpy()  # for an array that is not needed
        if dtype not in _loaded:
            nothing = self._one_batch(torch.empty(0, 0, 0, dtype=dtype), None)
            vectors = self.vectors()
            [memory] = self._reserve(1, 1)
            arguments = memory, vectors, nothing, Work(), 0, self.unused.ravel(), np.zeros(0)
            _loaded[dtype] = load_kernels((self._layers, self._program.runs, *arguments))

    def fits(self, x: Tensor) -> bool:
        """Return whether these inputs, [rows, ...], are like those that were traced.

        The kernels check no index, and a Dataset may hold items of a size that no sample showed.
        """
        return x.shape[1:] == self.chain.input_shape and x.dtype == self._dtype

    def vectors(self, **given: Tensor | None) -> Vectors:
        arrays = {name: tensor.numpy() for name, tensor in given.items() if tensor is not None}
        return Vectors(*(arrays.get(name, self.unused) for name in Vectors._fields))

    def take_steps(self, vectors: Vectors, steps: Steps, work: Work, decays: np.ndarray) -> float:
        """Take whole steps in place, and return the loss, summed over all examples."""
        clients, threads = len(decays), min(len(decays), torch.get_num_threads())
        losses, size = np.zeros(clients), math.ceil(clients / threads / _PIECES_PER_THREAD)
        free: SimpleQueue[Memory] = SimpleQueue()
        for memory in self._reserve(threads, steps.rows.shape[2]):
            free.put(memory)

        def run_piece(first: int) -> None:
            memory, piece = free.get(), slice(first, first + size)
            self._run(memory, vectors, steps, work, first, decays[piece], losses[piece])
            free.put(memory)

        _map_on_threads(run_piece, range(0, clients, size))
        return float(losses.sum())

    def forward(self, weights: Tensor, x: Tensor, keys: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the last layer's outputs and inputs. Without `keys`, nothing drops out."""
        self._batch = self._one_batch(x, keys)
        vectors = self.vectors(weights=weights.contiguous())
        self._run_pass(vectors, self._batch, Work(forward=True, drops_out=keys is not None))
        outputs, features = (
            torch.from_numpy(np.stack(self._of_last_layer("values", side)))
            for side in ("output", "input")
        )
        return outputs, features

    def evaluate(self, weights: Tensor, x: Tensor) -> Tensor:
        """Return what the module returns in evaluation mode, for one model and [rows, ...]."""
        filled = torch.cat([x, x.new_zeros(-len(x) % _EVALUATED_ROWS, *x.shape[1:])])
        pieces = filled.unflatten(0, (-1, _EVALUATED_ROWS))
        outputs = self.forward(weights[None], pieces, None)[0].flatten(0, 1)[: len(x)]
        return self.finish(outputs)

    def finish(self, outputs: Tensor) -> Tensor:
        """Turn the last layer's outputs, [rows, outputs], into the module's. They are a copy."""
        outputs = outputs.log_softmax(1) if self.chain.ends_in_log_softmax else outputs.clone()
        return outputs.reshape(-1, *self.chain.output_shape)

    def backward(self, errors: Tensor, feature_errors: Tensor | None, out: Tensor) -> None:
        """Write the gradients to `out`, given those at the results of the latest `forward`."""
        for place, rows in zip(self._of_last_layer("errors", "output"), errors, strict=True):
            place[:] = rows.numpy()
        batch = self._batch
        if feature_errors is not None:
            batch = batch._replace(feature_errors=as_table(feature_errors.flatten(0, 1)))
        self._run_pass(self.vectors(gradient=out), batch, Work(backward=True))

    def _run_pass(self, vectors: Vectors, batch: Steps, work: Work) -> None:
        """Each client has its own memory here, which keeps its values for the backward pass."""
        memories = self._reserve(*batch.rows.shape[1:])
        no_decay, no_loss = np.zeros(1, self.unused.dtype), np.zeros(1)

        def run_client(client: int) -> None:
            self._run(memories[client], vectors, batch, work, client, no_decay, no_loss)

        _map_on_threads(run_client, range(len(memories)))

    def _run(self, *arguments: object) -> None:
        _loaded[self._dtype](self._layers, self._program.runs, *arguments)

    def _reserve(self, count: int, rows: int) -> list[Memory]:
        if rows > self._most_rows:
            self._most_rows, self._layers, self._memories = rows, self._program.layers(rows), []
        while len(self._memories) < count:
            self._memories.append(self._program.memory(self._most_rows, self._dtype))
        return self._memories[:count]

    def _of_last_layer(self, array: str, side: str) -> list[np.ndarray]:
        """Return each client's view of the last layer's "values" or "errors", [rows, size]."""
        _, clients, rows = self._batch.rows.shape
        start, stride, size = (self._layers[-1][side + end] for end in ("s", "_stride", "_size"))
        numbers = (getattr(memory, array) for memory in self._memories[:clients])
        return [each[start : start + rows * stride].reshape(rows, -1)[:, :size] for each in numbers]

    def _one_batch(self, x: Tensor, keys: Tensor | None) -> Steps:
        clients, rows = x.shape[:2]
        return Steps(
            x=as_table(x.flatten(0, 1)),
            targets=self.unused,
            rows=np.arange(clients * rows).reshape(1, clients, rows),
            feature_errors=self.unused,
            scale=self.unused.reshape(0, 0, 0),
            lengths=np.full((1, clients), rows),
            keys=np.zeros((1, clients), np.int64)
            if keys is None
            else keys.long()[None].numpy().copy(),
        )


def as_table(values: Tensor) -> np.ndarray:
    """Turn [rows, ...] into the contiguous [rows, features] that the kernels read."""
    return values.reshape(len(values), math.prod(values.shape[1:])).contiguous().numpy()


def _map_on_threads(function: Callable[[int], None], items: Sequence[int]) -> None:
    threads = min(len(items), torch.get_num_threads())
    if threads == 1:
        list(map(function, items))
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(function, items))
