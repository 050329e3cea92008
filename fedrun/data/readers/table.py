"""A table: numeric columns are standardised, and text columns are one-hot encoded."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.examples import Encoder, Examples, Source
from fedrun.data.sheets.columns import (
    lookalikes,
    names_in,
    numbers_of,
    read_labelled,
    refuse_missing,
    text_of,
)
from fedrun.data.sheets.sheet import Sheet
from fedrun.errors import UsageError

MOST_CATEGORIES = 200
MOST_VALUES = 2.5e8
_UNNAMED = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.\d+")
_COUNTER = re.compile(
    r"index|idx|(.*[ _])?id|level_0|row([ _]?(no|number))?|n[or]\.?|#", re.IGNORECASE
)


def table(config: Data) -> Source:
    source, found = read_labelled(config, partial(_features, config))
    numeric = np.array([feature["value"] is None for feature in found["features"]])

    def standardise(train: Examples) -> tuple[Encoder, dict[str, Any]]:
        mean = np.where(numeric, train.x.mean(0), 0)
        std = np.where(numeric & (np.ptp(train.x, axis=0) > 0), train.x.std(0), 1)
        learnt = {"features": found["features"], "mean": mean.tolist(), "std": std.tolist()}
        return lambda rows: replace(rows, x=(rows.x - mean) / std), learnt

    remark = f"{numeric.sum()} numeric and {(~numeric).sum()} one-hot features"
    return replace(source, fits=[*source.fits, standardise], remark=remark)


def _features(
    config: Data, sheet: Sheet, special: list[str], warnings: list[str]
) -> dict[str, Any]:
    chosen = [sheet.find(name, "data.features") for name in names_in(config.features)]
    categorical = [sheet.find(name, "data.categorical") for name in names_in(config.categorical)]
    for name in set(chosen) & set(special):
        raise UsageError(f"'{name}' is the label or the client. Take it out of data.features.")

    blocks = []
    features: list[dict[str, str | None]] = []
    for name in chosen or [name for name in sheet.table.column_names if name not in special]:
        if not chosen and _UNNAMED.fullmatch(name):
            if any(text_of(sheet, name).to_pylist()):
                warnings.append(f"{sheet.where(name)} has no name, and is left out as an index.")
            continue
        values = None if name in categorical else numbers_of(sheet, name, config.decimal)
        if values is None:
            names, codes = _categories(sheet, name, name in categorical)
            warnings += lookalikes(sheet, name, names)
            features += [{"column": name, "value": value} for value in names]
        elif not chosen and _COUNTER.fullmatch(name) and len(np.unique(values)) == len(values):
            warnings.append(f"{sheet.where(name)} numbers the rows, and is left out.")
            continue
        else:
            if not chosen and (values % 1 == 0).all() and (np.diff(values) > 0).all():
                warnings.append(
                    f"{sheet.where(name)} rises from row to row like an index, which in a sorted "
                    "file gives the label away. Choose the columns with data.features=[a,b]."
                )
            features.append({"column": name, "value": None})
        if len(features) * len(sheet) > MOST_VALUES:
            raise UsageError(
                f"{sheet.path}: {len(sheet):,} rows of {len(features):,} features or more pass the "
                f"limit of {MOST_VALUES:,.0f} values. Choose columns with data.features=[a,b]."
            )
        blocks.append(
            codes[:, None] == np.arange(len(names)) if values is None else values[:, None]
        )
    if not blocks:
        raise UsageError(f"{sheet.path} has no column left to learn from.")
    return {"x": np.hstack(blocks, dtype=np.float64), "features": features}


def _categories(sheet: Sheet, name: str, asked: bool) -> tuple[list[str], np.ndarray]:
    values = np.array(text_of(sheet, name).to_pylist(), object)
    refuse_missing(sheet, name, values == "")
    names, codes = np.unique(values, return_inverse=True)
    if not asked and len(names) > min(MOST_CATEGORIES, max(20, len(values) // 2)):
        raise UsageError(
            f"{sheet.where(name)} has {len(names):,} different texts in {len(values):,} rows, such "
            f"as '{names[0][:40]}', and each would become a feature. If it is an id or a date, "
            "list the other columns in data.features=[a,b]; if it names clients, set data.client; "
            "to encode it anyway, name it in data.categorical."
        )
    return names.tolist(), codes
