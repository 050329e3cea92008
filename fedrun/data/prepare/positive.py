"""data.positive: two classes made of many."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.examples import Source
from fedrun.errors import UsageError, nearest


def with_positive(source: Source, config: Data) -> Source:
    """The chosen labels become 1, and all others 0."""
    setting = config.positive
    names = source.preparation.get("labels", source.labels) or []
    if source.task != "multiclass":
        raise UsageError(f"data.positive needs one class per row, and this data is {source.task}.")
    chosen = np.zeros(len(names), np.bool_)
    absent = []
    for value in setting if isinstance(setting, list) else [setting]:
        exact = [str(name) == str(value) for name in names]
        matching = exact if any(exact) else [_plain(name) == _plain(value) for name in names]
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
        if not _plain(value).removeprefix("-").isdecimal() and not config.verbatim:
            raise UsageError(f"{note}{nearest(value, map(str, names))} Correct it, or take it out.")
        warnings.append(note)
    positive = [name for name, is_chosen in zip(names, chosen, strict=True) if is_chosen]
    splits: dict[str, Any] = source.splits
    return replace(
        source,
        **{name: replace(own, y=chosen[own.y].astype(np.int64)) for name, own in splits.items()},
        labels=[0, 1],
        identity=None,
        preparation=source.preparation | {"labels": [0, 1], "positive": positive},
        warnings=warnings,
    )


def _plain(label: Any) -> str:
    return str(label).casefold().removesuffix(".0")
