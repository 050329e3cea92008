"""Shuffle each client's rows into batches, and group the batches that can share a step."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice

import numpy as np
from torch import Tensor

from fedrun.config.schema import ClientSettings, Settings
from fedrun.engine.gradients.custom_loss import CustomLoss
from fedrun.engine.gradients.objective import BatchRows
from fedrun.engine.network.inputs import Inputs
from fedrun.support import seeds

# An "entry" is an int64 with a row's index in its low 32 bits and the row's random key above them.
_PADDING = -1  # the entry that fills up a short batch
_ROW_BITS = 0xFFFFFFFF


@dataclass(frozen=True)
class ChunkWork:
    """A chunk of clients that train together in one round, sorted from largest to smallest."""

    round: int
    ids: Sequence[int]
    sizes: np.ndarray  # each client's number of rows
    max_steps: np.ndarray | None = None  # each client's limit, if some may stop early

    @cached_property
    def first_rows(self) -> np.ndarray:
        """The index of each client's first row, among all the chunk's rows."""
        return self.sizes.cumsum() - self.sizes

    def split_by(self, values: np.ndarray) -> list["ChunkWork"]:
        """Split the chunk wherever adjacent clients differ in `values` or in `max_steps`."""
        limits = values if self.max_steps is None else self.max_steps
        starts = np.flatnonzero((np.diff(values) != 0) | (np.diff(limits) != 0)) + 1
        groups = []
        for group in np.split(np.arange(len(values)), starts):
            ids = [self.ids[index] for index in group]
            group_limits = None if self.max_steps is None else self.max_steps[group]
            groups.append(ChunkWork(self.round, ids, self.sizes[group], group_limits))
        return groups


Relabel = Callable[[Tensor, ChunkWork], Tensor]  # changes the targets of a chunk's clients


def rows_per_batch(batch_size: int | str, client_size: int) -> int:
    return min(batch_size, client_size) if isinstance(batch_size, int) else client_size


def steps_per_epoch(config: ClientSettings, sizes: np.ndarray) -> np.ndarray:
    if config.steps_per_epoch or config.batch_size == "full":
        return np.full(len(sizes), config.steps_per_epoch or 1)
    return np.ceil(sizes / config.batch_size).astype(int)


def balanced_weights(classes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return each row's weight under scikit-learn's class_weight="balanced", client by client."""
    weights = []
    for labels in np.split(classes, sizes.cumsum()[:-1]):
        counts = np.bincount(labels)
        weights.append(len(labels) / (np.count_nonzero(counts) * counts[labels]))
    return np.concatenate(weights)


def epoch_bytes(config: ClientSettings, size: int) -> int:
    """Estimate the bytes of indices and weights for a client's `client.steps_per_epoch` batches."""
    return 48 * (config.steps_per_epoch or 0) * rows_per_batch(config.batch_size, size)


@dataclass
class Batches:
    """Draws the batches of a chunk of clients, epoch by epoch, and counts their steps."""

    settings: Settings
    inputs: Inputs
    work: ChunkWork
    keyed: bool  # whether each row gets a random key, for augmentation and dropout
    row_sizes: np.ndarray | None  # how many examples the task counts each row as; None if all 1
    row_weights: np.ndarray | None  # a factor on each row's gradient; None if all 1

    def __post_init__(self) -> None:
        config, sizes = self.settings.client, self.work.sizes
        self.batch_size = rows_per_batch(config.batch_size, int(sizes[0]))
        self._steps_per_epoch = steps_per_epoch(config, sizes)
        self.total_steps = np.zeros(len(sizes), np.int64)  # `rewind` resets only `steps`.
        self.epochs_by_start: list[int] = []  # Each `rewind` is a new start.
        self.rewind()

    @property
    def sizes(self) -> np.ndarray:
        """Each client's number of examples, as the task counts them."""
        if self.row_sizes is None:
            return self.work.sizes
        return np.add.reduceat(self.row_sizes, self.work.first_rows)

    def rewind(self) -> None:
        self._epochs = list(map(self._shuffled_passes, self.work.ids, self.work.sizes.tolist()))
        if fixed_steps := self.settings.client.steps_per_epoch:
            length = fixed_steps * self.batch_size
            self._epochs = [_cut_to_length(passes, length) for passes in self._epochs]
        self.steps = np.zeros(len(self._epochs), np.int64)
        self.examples = 0.0
        self.epochs_by_start.append(0)

    def epoch(self, padded: bool, loss: CustomLoss | None = None) -> Iterator[list[BatchRows]]:
        """Yield, for each step of the next epoch, the batches of all clients that still have one.

        If `padded`, shorter batches are filled up with rows of weight 0. Otherwise, clients share
        a `BatchRows` only if their batches have the same length.
        """
        steps = self._steps_per_epoch
        if self.work.max_steps is not None:
            steps = np.minimum(steps, self.work.max_steps - self.steps)
        self.steps += steps
        self.total_steps += steps
        self.epochs_by_start[-1] += 1
        entries = self._draw_epoch(steps)
        self._this_epoch = entries, steps, padded, loss
        self._second_steps: list[list[BatchRows]] = []
        examples, batches = self._cut_into_steps(*self._this_epoch)
        self.examples += examples
        return batches

    def first_batches(self, padded: bool) -> list[BatchRows]:
        """Return only the first step of the next epoch."""
        return next(self.epoch(padded))

    def second_batches(self, step: int) -> list[BatchRows]:
        """Return other batches of the same sizes as those of this step of the current epoch."""
        if not self._second_steps:
            entries, steps, padded, loss = self._this_epoch
            entries = entries.copy()
            for row, (client, size) in enumerate(zip(self.work.ids, self.work.sizes, strict=True)):
                purpose = f"second batch {self.epochs_by_start[-1]}"
                rng = seeds.generator(self.settings.seed, purpose, self.work.round, client)
                of_client, order = entries[:, row], rng.permutation(size)
                real = of_client[of_client != _PADDING]
                keys = rng.integers(2**31, size=len(real)) << 32
                of_client[of_client != _PADDING] = order[real & _ROW_BITS] | keys
            self._second_steps = list(self._cut_into_steps(entries, steps, padded, loss)[1])
        return self._second_steps[step]

    def _cut_into_steps(
        self, entries: np.ndarray, steps: np.ndarray, padded: bool, loss: CustomLoss | None
    ) -> tuple[float, Iterator[list[BatchRows]]]:
        """Return the number of examples in an epoch's entries, and the batches of each step."""
        is_real = entries != _PADDING
        entries = entries * is_real  # This makes padding point at the client's first row.
        host_rows = (entries & _ROW_BITS) + self.work.first_rows[:, None]
        lengths = examples = is_real.sum(2)
        if self.row_sizes is not None:
            examples = (is_real * self.row_sizes[host_rows]).sum(2)

        upload, dtype = self.inputs.upload, self.inputs.dtype
        rows = upload(host_rows)
        host_keys = (entries >> 32).astype(np.int32) if self.keyed else None
        keys = None if host_keys is None else upload(host_keys)
        scale = mask = upload(is_real, dtype)
        if self.settings.client.reduction == "mean":
            scale = upload(is_real / np.where(examples > 0, examples, 1)[..., None], dtype)
        if self.row_weights is not None:
            scale = scale * upload(self.row_weights[host_rows], dtype)

        def batch(step: int, clients: slice, length: int) -> BatchRows:
            is_whole = (clients.stop - clients.start, length) == entries.shape[1:]
            at = step if is_whole else (step, clients, slice(length))  # One index is faster.
            return BatchRows(
                clients,
                rows[at],
                host_rows[at],
                None if keys is None else keys[at],
                mask[at],
                scale[at],
                loss.for_clients(clients) if loss else None,
                None if host_keys is None else host_keys[at],
                lengths[step, clients],
            )

        # A sampled batch may be empty. It is a step all the same, on one row of padding.
        widths = np.maximum(lengths, np.arange(len(lengths))[:, None] < steps)
        # Each width needs its own CUDA graph. But only batched code has been tried with padding.
        if padded and self.inputs.device.type == "cuda" and len(steps) > 1:
            widths = np.where(widths > 0, entries.shape[2], 0)
        by_step = (
            [batch(step, *group) for group in _group_clients(step_widths, padded)]
            for step, step_widths in enumerate(widths.tolist())
        )
        return float(examples.sum()), by_step

    def _draw_epoch(self, steps: np.ndarray) -> np.ndarray:
        """Return the next epoch's packed row indices and random keys, [steps, clients, rows]."""
        entries = np.full((len(steps), steps.max() * self.batch_size), _PADDING)
        lengths = (steps * self.batch_size).tolist()
        for client_entries, epochs, length in zip(entries, self._epochs, lengths, strict=True):
            client_entries[:length] = next(epochs)[:length]
        return entries.reshape(len(steps), steps.max(), self.batch_size).swapaxes(0, 1).copy()

    def _shuffled_passes(self, client: int, size: int) -> Iterator[np.ndarray]:
        """Yield a client's row indices and keys, shuffled each time and padded to whole batches."""
        seed, round = self.settings.seed, self.work.round
        order_rng = seeds.generator(seed, "shuffle", round, client)
        key_rng = seeds.generator(seed, "keys", round, client) if self.keyed else None
        in_order = np.arange(math.ceil(size / self.batch_size) * self.batch_size)
        in_order[size:] = _PADDING
        while True:
            shuffled = in_order.copy()
            order_rng.shuffle(shuffled[:size])
            if key_rng:
                shuffled[:size] |= key_rng.integers(2**31, size=size) << 32
            yield shuffled


class PoissonBatches(Batches):
    """Each row joins each step by its own coin, with the chance batch size / client's size."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # `rewind` leaves these alone, because privacy needs each step's sample to be new.
        seed, work = self.settings.seed, self.work
        self._rngs = [seeds.generator(seed, "poisson", work.round, client) for client in work.ids]
        self.expected_sizes = np.minimum(self.batch_size, work.sizes)

    @property
    def sizes(self) -> np.ndarray:
        return self.work.sizes  # The number of rows is public, and the number of tokens is not.

    def _draw_epoch(self, steps: np.ndarray) -> np.ndarray:
        drawn = {}
        for client, (rng, size) in enumerate(zip(self._rngs, self.work.sizes, strict=True)):
            for step in range(steps[client]):
                count = rng.binomial(size, self.expected_sizes[client] / size)
                rows = rng.choice(size, count, replace=False)
                drawn[step, client] = rows | rng.integers(2**31, size=count) << 32
        width = max([1, *map(len, drawn.values())])
        entries = np.full((steps.max(), len(steps), width), _PADDING)
        for (step, client), batch in drawn.items():
            entries[step, client, : len(batch)] = batch
        return entries


def _cut_to_length(passes: Iterator[np.ndarray], length: int) -> Iterator[np.ndarray]:
    """Concatenate shuffled passes over a client's rows, and yield `length` rows at a time."""
    pending = next(passes)
    pass_length = len(pending)
    while True:
        passes_needed = math.ceil((length - len(pending)) / pass_length)
        pending = np.concatenate([pending, *islice(passes, max(passes_needed, 0))])
        yield pending[:length]
        pending = pending[length:]


def _group_clients(lengths: list[int], padded: bool) -> Iterator[tuple[slice, int]]:
    """Yield each group of adjacent clients that can share a step, with its longest batch length."""
    start = 0
    # With padding, only a client that has no batch left ends a group.
    for _, group in groupby(lengths, bool if padded else None):
        group_lengths = list(group)
        if group_lengths[0]:
            yield slice(start, start + len(group_lengths)), max(group_lengths)
        start += len(group_lengths)
