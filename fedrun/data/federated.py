"""A run's data once it is split, prepared and divided among the clients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from scipy import sparse

from fedrun.config import catalog
from fedrun.config.schema import Partition
from fedrun.config.traits import Traits
from fedrun.contracts.tokens import TokenSpec
from fedrun.data.augment import ImageInput
from fedrun.data.examples import Examples, LazyExamples, Matrix, Split, evenly_spaced
from fedrun.data.streaming.items import Items
from fedrun.support.tags import SERVER

if TYPE_CHECKING:
    from fedrun.data.prepare.preparation import Preparation
    from fedrun.data.prepare.step import Step


@dataclass(frozen=True)
class Owners:
    """All the clients: first those that train, in order, and then those with held-out rows only."""

    names: list[str]
    sizes: np.ndarray  # each client's number of training rows
    of_rows: dict[str, np.ndarray]  # for each held-out split, each row's client


@dataclass(frozen=True)
class FederatedData:
    """The prepared data of a run, and the division of its training rows among the clients."""

    train: Split
    held_out: dict[str, Split]  # "test", "val" and any others, where they exist
    offsets: np.ndarray  # Client i has the positions offsets[i] to offsets[i + 1] of `indices`.
    images: ImageInput | None
    preparation: "Preparation"
    partition: Partition  # with `auto` resolved
    remark: str
    indices: np.ndarray | None = None  # training rows, client after client; None if in that order
    source_rows: dict[str, np.ndarray] = field(default_factory=dict)  # row numbers before the split
    rows_read: int = 0  # the number of rows that `source_rows` chooses from
    split_remark: str = ""  # These two are for the run's header.
    partition_remark: str = ""
    last_value_errors: dict[str, float] = field(default_factory=dict)  # of a forecast, by tag
    fingerprints: dict[str, str] = field(default_factory=dict)
    client_names: list[str] | None = None  # as in the user's file, if the file names the clients
    natural_clients: int = 0  # the number of clients in the file, if the partition follows them
    find_owners: Callable[[], Owners] | None = None  # None for data that is read client by client
    is_past_trunk: bool = False  # whether the rows are a frozen trunk's outputs
    public: Split | None = None  # the rows that steps may be fitted on, if there are any
    server: Split | None = None  # the server's own rows, if it has any

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    @cached_property
    def _first_row(self) -> Examples:
        return self.train.take(np.arange(1))

    @property
    def is_sparse(self) -> bool:
        return bool(sparse.issparse(self._first_row.x))

    @property
    def items(self) -> Items | None:
        """The training inputs, if they are read batch by batch."""
        is_streamed = isinstance(self.train, Examples) and isinstance(self.train.x, Items)
        return cast(Examples, self.train).x if is_streamed else None

    @property
    def has_live_targets(self) -> bool:
        """Whether the targets come with each batch, in which case `y` is not trained on."""
        return self.items is not None and self.items.has_targets

    @property
    def has_labels(self) -> bool:
        """Whether `y` holds labels by which rows can be stratified and counted."""
        return self.task_traits.has_labels and 0 not in self._first_row.y.shape

    @property
    def can_count_labels(self) -> bool:
        """Whether `y` is what the clients train on, so that its labels can be counted."""
        if self.has_live_targets:
            return self.has_labels and self.task != "segmentation"
        return self.task != "any"

    @property
    def is_augmented(self) -> bool:
        return bool(self.images and self.images.augment)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape of one example in memory."""
        return tuple(map(int, self._first_row.x.shape[1:]))

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one example as the model receives it."""
        return self.images.output_shape(self.stored_shape) if self.images else self.stored_shape

    @property
    def task(self) -> str:
        return self.preparation.task

    @property
    def task_traits(self) -> Traits:
        return catalog.traits_of("task", self.task)

    @property
    def labels(self) -> list[Any] | None:
        return self.preparation.labels

    @property
    def tokens(self) -> TokenSpec | None:
        return None if self.is_past_trunk else self.preparation.tokens

    @property
    def are_token_ids(self) -> bool:
        """Whether the rows are certainly token ids, and not just whole numbers."""
        has_tokenizer = self.preparation.tokenizer is not None
        return bool(self.tokens) and (self.task == "next_token" or has_tokenizer)

    @property
    def outputs(self) -> int:
        if self.preparation.outputs:
            return self.preparation.outputs
        if self.tokens and self.tokens.per_position:
            return self.tokens.count
        y = self._first_row.y
        is_one_logit = self.task == "multiclass" and y.dtype.kind == "f"  # as a plain loss takes it
        if self.task == "survival" or is_one_logit:
            return 1
        return len(self.labels) if self.labels else int([*y.shape, 1][1])

    def sample(self, count: int) -> Examples:
        """Return evenly spaced training rows to try code on, or one if items cannot be batched."""
        is_alone = self.items is not None and self.items.reader.shape_error
        return self.train.take(evenly_spaced(len(self.train), 1 if is_alone else count))

    def rows_of(self, clients: Sequence[int]) -> np.ndarray:
        """Return the numbers of these clients' training rows, one client after another."""
        rows = np.concatenate([np.arange(*self.offsets[c : c + 2]) for c in clients])
        return rows if self.indices is None else self.indices[rows]

    def examples_of(self, clients: Sequence[int]) -> Examples:
        return self.train.take(self.rows_of(clients))

    def targets_of(self, client: int) -> Matrix:
        if isinstance(self.train, LazyExamples) or self.indices is None:
            return self.examples_of([client]).y
        return self.train.y[self.indices[slice(*self.offsets[client : client + 2])]]

    @property
    def loaded_splits(self) -> dict[str, Examples]:
        """The splits of in-memory data, including "public" unless it is the training split."""
        splits = {"train": self.train, **self.held_out}
        if self.server is not None:
            splits[SERVER] = self.server
        if self.public is not None and self.public is not self.train:
            splits["public"] = self.public
        return cast(dict[str, Examples], splits)

    def with_splits(self, splits: dict[str, Examples]) -> "FederatedData":
        held_out: dict[str, Split] = dict(splits)
        train = held_out.pop("train")
        public = held_out.pop("public", None if self.public is None else train)
        server = held_out.pop(SERVER, None)
        return replace(self, train=train, public=public, server=server, held_out=held_out)

    def transformed_by(self, step: "Step") -> "FederatedData":
        splits = self.loaded_splits
        fitted_on = "public" if "public" in splits else "train"
        step.fit(splits[fitted_on])
        for name, rows in splits.items():
            splits[name] = step.transform(rows)
            step.warn_about(splits[name], name == fitted_on)
        steps = (*self.preparation.steps, step)
        preparation = replace(self.preparation, steps=steps, **step.changed_facts())
        return replace(self.with_splits(splits), preparation=preparation)
