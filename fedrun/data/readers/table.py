"""Read a table. Numbers and dates become one feature each, and categories are one-hot encoded."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.examples import Source, forbids_fitting
from fedrun.data.prepare import hashing
from fedrun.data.prepare.table import TableScaling
from fedrun.data.sheets import as_trained, leaks, signs
from fedrun.data.sheets.columns import WAS_MISSING, Column, ColumnReader, Feature, matrix
from fedrun.data.sheets.labelled import LabelledSheet, read_labelled
from fedrun.data.sheets.sheet import Sheet, is_one_of, setting_as_list
from fedrun.errors import UsageError

MAX_VALUES = 2.5e8


def table(config: Data) -> Source:
    source, parsed = read_labelled(config, _parse)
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
    hashed = True if config.protect is True else None
    file_format = replace(source.file_format, features=features, columns=columns, hashed=hashed)
    scaling = TableScaling(features, config.shape, config.scale, not forbids_fitting(config))
    return replace(source, file_format=file_format, remark=remark).with_step(scaling)


def _parse(rows: LabelledSheet) -> dict[str, Any]:
    columns, left_out = _choose_columns(rows)
    report = {name: {"kind": "left out", "note": reason} for name, reason in left_out.items()}
    report |= {name: {"kind": role} for name, role in rows.roles.items()}
    for column in columns:
        description = {"kind": column.kind, "form": column.form, "missing": column.missing.mean()}
        report[column.name] = description | column.notation
    columns = _handle_missing(rows, columns)
    parsed, sheet = rows.encode_labels(), rows.sheet

    if rows.config.protect is True:
        columns = [_protect(column, sheet) for column in columns]
        features = [feature for column in columns for feature in _fixed_features(column, rows)]
    else:
        features = [feature for column in columns for feature in column.features()]
    if not features:
        raise UsageError(f"{sheet.title} has no column left to learn from.")
    if len(features) * len(sheet) > MAX_VALUES:
        raise UsageError(
            f"{sheet.title}: {len(sheet):,} rows of {len(features):,} features pass the limit of "
            f"{MAX_VALUES:,.0f} values. Choose columns with data.features or data.exclude."
        )
    for column in columns:
        if leaks.leaks_label(column, parsed["task"], parsed["y"]):
            report[column.name]["note"] = "gives the label away"
            rows.findings.warn(
                f"{sheet.where(column.name)} gives the label away, so scores may be too good. If "
                "a new case would not have it, name it in data.exclude."
            )
    in_order = {name: report[name] for name in sheet.columns}
    return parsed | {"x": matrix(columns, features), "features": features, "columns": in_order}


def _choose_columns(rows: LabelledSheet) -> tuple[list[Column], dict[str, str]]:
    sheet, config, findings = rows.sheet, rows.config, rows.findings
    chosen = sheet.find_all(config.features, "data.features")
    for name in set(chosen) & set(rows.special_columns):
        findings.problem(f"'{name}' is the label or the client. Take it out of data.features.")
    unchosen = sheet.columns.keys() - set(chosen or sheet.columns)
    left_out = dict.fromkeys(unchosen, "not in data.features")
    left_out |= dict.fromkeys(sheet.find_all(config.exclude, "data.exclude"), "in data.exclude")

    reader, columns = ColumnReader(sheet, config), []
    for name in dict.fromkeys(chosen or sheet.columns):
        if name in left_out or name in rows.special_columns:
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
