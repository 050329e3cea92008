"""Read a table. Numbers and dates become one feature each, and categories are one-hot encoded."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fedrun.config.schema import Data
from fedrun.data.examples import Source, forbids_fitting
from fedrun.data.io import array_files
from fedrun.data.prepare import hashing
from fedrun.data.prepare.table import TableScaling
from fedrun.data.readers import forecast
from fedrun.data.sheets import as_trained, leaks, signs
from fedrun.data.sheets.columns import (
    WAS_MISSING,
    Column,
    ColumnReader,
    Feature,
    matrix,
)
from fedrun.data.sheets.labelled import LabelledSheet
from fedrun.data.sheets.numbers import NumberReader
from fedrun.data.sheets.parsing import parse_files, to_source
from fedrun.data.sheets.questions import ask_about_columns
from fedrun.data.sheets.repeating_ids import is_id_name
from fedrun.data.sheets.sheet import Sheet, holds_images, is_one_of, setting_as_list
from fedrun.data.sheets.windows import Window
from fedrun.errors import UsageError

MAX_VALUES = 2.5e8
_MAX_DENSE_CATEGORIES = 500


def table(config: Data) -> Source:
    _refuse_folder_of_arrays(config)
    parsed = parse_files(config, _parse)
    if config.scale == "client" and not parsed["client_names"]:
        raise UsageError("data.scale=client needs clients: set data.client, or give a folder.")
    if config.scale in ("pooled", "auto") and forbids_fitting(config):
        raise UsageError(
            f"data.scale={config.scale} would carry each client's rows into every update, which "
            "privacy does not allow. Set data.public_fraction, or another data.scale.",
            {"data.scale": "periodic"},
        )
    if config.scale == "client" and config.public_fraction:
        raise UsageError("data.scale=client has no use for data.public_fraction. Drop either.")
    if config.scale == "periodic" and config.shape:
        raise UsageError("data.scale=periodic makes six features of a number. Drop data.shape.")

    features, columns = parsed["features"], parsed["columns"]
    values = [feature["value"] for feature in features]
    numeric, marks = values.count(None), values.count(WAS_MISSING)
    remark = f"{numeric} numeric and {len(values) - numeric - marks} one-hot features"
    if marks:
        remark += f", and {marks} for missing cells"
    window = None
    if config.window:
        window = Window(config.window, config.horizon, parsed["label_feature"])
        parsed = forecast.cut_into_windows(parsed, window, MAX_VALUES)
        remark += f", in windows of {window.length:,} rows with a horizon of {window.horizon:,}"
    source = to_source(parsed, config)
    file_format = replace(
        source.file_format,
        features=features,
        columns=columns,
        sparse=sparse.issparse(parsed["x"]) or None,
        hashed=config.protect is True or None,
        window=asdict(window) if window else None,
    )
    scaling = TableScaling(features, config.shape, config.scale, not forbids_fitting(config))
    # Under a random split all categories stay, so that the model's size is the same for each seed.
    is_structured = config.group or config.time or config.test_clients or len(source.splits) > 1
    if is_structured and config.protect is not True and not config.shape:
        scaling.file_format = file_format
    return replace(source, file_format=file_format, remark=remark).with_step(scaling)


def _refuse_folder_of_arrays(config: Data) -> None:
    path = Path(config.path or "")
    named = array_files.list_arrays(path) if config.path and path.is_dir() else {}
    if {"x_train", "y_train"} <= named.keys():
        array_files.load(path)  # If that fails too, its error is the more useful one.
        ids = [name.removesuffix("_train") for name in named if name.endswith("_train")]
        client = next(filter(is_id_name, ids), None)
        advice = f", with data.client={client} for the clients" if client else ""
        raise UsageError(
            f"{named['x_train']} and {named['y_train'].name} hold the features and the labels of "
            f"the same rows, and are no tables of their own. Read them with data=arrays{advice}.",
            {"data": "arrays"} | ({"data.client": client} if client else {}),
        )


def _parse(rows: LabelledSheet) -> dict[str, Any]:
    columns, left_out = _choose_columns(rows)
    report = {name: {"kind": "left out", "note": reason} for name, reason in left_out.items()}
    report |= {name: {"kind": role} for name, role in rows.roles.items()}
    report |= {column.name: _describe(column) for column in columns}
    columns = _handle_missing(rows, columns)
    parsed, sheet = rows.encode_labels(), rows.sheet
    if rows.config.window:
        columns.append(forecast.past_of_label(rows, parsed["task"]))
        report[rows.label] = _describe(columns[-1]) | {"note": "the label; its past is a feature"}
    elif parsed["task"] == "regression" and parsed["y"].shape[1] == 1:
        report[rows.label] |= _notation_of_label(rows, parsed["y"])
    for name, form in rows.time_formats.items():
        report[name].setdefault("form", form)

    if rows.config.protect is True:
        columns = [_protect(column, sheet) for column in columns]
        features = [feature for column in columns for feature in _fixed_features(column, rows)]
    else:
        features = [feature for column in columns for feature in column.features()]
    if not features:
        raise UsageError(f"{sheet.title} has no column left to learn from.")
    is_sparse = _is_sparse(rows.config, features)
    width = len(columns) if is_sparse else len(features)
    if width * len(sheet) > MAX_VALUES:
        raise UsageError(
            f"{sheet.title}: {len(sheet):,} rows of {width:,} features pass the limit of "
            f"{MAX_VALUES:,.0f} values. Choose columns with data.features or data.exclude."
        )
    for column in [] if rows.config.window else columns:  # A window holds no cell of its target.
        if leaks.leaks_label(column, parsed["task"], parsed["y"]):
            report[column.name]["note"] = "gives the label away"
            rows.findings.warn(
                f"{sheet.where(column.name)} gives the label away, so scores may be too good. If "
                "a new case would not have it, name it in data.exclude."
            )
    in_order = {name: report[name] for name in sheet.columns}
    has_last_value = rows.config.window and parsed["task"] == "regression"
    past = {"column": rows.label, "value": None}
    parsed["label_feature"] = features.index(past) if has_last_value else None
    x = matrix(columns, features, is_sparse)
    return parsed | {"x": x, "features": features, "columns": in_order}


def _describe(column: Column) -> dict[str, Any]:
    description = {"kind": column.kind, "form": column.form, "missing": column.missing.mean()}
    return description | column.notation


def _notation_of_label(rows: LabelledSheet, y: np.ndarray) -> dict[str, Any]:
    """Return how the file writes a quantity, so that `evaluate` reads a new file's in its unit."""
    sheet, name = rows.sheet, rows.label
    read = NumberReader(sheet, rows.config).read(name)
    if read.is_invalid.any() or rows.config.verbatim:
        return {}
    size = None if rows.config.protect is True else signs.root_mean_square(y)
    sign = signs.convert_to_one_unit(sheet, name, read.values)[1]
    return {"mark": read.mark, "sign": sign, "size": size}


def _is_sparse(config: Data, features: list[Feature]) -> bool:
    can_be_sparse = not (config.window or config.shape or config.scale in ("client", "periodic"))
    if config.sparse is True and not can_be_sparse:
        raise UsageError(
            "data.window, data.shape, and data.scale=client or periodic need dense rows.",
            {"data.sparse": False},
        )
    one_hot = sum(feature["value"] is not None for feature in features)
    is_wide = one_hot > _MAX_DENSE_CATEGORIES and config.protect is not True
    return bool(can_be_sparse and (is_wide if config.sparse == "auto" else config.sparse))


def _choose_columns(rows: LabelledSheet) -> tuple[list[Column], dict[str, str]]:
    sheet, config, findings = rows.sheet, rows.config, rows.findings
    chosen = sheet.find_all(config.features, "data.features")
    # A time may be a feature too, and the label's past is one in every forecast.
    may_be_listed = [*rows.time_columns, *([rows.label] if config.window else [])]
    for name in set(chosen) & set(rows.special_columns) - set(may_be_listed):
        findings.problem(f"'{name}' is the {rows.roles[name]}. Take it out of data.features.")
    unchosen = sheet.columns.keys() - set(chosen or sheet.columns)
    left_out = dict.fromkeys(unchosen, "not in data.features")
    left_out |= dict.fromkeys(sheet.find_all(config.exclude, "data.exclude"), "in data.exclude")

    special = set(rows.special_columns) - (set(chosen) & set(rows.time_columns))
    names = [name for name in dict.fromkeys(chosen or sheet.columns) if name not in special]
    names = [name for name in names if name not in left_out]
    if pictures := [name for name in names if holds_images(sheet, name)]:
        raise UsageError(f"{sheet.where(pictures[0])} holds images.", {"data": "images"})
    asked = ask_about_columns(rows, names, are_features=True)

    reader, columns = ColumnReader(sheet, config), []
    for name in names:
        if name in asked:
            continue
        if not chosen and leaks.UNNAMED.fullmatch(name):
            left_out[name] = "has no name"
            if not is_one_of(sheet.text(name), [""]).all():
                findings.warn(f"{sheet.where(name)} has no name, and is left out as an index.")
            continue
        with findings.collect_errors():
            column = reader.read_column(name)
            if not chosen and leaks.is_row_index(column):
                left_out[name] = "numbers the rows"
                findings.warn(f"{sheet.where(name)} numbers the rows, and is left out.")
            elif not chosen and leaks.may_leak_as_id(column):
                findings.problem(
                    f"{sheet.where(name)} looks like an id, by which a model can score well and "
                    "learn nothing. Leave it out or, if it is a quantity, list all the columns to "
                    "learn from in data.features.",
                    exclude=[*setting_as_list(config.exclude), name],
                )
            else:
                columns.append(column)
    return columns, left_out


def _protect(column: Column, sheet: Sheet) -> Column:
    """For privacy, hash categories and refuse mixed units, so that no client affects another."""
    if column.kind == "category":
        return as_trained.hash_categories(column)
    if column.kind == "number" and len(signs.find_signs(sheet, column.name, column.values)) > 1:
        raise UsageError(
            f"{sheet.where(column.name)} mixes units, such as % or a currency. Under privacy, "
            "the rows must not decide the column's unit, so write all in one way."
        )
    return column


def _fixed_features(column: Column, rows: LabelledSheet) -> list[Feature]:
    """Return features that do not reveal which values a column has, or whether any is missing."""
    values: list[str | None] = [None]
    if column.kind == "category":
        values = [f"#{bucket}" for bucket in range(hashing.CATEGORY_BUCKETS)]
    if rows.config.missing == "fill":
        values.append(WAS_MISSING)
    return [{"column": column.name, "value": value} for value in values]


def _handle_missing(rows: LabelledSheet, columns: list[Column]) -> list[Column]:
    gaps = {column.name: column.missing for column in columns if column.missing.any()}
    if not gaps:
        return columns
    counts = [f"{missing.sum():,} in '{name}'" for name, missing in gaps.items()]
    counted = ", ".join(counts if len(counts) <= 20 else [*counts[:20], "…"])
    if rows.config.missing == "drop":
        incomplete = np.any(list(gaps.values()), axis=0)
        rows.drop(incomplete, f"a missing cell ({counted})")
        return [replace(column, values=column.values[~incomplete]) for column in columns]
    if rows.config.missing == "fill":
        rows.findings.warn(f"{rows.sheet.title}: missing cells are filled and marked: {counted}.")
    else:
        rows.findings.problem(
            f"{rows.sheet.describe_cells(*next(iter(gaps.items())))}. Missing cells: {counted}. "
            "data.missing=fill fills them from the training rows, and drop drops their rows.",
            missing="fill",
        )
    return columns
