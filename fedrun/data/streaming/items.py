"""Rows that are items of a Dataset. They are known by number, and are read only for a batch."""

import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedrun.data.io.cache import fingerprint
from fedrun.data.streaming import randomness
from fedrun.errors import UsageError
from fedrun.support import trees
from fedrun.support.private_torch import flatten_tree
from fedrun.support.trees import Tree
from fedrun.support.usercode import where_it_failed

SAMPLE_ITEMS = 32  # So many items of each split are checked and fingerprinted before training.
# Given items, it returns a batch's inputs and targets. The targets are None if they are in memory.
MakeBatch = Callable[[list[Any]], tuple[Tree, Tree]]


class Request(NamedTuple):
    """The items of one batch."""

    numbers: np.ndarray
    keys: np.ndarray | None = None  # Each seeds its item's transforms; by default it is the number.


class ItemBatch(NamedTuple):
    inputs: Tree
    targets: Tree
    not_finite: str = ""  # names an item that holds NaN or infinity, if there is one


class ItemReader:
    """Reads the items of several Datasets, which are numbered one Dataset after another."""

    def __init__(
        self, datasets: dict[str, Any], batchers: list[MakeBatch], has_collate: bool = False
    ) -> None:
        self.titles, self.datasets = list(datasets), list(datasets.values())
        self._batchers = batchers  # one for each Dataset
        self.has_collate = has_collate  # whether a function of the user's makes the batches
        self.offsets = np.cumsum([0, *map(len, self.datasets)])
        self._generators = [randomness.find_generators(dataset) for dataset in self.datasets]
        self._may_draw = [randomness.may_draw(dataset) for dataset in self.datasets]
        self._starts = self.offsets.tolist()
        self.classes = 0  # If set, a batch's targets must be class numbers below it.
        self.has_fixed_shapes = True  # whether batches of equal length can be stacked and joined
        self.shape_error: UsageError | None = None  # why items cannot share a batch, if they cannot

    def read(self, request: Request) -> ItemBatch:
        numbers = request.numbers.tolist()
        keys = numbers if request.keys is None else request.keys.tolist()
        with randomness.as_in_a_loader_process():
            items = list(map(self.item, numbers, keys))
            inputs, targets = self.batch_of(items, numbers)
        if self.classes and not 0 <= targets.min() <= targets.max() < self.classes:
            raise UsageError(
                f"A label of {self.name(numbers)} lies outside 0 to {self.classes - 1}, though "
                "none did when the data was first read."
            )
        return ItemBatch(inputs, targets, self._find_not_finite((inputs, targets), numbers))

    def item(self, number: int, key: int) -> Any:
        """Return one item. Call this inside `as_in_a_loader_process`."""
        part, index = self._locate(number)
        if self._may_draw[part]:
            randomness.seed_item(key % 2**31, self._generators[part])
        try:
            return self.datasets[part][index]
        except Exception as error:
            raise UsageError(f"Reading {self.name([number])} {where_it_failed(error)}") from None

    def batch_of(self, items: list[Any], numbers: Sequence[int]) -> tuple[Tree, Tree]:
        try:
            return self._batchers[self._locate(numbers[0])[0]](items)
        except UsageError as error:
            raise UsageError(f"{self.name(numbers)}: {error}") from None
        except Exception as error:
            forms = [trees.describe(item) for item in items]
            other = next((row for row, form in enumerate(forms) if form != forms[0]), 0)
            found = f"{self.name(numbers[:1])} is {forms[0]}"
            advice = "Return tensors, arrays or numbers, or give a function as `collate`."
            if other:
                found += f", and {self.name([numbers[other]])} is {forms[other]}"
                advice = (
                    "Make the items alike, or pad them in a function that is given as `collate`."
                )
            raise UsageError(
                f"{found}. Making a batch {where_it_failed(error)}\n{advice}"
            ) from None

    def name(self, numbers: Sequence[int]) -> str:
        """Name some items for a message, such as "item 7 of train['north']"."""
        places = map(self._locate, numbers[:3])
        names = [f"item {index} of {self.titles[part]}" for part, index in places]
        return ", ".join(names) + (", …" if len(numbers) > 3 else "")

    def _locate(self, number: int) -> tuple[int, int]:
        part = bisect_right(self._starts, number) - 1
        return part, int(number - self._starts[part])

    def _find_not_finite(self, batch: Tree, numbers: list[int]) -> str:
        """A model or a loss may handle NaN, so this is reported only if the run diverges."""
        for tensor in trees.tensors_in(batch):
            is_dense_float = tensor.is_floating_point() and tensor.layout == torch.strided
            if (
                is_dense_float
                and tensor.shape[:1] == (len(numbers),)
                and not tensor.sum().isfinite()
            ):
                is_finite = tensor.isfinite().reshape(len(numbers), -1).all(1)
                if not is_finite.all():
                    return self.name([numbers[int(is_finite.int().argmin())]])
        return ""


@dataclass(frozen=True)
class Items:
    """Some of a reader's items. It stands in for the array of inputs in `Examples`."""

    reader: ItemReader
    numbers: np.ndarray
    first: ItemBatch  # a batch of the split's first item alone

    @classmethod
    def of(cls, reader: ItemReader, numbers: np.ndarray) -> "Items":
        return cls(reader, numbers, reader.read(Request(numbers[:1])))

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: np.ndarray) -> "Items":
        return replace(self, numbers=self.numbers[rows])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of all inputs together. For a tree of inputs, it holds only their number."""
        inputs = self.first.inputs
        return len(self), *(inputs.shape[1:] if isinstance(inputs, Tensor) else ())

    @property
    def dtype(self) -> np.dtype:
        return self.first.inputs.numpy().dtype

    @property
    def has_targets(self) -> bool:
        return self.first.targets is not None

    @property
    def bytes_per_item(self) -> int:
        return sum(t.numel() * t.element_size() for t in trees.tensors_in(self.first[:2]))

    def read(self) -> ItemBatch:
        return self.reader.read(Request(self.numbers))

    @property
    def sample(self) -> np.ndarray:
        """The numbers of a few evenly spaced items."""
        count = min(len(self), SAMPLE_ITEMS)
        return self.numbers[np.linspace(0, len(self) - 1, count).astype(int)]

    def _digests(self, key: int) -> list[str]:
        """Return a hash of each sampled item and of one batch, with transforms seeded by `key`."""
        together = [] if self.reader.shape_error else [self.sample[:4]]  # This shows `collate`.
        requests = (Request(rows, rows + key) for rows in [*self.sample[:, None], *together])
        return [_digest(self.reader.read(request)[:2]) for request in requests]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the Datasets' names and lengths and, if they can be repeated, of some items."""
        sample = self._first_digests if self.is_repeatable else []
        return fingerprint(self.reader.titles, self.reader.offsets, sample)

    @cached_property
    def is_repeatable(self) -> bool:
        return self._digests(0) == self._first_digests

    @property
    def is_random(self) -> bool:
        """Whether a transform or `collate` is random, so that the data changes with the seed."""
        return self._digests(1) != self._first_digests

    @cached_property
    def _first_digests(self) -> list[str]:
        return self._digests(0)

    def seconds_per_item(self) -> float:
        began, numbers = time.perf_counter(), self.sample[:8].tolist()
        with randomness.as_in_a_loader_process():
            for number in numbers:
                self.reader.item(number, 0)
        return (time.perf_counter() - began) / len(numbers)


def _digest(batch: Tree) -> str:
    parts: list[Any] = []
    for leaf in flatten_tree(batch)[0]:
        if isinstance(leaf, Tensor):
            values = leaf.detach().cpu().to_dense().flatten().contiguous()
            parts += [trees.describe(leaf), values.view(torch.uint8).numpy()]
        else:
            parts.append(leaf if isinstance(leaf, str | int | float) else type(leaf).__name__)
    return fingerprint(*parts)
