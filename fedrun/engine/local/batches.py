"""The order in which clients see their rows, laid out so that many clients share a step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

import numpy as np

from fedrun.config.schema import ClientSettings, Settings
from fedrun.engine.gradients.objective import BatchRows
from fedrun.engine.network.inputs import Inputs
from fedrun.support import seeds

_PADDING = -1


@dataclass(frozen=True)
class Work:
    """Clients who train as one model, in falling order of size."""

    round: int
    ids: Sequence[int]
    sizes: np.ndarray  # rows
    most_steps: np.ndarray | None = None

    def in_step(self, keys: np.ndarray) -> list["Work"]:
        """Split into runs of clients with the same key that stop after the same step."""
        stops = keys if self.most_steps is None else self.most_steps
        firsts = np.flatnonzero((np.diff(keys) != 0) | (np.diff(stops) != 0)) + 1
        return [
            Work(
                self.round,
                [self.ids[place] for place in run],
                self.sizes[run],
                None if self.most_steps is None else self.most_steps[run],
            )
            for run in np.split(np.arange(len(keys)), firsts)
        ]


def batch_rows(batch_size: int | str, size: int) -> int:
    return min(batch_size, size) if isinstance(batch_size, int) else size


def steps_per_epoch(config: ClientSettings, sizes: np.ndarray) -> np.ndarray:
    if config.steps_per_epoch or config.batch_size == "full":
        return np.full(len(sizes), config.steps_per_epoch or 1)
    return -(-sizes // config.batch_size)


def balanced(classes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Each row's weight, as scikit-learn's class_weight="balanced" gives it within each client."""
    weights = []
    for own in np.split(classes, sizes.cumsum()[:-1]):
        counts = np.bincount(own)
        weights.append(len(own) / (np.count_nonzero(counts) * counts[own]))
    return np.concatenate(weights)


def epoch_bytes(config: ClientSettings, size: int) -> int:
    """What `client.steps_per_epoch` batches take for one client, beyond its examples."""
    return 48 * (config.steps_per_epoch or 0) * batch_rows(config.batch_size, size)


class Batches:
    """If `keyed`, each row gets a random key. `row_sizes` are the task's, and `row_weights` scale
    the rows' gradients; either is none where all are 1."""

    def __init__(
        self,
        settings: Settings,
        inputs: Inputs,
        work: Work,
        *,
        keyed: bool,
        row_sizes: np.ndarray | None,
        row_weights: np.ndarray | None,
    ) -> None:
        self._row_weights = row_weights
        self.work, self._inputs, self._keyed, self._row_sizes = work, inputs, keyed, row_sizes
        self._seed, self._averaged = settings.seed, settings.client.reduction == "mean"
        self._width = batch_rows(settings.client.batch_size, int(work.sizes[0]))
        self._starts = (work.sizes.cumsum() - work.sizes)[:, None]
        self._per_epoch = steps_per_epoch(settings.client, work.sizes)
        self._fixed_steps = settings.client.steps_per_epoch
        self.rewind()

    @property
    def sizes(self) -> np.ndarray:
        """Each client's examples, as the task counts them."""
        if self._row_sizes is None:
            return self.work.sizes
        return np.add.reduceat(self._row_sizes, self._starts[:, 0])

    @property
    def loss_scale(self) -> np.ndarray:
        """The examples in each client's average batch, if their losses are summed; else 1."""
        if self._averaged:
            return np.ones(len(self.work.sizes))
        return self.sizes / -(-self.work.sizes // self._width)

    def rewind(self) -> None:
        self._streams = list(map(self._passes, self.work.ids, self.work.sizes.tolist()))
        if self._fixed_steps:
            self._streams = [
                _cut_anew(own, self._fixed_steps * self._width) for own in self._streams
            ]
        self.steps = np.zeros(len(self._streams), np.int64)
        self.examples = 0.0

    def epoch(self, padded: bool) -> Iterator[list[BatchRows]]:
        """For each step, the batches of all clients that still have one.

        If `padded`, shorter batches are filled up with rows of weight 0. Otherwise only batches of
        one length are joined.
        """
        drawn = self._draw()
        is_real = drawn != _PADDING
        drawn *= is_real
        host_rows = (drawn & 0xFFFFFFFF) + self._starts
        lengths = counts = is_real.sum(2)
        if self._row_sizes is not None:
            counts = (is_real * self._row_sizes[host_rows]).sum(2)
        self.examples += float(counts.sum())

        upload, dtype = self._inputs.upload, self._inputs.dtype
        rows = upload(host_rows)
        keys = upload((drawn >> 32).astype(np.int32)) if self._keyed else None
        scale = real = upload(is_real, dtype)
        if self._averaged:
            scale = upload(is_real / np.where(counts > 0, counts, 1)[..., None], dtype)
        if self._row_weights is not None:
            scale = scale * upload(self._row_weights[host_rows], dtype)

        def batch(step: int, part: slice, length: int) -> BatchRows:
            is_whole = (part.stop - part.start, length) == drawn.shape[1:]
            at = step if is_whole else (step, part, slice(length))
            own_keys = None if keys is None else keys[at]
            return BatchRows(part, rows[at], host_rows[at], own_keys, real[at], scale[at])

        for step, own in enumerate(lengths.tolist()):
            yield [batch(step, part, length) for part, length in _parts(own, padded)]

    def _draw(self) -> np.ndarray:
        """An epoch's entries, [steps, clients, rows]."""
        steps = self._per_epoch
        if self.work.most_steps is not None:
            steps = np.minimum(steps, self.work.most_steps - self.steps)
        self.steps += steps
        drawn = np.full((len(steps), steps.max() * self._width), _PADDING)
        lengths = (steps * self._width).tolist()
        for row, stream, length in zip(drawn, self._streams, lengths, strict=True):
            row[:length] = next(stream)[:length]
        return drawn.reshape(len(steps), steps.max(), self._width).swapaxes(0, 1).copy()

    def _passes(self, client: int, size: int) -> Iterator[np.ndarray]:
        """Shuffled, and padded to whole batches. An entry is a row, with its key above it."""
        order = seeds.generator(self._seed, "shuffle", self.work.round, client)
        noise = (
            seeds.generator(self._seed, "keys", self.work.round, client) if self._keyed else None
        )
        in_order = np.arange(size + -size % self._width)
        in_order[size:] = _PADDING
        while True:
            shuffled = in_order.copy()
            order.shuffle(shuffled[:size])
            if noise:
                shuffled[:size] |= noise.integers(2**31, size=size) << 32
            yield shuffled


def _cut_anew(passes: Iterator[np.ndarray], length: int) -> Iterator[np.ndarray]:
    """`length` entries at a time."""
    waiting = next(passes)
    pass_length = len(waiting)
    while True:
        needed = math.ceil((length - len(waiting)) / pass_length)
        waiting = np.concatenate([waiting, *islice(passes, max(needed, 0))])
        yield waiting[:length]
        waiting = waiting[length:]


def _parts(lengths: list[int], padded: bool) -> Iterator[tuple[slice, int]]:
    """Runs of neighbours whose batches go together, each with its number of rows."""
    first = 0
    for _, neighbours in groupby(lengths, bool if padded else None):
        run = list(neighbours)
        if run[0]:
            yield slice(first, first + len(run)), max(run)
        first += len(run)
