"""Changes to the targets: data.max_tags, data.binary and data.positive."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.examples import Examples, Source, forbids_fitting
from fedrun.data.prepare import labels
from fedrun.data.prepare.step import Step
from fedrun.errors import UsageError, did_you_mean


@dataclass
class FrequentTags(Step):
    """Keep the data.max_tags most frequent tags, or all tags if privacy forbids counting them."""

    changes_targets = True

    tags: list[Any]  # the tag of each column of the targets
    config: Data
    kept: np.ndarray | None = None  # column numbers

    def fit(self, rows: Examples) -> None:
        if not forbids_fitting(self.config):
            self.kept = labels.most_frequent(rows.y, self.config.max_tags)
            if not len(self.kept):
                raise UsageError("No training row has a tag. Check data.label.")
        elif len(self.tags) > self.config.max_tags:
            raise UsageError(
                f"There are {len(self.tags):,} tags. Under privacy, choosing the most frequent "
                "takes public rows: set data.public_fraction, or keep all the tags.",
                {"data.max_tags": len(self.tags)},
            )

    def transform(self, rows: Examples) -> Examples:
        return rows if self.kept is None else replace(rows, y=rows.y[:, self.kept])

    def changed_facts(self) -> dict[str, Any]:
        return {} if self.kept is None else {"labels": [self.tags[tag] for tag in self.kept]}


@dataclass
class BinaryTargets(Step):
    """Turn classes into regression targets, as FL-NTK does: 1 for odd classes and -1 for even."""

    changes_targets = True

    positive: list[Any]  # the labels of the odd classes

    def transform(self, rows: Examples) -> Examples:
        return replace(rows, y=(rows.y % 2 * 2.0 - 1)[:, None])

    def changed_facts(self) -> dict[str, Any]:
        return {"task": "regression", "labels": None, "positive": self.positive}


def with_binary_targets(source: Source) -> Source:
    if source.task == "regression":
        return source
    if source.task == "multilabel":
        raise UsageError("data.binary=true needs one class per row, and this data has tags.")
    return source.with_step(BinaryTargets((source.labels or [])[1::2]))


def with_positive(source: Source, config: Data) -> Source:
    """Make two classes: the labels in data.positive become 1, and all others 0."""
    setting = config.positive
    names = source.written_labels or source.labels or []
    if source.task != "multiclass":
        raise UsageError(f"data.positive needs one class per row, and this data is {source.task}.")
    chosen = np.zeros(len(names), np.bool_)
    absent = []
    for value in setting if isinstance(setting, list) else [setting]:
        exact = [str(name) == str(value) for name in names]
        matching = exact if any(exact) else [_fold(name) == _fold(value) for name in names]
        if not any(matching):
            absent.append(value)
        chosen |= matching
    if chosen.all() or not chosen.any():
        raise UsageError(
            f"data.positive must name some of the labels, and not all: "
            f"{', '.join(map(str, names[:60]))}."
        )
    warnings = list(source.warnings)
    for value in absent:
        note = f"data.positive names {value}, which no row has as its label."
        # A grade that this data lacks changes nothing, but a misspelt name makes its rows negative.
        if not _fold(value).removeprefix("-").isdecimal() and not config.verbatim:
            raise UsageError(
                f"{note}{did_you_mean(value, map(str, names))} Correct it, or take it out."
            )
        warnings.append(note)

    source = source.map_splits(lambda rows: replace(rows, y=chosen[rows.y].astype(np.int64)))
    source = replace(source, labels=[0, 1], written_labels=None, identity=None)
    return replace(source, positive=list(compress(names, chosen)), warnings=warnings)


def _fold(label: Any) -> str:
    return str(label).casefold().removesuffix(".0")
