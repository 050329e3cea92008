"""The classes that hold data. They keep a few large arrays, and no object per client."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy import sparse

from fedrun.config.schema import Data
from fedrun.contracts.tokens import TokenSpec
from fedrun.data.augment import ImageInput
from fedrun.data.io.cache import fingerprint
from fedrun.data.streaming.items import Items
from fedrun.errors import UsageError

if TYPE_CHECKING:
    from fedrun.data.prepare.step import Step

Matrix = Any  # a NumPy array or a SciPy CSR array, with one example per row


@dataclass(frozen=True)
class Examples:
    """Examples, one per row.

    If `x` is `Items`, the inputs are read batch by batch. The items may bring their targets too.
    `y` then only says how to split and partition them, and may have no columns.
    """

    x: Matrix  # floats, token ids, texts, uint8 images as [rows, height, width, channels], or Items
    y: Matrix  # class numbers, [rows, outputs], tokens' ids, masks, or None for rows to predict
    client: np.ndarray | None = None  # each row's client number, from 0
    client_names: list[str] | None = None  # by client number
    # These two serve only to split the rows. Their values mean the same in every split.
    group: np.ndarray | None = None  # each row's group number, from 0
    time: np.ndarray | None = None  # each row's time, as a number

    def __len__(self) -> int:
        return int(self.x.shape[0])

    @property
    def arrays(self) -> tuple[Matrix, Matrix, np.ndarray | None]:
        return self.x.fingerprint if isinstance(self.x, Items) else self.x, self.y, self.client

    @property
    def client_count(self) -> int:
        return 0 if self.client is None else int(self.client.max()) + 1

    def take(self, rows: np.ndarray) -> "Examples":
        if not (isinstance(self.x, np.ndarray) and self.x.flags.c_contiguous):
            x = self.x[rows]
        else:  # Torch copies on all threads, into memory that the engine need not copy again.
            x = torch.from_numpy(self.x).index_select(0, torch.from_numpy(rows)).numpy()
        client, group, time = (pick(key, rows) for key in (self.client, self.group, self.time))
        return Examples(x, self.y[rows], client, self.client_names, group, time)

    @property
    def names_by_number(self) -> list[str]:
        """The clients' names. If the data gives them none, their numbers serve as names."""
        return self.client_names or [str(number) for number in range(self.client_count)]


@dataclass(frozen=True)
class LazyExamples:
    """Examples that are read or generated client by client, when they are needed."""

    offsets: np.ndarray  # Client i has the rows from offsets[i] to offsets[i + 1].
    read: Callable[[int, np.ndarray], tuple[Matrix, Matrix]]  # (client, its rows) to sparse x, y

    def __len__(self) -> int:
        return int(self.offsets[-1])

    @property
    def client_count(self) -> int:
        return len(self.offsets) - 1

    def take(self, rows: np.ndarray) -> Examples:
        clients = self.offsets.searchsorted(rows, side="right") - 1
        starts = np.flatnonzero(np.diff(clients, prepend=-1))
        groups = zip(clients[starts], np.split(rows, starts[1:]), strict=True)
        parts = [self.read(int(client), group - self.offsets[client]) for client, group in groups]
        x, y = (sparse.vstack(column, format="csr") for column in zip(*parts, strict=True))
        return Examples(x, y, clients)


Split = Examples | LazyExamples


@dataclass(frozen=True)
class FileFormat:
    """How a reader read its files, so that a new file can be read in the same way."""

    label_column: str | None = None  # of a table; "" if the next token is predicted
    text_columns: list[str] | None = None
    features: list[dict[str, Any]] | None = None  # of a table; see `sheets.columns.Feature`
    columns: dict[str, dict[str, Any]] | None = None  # how each column of a table was read
    sparse: bool | None = None  # whether a table's features are a sparse matrix
    hashed: bool | None = None  # whether a table's categories are replaced by hash buckets
    first_index: int | None = None  # the index of a LIBSVM file's first feature
    bits: int | None = None  # the number of bits that 16-bit images use
    window: dict[str, Any] | None = None  # of a forecast; see `sheets.windows.Window`
    item_inputs: Any = None  # of a Dataset: the type and shape of each tensor, in the inputs' form
    item_key: str | None = None  # of a Dataset of dicts: the inputs' key, if there is only one


@dataclass(frozen=True, kw_only=True)
class DataFacts:
    """What is known about a data set once it is read. `Preparation` copies it from the `Source`."""

    images: ImageInput | None = None
    outputs: int = (
        0  # the number of classes or values to predict; a reader may leave it to the labels
    )
    file_format: FileFormat = FileFormat()
    positive: list[Any] | None = None  # the original labels that make up the positive class
    tokens: TokenSpec | None = None  # None if the rows cannot be token ids
    pretrained_settings: dict[str, Any] = field(default_factory=dict)  # as the model resolved them


@dataclass(frozen=True)
class Source(DataFacts):
    """A data set as a reader returns it, before it is split, prepared and partitioned."""

    task: str
    labels: list[Any] | None  # the value of each output; None for regression
    train: Split
    test: Split | None = None
    val: Split | None = None
    other_splits: dict[str, Split] = field(default_factory=dict)  # scored under their names
    overlap: int = 0  # If the rows are sliding windows, each overlaps this many of the next rows.
    texts: list[str] | None = None  # If there are texts, x holds each row's index in this list.
    steps: Sequence["Step"] = ()  # to be fitted and applied after the split
    applied_steps: Sequence["Step"] = ()  # steps that the rows have gone through already
    coarse: np.ndarray | None = None  # each class's coarse label
    identity: str | None = None  # a fingerprint to use in place of the arrays' fingerprint
    remark: str = ""  # These two are for the run's header.
    split_remark: str = ""
    has_dropped_rows: bool = False  # whether the training rows are numbered unlike the file's
    warnings: Sequence[str] = ()
    written_labels: list[Any] | None = None  # the labels as the file spells them, such as 007

    @property
    def splits(self) -> dict[str, Any]:
        """The splits that exist, by name. Each is either `Examples` or `LazyExamples`."""
        splits = {"train": self.train, "test": self.test, "val": self.val} | self.other_splits
        return {name: split for name, split in splits.items() if split is not None}

    @property
    def is_streamed(self) -> bool:
        return isinstance(self.train, Examples) and isinstance(self.train.x, Items)

    @property
    def fingerprint(self) -> str:
        arrays = (array for split in self.splits.values() for array in split.arrays)
        return self.identity or fingerprint(self.labels, *arrays)

    def map_splits(self, change: Callable[[Examples], Examples]) -> "Source":
        return self.with_splits({name: change(rows) for name, rows in self.splits.items()})

    def with_splits(self, splits: dict[str, Any]) -> "Source":
        others = dict(splits)
        usual = {name: others.pop(name, None) for name in ("train", "test", "val")}
        return replace(self, other_splits=others, **usual)

    def with_step(self, step: "Step") -> "Source":
        return replace(self, steps=[*self.steps, step])

    def look_up_texts(self, rows: Examples) -> Examples:
        """Return the rows with their texts in x, in place of the texts' indices."""
        return replace(rows, x=np.array(self.texts, object)[rows.x[:, 0].astype(int)])


def forbids_fitting(config: Data) -> bool:
    return config.protect is True and not config.public_fraction


def cuts_rows(config: Data, has_test: bool) -> bool:
    """Return whether a split will be cut that may have rows of one client on both sides."""
    has_fraction = config.val_fraction or (config.test_fraction and not has_test)
    return bool(has_fraction) and config.split_by != "client"


def pick(values: np.ndarray | None, rows: np.ndarray) -> np.ndarray | None:
    return None if values is None else values[rows]


def concatenate(parts: Sequence[Examples]) -> Examples:
    """Join rows that all have clients. The clients are matched by name."""
    xs, ys = [rows.x for rows in parts], [rows.y for rows in parts]
    if isinstance(xs[0], Items):
        x = replace(xs[0], numbers=np.concatenate([items.numbers for items in xs]))
    else:
        x = stack_rows(xs)
    ids = np.concatenate([np.array(rows.names_by_number)[rows.client] for rows in parts])
    return Examples(x, stack_rows(ys), *number_clients(ids))


def stack_rows(parts: list[Matrix]) -> Matrix:
    if sparse.issparse(parts[0]):
        return sparse.vstack(parts, format="csr")
    return np.concatenate(parts)


def is_constant_within(key: np.ndarray, values: np.ndarray) -> bool:
    """Return whether all rows with the same key have the same value. Keys count from -1 or 0."""
    value_of_key = np.zeros(key.max() + 2, values.dtype)
    value_of_key[key] = values
    return bool((value_of_key[key] == values).all())


def evenly_spaced(total: int, count: int) -> np.ndarray:
    """Pick `count` positions among `total` items, from the first item to the last."""
    return np.linspace(0, total - 1, count).astype(int)


def offsets_of(sizes: Any) -> np.ndarray:
    """Return where consecutive groups of these sizes start, followed by the last group's end."""
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


def number_clients(ids: Any) -> tuple[np.ndarray, list[str]]:
    """Turn each row's client id into a client number. Also return the clients' sorted names."""
    unique, numbers = np.unique(ids, return_inverse=True)
    suffix = ".0" if unique.dtype.kind == "f" else ""
    return numbers, [str(name).removesuffix(suffix) for name in unique.tolist()]


def rows_by_client(client: np.ndarray) -> dict[int, np.ndarray]:
    numbers, counts = np.unique(client, return_counts=True)
    rows = np.split(np.argsort(client, kind="stable"), counts.cumsum()[:-1])
    return dict(zip(numbers.tolist(), rows, strict=True))


def reshape_rows(x: Matrix, shape: list[Any] | None) -> Matrix:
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
