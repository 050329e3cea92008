"""The one form that all data takes: a few large arrays, with no object per client."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse

from fedrun.config.schema import Data, Partition
from fedrun.contracts.tokens import TokenSpec
from fedrun.data.augment import ImageInput
from fedrun.data.io.cache import fingerprint
from fedrun.errors import UsageError

Matrix = Any  # a NumPy array or a SciPy CSR array, with one example per row


@dataclass(frozen=True)
class Examples:
    x: Matrix  # floats, token ids, or uint8 images as [rows, height, width, channels]
    y: Matrix  # class numbers, [rows, outputs], or the next tokens' ids
    client: np.ndarray | None = None  # whole numbers from 0

    def __len__(self) -> int:
        return int(self.x.shape[0])

    @property
    def client_count(self) -> int:
        return 0 if self.client is None else int(self.client.max()) + 1

    def take(self, rows: np.ndarray) -> "Examples":
        if sparse.issparse(self.x) or not self.x.flags.c_contiguous:
            x = self.x[rows]
        else:  # on all threads, into memory that the engine need not copy again
            x = torch.from_numpy(self.x).index_select(0, torch.from_numpy(rows)).numpy()
        return Examples(x, self.y[rows], None if self.client is None else self.client[rows])


@dataclass(frozen=True)
class LazyExamples:
    """Examples that are read or made client by client, when they are asked for."""

    offsets: np.ndarray
    read: Callable[[int, np.ndarray], tuple[Matrix, Matrix]]  # (client, its rows) to sparse x, y

    def __len__(self) -> int:
        return int(self.offsets[-1])

    @property
    def client_count(self) -> int:
        return len(self.offsets) - 1

    def take(self, rows: np.ndarray) -> Examples:
        owner = self.offsets.searchsorted(rows, side="right") - 1
        starts = np.flatnonzero(np.diff(owner, prepend=-1))
        runs = zip(owner[starts], np.split(rows, starts[1:]), strict=True)
        parts = [self.read(int(client), own - self.offsets[client]) for client, own in runs]
        x, y = (sparse.vstack(column, format="csr") for column in zip(*parts, strict=True))
        return Examples(x, y, owner)


Split = Examples | LazyExamples
Encoder = Callable[[Examples], Examples]
# Learns from the public split if there is one, and else from the training split, though nothing
# across clients if `learns_nothing`. Gives the encoder and, for the run's folder, what it learnt.
Fit = Callable[[Examples], tuple[Encoder, dict[str, Any]]]


@dataclass(frozen=True)
class Source:
    """What a reader yields."""

    task: str
    labels: list[Any] | None  # the value of each output; none for regression
    train: Split
    test: Split | None = None
    val: Split | None = None
    images: ImageInput | None = None
    texts: list[str] | None = None  # With them, x holds each row's place in this list.
    fits: Sequence[Fit] = ()
    coarse: np.ndarray | None = None  # each class's coarse label
    client_names: dict[str, list[str]] = field(default_factory=dict)  # by split, by client number
    identity: str | None = None  # stands for the content where that is generated or never all read
    preparation: dict[str, Any] = field(default_factory=dict)
    remark: str = ""  # for the header
    warnings: Sequence[str] = ()

    @property
    def splits(self) -> dict[str, Split]:
        given = {"train": self.train, "test": self.test, "val": self.val}
        return {name: split for name, split in given.items() if split is not None}

    @property
    def fingerprint(self) -> str:
        arrays = (part for split in self.splits.values() for part in vars(split).values())
        return self.identity or fingerprint(self.labels, *arrays)


@dataclass(frozen=True)
class Owners:
    """The clients that train, in their order, and then those with held-out rows only."""

    names: list[str]
    sizes: np.ndarray  # training rows
    of_rows: dict[str, np.ndarray]  # by held-out split, each row's client


@dataclass(frozen=True)
class FederatedData:
    task: str
    train: Split
    held_out: dict[str, Split]  # "test" and "val", where they exist
    offsets: np.ndarray  # client i owns positions offsets[i] to offsets[i + 1] of `indices`
    images: ImageInput | None
    preparation: dict[str, Any]  # labels, vocabulary, scaling: all that new data must go through
    partition: Partition  # with `auto` resolved
    remark: str
    indices: np.ndarray | None = None  # training rows, client after client; else already in order
    source_rows: dict[str, np.ndarray] = field(default_factory=dict)  # before they were split
    fingerprints: dict[str, str] = field(default_factory=dict)
    client_names: list[str] | None = None  # as in the user's file, where the clients are its own
    natural_clients: int = 0  # how many the data brings itself, if the partition goes by them
    find_owners: Callable[[], Owners] | None = None  # not for data that is read client by client
    is_past_trunk: bool = False  # whether the rows are a frozen trunk's outputs
    public: Split | None = None  # the rows that anything may be learnt from, if there are any

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    @cached_property
    def _first(self) -> Examples:
        return self.train.take(np.arange(1))

    @property
    def is_sparse(self) -> bool:
        return bool(sparse.issparse(self._first.x))

    @property
    def is_augmented(self) -> bool:
        return bool(self.images and self.images.augment)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(map(int, self._first.x.shape[1:]))

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.images.output_shape(self.stored_shape) if self.images else self.stored_shape

    @property
    def labels(self) -> list[Any] | None:
        return self.preparation["labels"]

    @property
    def tokens(self) -> TokenSpec | None:
        """If the rows could be token ids."""
        return None if self.is_past_trunk else token_spec(self.preparation)

    @property
    def are_ids(self) -> bool:
        """Whether the rows can be nothing but token ids."""
        return bool(self.tokens) and (self.task == "next_token" or "tokenizer" in self.preparation)

    @property
    def outputs(self) -> int:
        if self.tokens and self.tokens.per_position:
            return self.tokens.count
        return len(self.labels) if self.labels else int(self._first.y.shape[1])

    def rows_of(self, clients: Sequence[int]) -> np.ndarray:
        """The training rows of these clients, one client after another."""
        rows = np.concatenate([np.arange(*self.offsets[c : c + 2]) for c in clients])
        return rows if self.indices is None else self.indices[rows]

    def of_clients(self, clients: Sequence[int]) -> Examples:
        return self.train.take(self.rows_of(clients))

    def targets_of(self, client: int) -> Matrix:
        if isinstance(self.train, LazyExamples) or self.indices is None:
            return self.of_clients([client]).y
        return self.train.y[self.indices[slice(*self.offsets[client : client + 2])]]


def learns_nothing(config: Data) -> bool:
    """Whether the clients' rows are protected, and there are no public ones to prepare them by."""
    return config.protect is True and not config.public_fraction


def token_spec(preparation: dict[str, Any]) -> TokenSpec | None:
    return TokenSpec(**preparation["tokens"]) if "tokens" in preparation else None


def evenly_spaced(total: int, count: int) -> np.ndarray:
    """Pick `count` positions among `total` items, from the first item to the last."""
    return np.linspace(0, total - 1, count).astype(int)


def offsets_of(sizes: Any) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


def numbered(ids: Any) -> tuple[list[str], np.ndarray]:
    """The clients' names in order, and each row's client."""
    names, numbers = np.unique(ids, return_inverse=True)
    is_float = names.dtype.kind == "f"
    return [str(own).removesuffix(".0" * is_float) for own in names.tolist()], numbers


def rows_by_client(client: np.ndarray) -> dict[int, np.ndarray]:
    numbers, counts = np.unique(client, return_counts=True)
    rows = np.split(np.argsort(client, kind="stable"), counts.cumsum()[:-1])
    return dict(zip(numbers.tolist(), rows, strict=True))


def shaped(x: Matrix, shape: list[Any] | None) -> Matrix:
    """The rows in the shape that data.shape asks for."""
    if shape is None:
        return x
    values = math.prod(x.shape[1:])
    if sparse.issparse(x):
        raise UsageError("data.shape needs dense rows, and these are sparse.")
    if not all(type(side) is int and side > 0 for side in shape) or math.prod(shape) != values:
        raise UsageError(
            f"data.shape={shape} must be whole numbers whose product is {values:,}, the number "
            "of values in a row."
        )
    return x.reshape(len(x), *shape)
