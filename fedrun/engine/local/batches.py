"""The order in which clients see their rows, laid out so that many clients share a step."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedrun.config.schema import Settings
from fedrun.engine.network.inputs import Inputs
from fedrun.support import seeds

_PADDING = -1


class Batch(NamedTuple):
    """One batch each for some neighbouring clients. The rest are all [clients, rows]."""

    part: slice
    rows: Tensor  # into the clients' examples, taken one client after another
    host_rows: np.ndarray
    keys: Tensor | None  # a random whole number per row, for augmentation and dropout
    real: Tensor  # 0 where a row only pads a shorter batch, else 1
    scale: Tensor  # each row's weight in the gradient


def batch_rows(batch_size: int | str, size: int) -> int:
    return min(batch_size, size) if isinstance(batch_size, int) else size


class Batches:
    """For clients in falling order of size, so that those with batches left come first.

    If `padded`, shorter batches are filled up with rows of weight 0. Otherwise only batches of
    one length share a step.
    """

    def __init__(
        self,
        settings: Settings,
        inputs: Inputs,
        round: int,
        clients: Sequence[int],
        sizes: np.ndarray,
        padded: bool,
        keyed: bool,
    ) -> None:
        self._inputs, self._padded, self._keyed = inputs, padded, keyed
        self._averaged = settings.client.reduction == "mean"
        self._width = batch_rows(settings.client.batch_size, int(sizes[0]))
        self._starts = (sizes.cumsum() - sizes)[:, None]
        fixed = settings.client.steps_per_epoch
        self._per_epoch = np.full(len(sizes), fixed) if fixed else -(-sizes // self._width)
        self._streams = [
            self._epochs(settings.seed, round, client, size, steps * self._width)
            for client, size, steps in zip(
                clients, sizes.tolist(), self._per_epoch.tolist(), strict=True
            )
        ]
        self.steps = np.zeros(len(sizes), np.int64)
        self.examples = 0

    def epoch(self) -> Iterator[list[Batch]]:
        """For each step, the batches of all clients that still have one."""
        drawn = np.full((len(self._streams), self._per_epoch[0] * self._width), _PADDING)
        for row, stream in zip(drawn, self._streams, strict=True):
            own = next(stream)
            row[: len(own)] = own
        drawn = drawn.reshape(len(drawn), -1, self._width).swapaxes(0, 1).copy()
        is_real = drawn != _PADDING
        lengths = is_real.sum(2)
        self.steps += self._per_epoch
        self.examples += int(lengths.sum())

        drawn *= is_real
        host_rows = (drawn & 0xFFFFFFFF) + self._starts
        upload, dtype = self._inputs.upload, self._inputs.dtype
        rows, real = upload(host_rows), upload(is_real, dtype)
        keys = upload((drawn >> 32).astype(np.int32)) if self._keyed else None
        scale = (
            upload(is_real / np.maximum(lengths, 1)[..., None], dtype) if self._averaged else real
        )

        def batch(step: int, part: slice, length: int) -> Batch:
            is_whole = (part.stop - part.start, length) == drawn.shape[1:]
            at = step if is_whole else (step, part, slice(length))
            own_keys = None if keys is None else keys[at]
            return Batch(part, rows[at], host_rows[at], own_keys, real[at], scale[at])

        for step, own in enumerate(lengths.tolist()):
            yield [batch(step, part, length) for part, length in self._parts(own)]

    def _parts(self, lengths: list[int]) -> Iterator[tuple[slice, int]]:
        if self._padded:
            yield slice(0, len(lengths) - lengths.count(0)), max(lengths)
            return
        first = 0
        for length, run in groupby(lengths):
            last = first + len(list(run))
            if length:
                yield slice(first, last), length
            first = last

    def _epochs(
        self, seed: int, round: int, client: int, size: int, length: int
    ) -> Iterator[np.ndarray]:
        """`length` entries at a time from successive shuffled passes: a row, with its key above."""
        order = seeds.generator(seed, "shuffle", round, client)
        noise = seeds.generator(seed, "keys", round, client) if self._keyed else None
        in_order = np.concatenate([np.arange(size), np.full(-size % self._width, _PADDING)])
        waiting = in_order[:0]
        while True:
            while len(waiting) < length:
                shuffled = in_order.copy()
                order.shuffle(shuffled[:size])
                if noise:
                    shuffled[:size] |= noise.integers(2**31, size=size) << 32
                waiting = np.concatenate([waiting, shuffled]) if len(waiting) else shuffled
            yield waiting[:length]
            waiting = waiting[length:]
