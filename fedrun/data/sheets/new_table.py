"""Reading a table that a run has not seen, and turning its columns into that run's features."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.examples import numbered
from fedrun.data.io import files
from fedrun.data.sheets import as_trained, scaling
from fedrun.data.sheets.columns import Column, ColumnReader, matrix
from fedrun.data.sheets.findings import Findings
from fedrun.data.sheets.formats import detected_encoding, read_sheet
from fedrun.data.sheets.labelled import client_ids
from fedrun.data.sheets.sheet import Sheet, folded, names_in
from fedrun.errors import UsageError

Preparation = dict[str, Any]


def reading_settings(path: Path, run: Data) -> Data:
    """The run's, but for those that the new file may well contradict."""
    config = run.having(decimal="auto", date_format=None, verbatim=False)
    if run.encoding:
        encoding = detected_encoding(files.unpacked_content(path)[1])
        if encoding and encoding.lower().startswith("utf"):
            return config.having(encoding=None)
    return config


def read(path: Path, config: Data, preparation: Preparation, needed: list[str]) -> Sheet:
    """A file may lack a header only if the run's did, and then it may also lack the label."""
    is_by_place = config.header is False or config.columns
    by_name = config.having(header="auto" if is_by_place else True, columns=None, text=needed)
    if not is_by_place:
        return read_sheet([path], by_name, Findings())
    with suppress(UsageError):  # A single row looks like a header without data.
        sheet = read_sheet([path], by_name, Findings())
        if not sheet.findings.has_problems:
            return sheet
    sheet = read_sheet([path], config.having(header=False, columns=None), Findings())
    names = list(preparation.get("columns") or names_in(config.columns) or sheet.columns)
    if len(sheet.columns) == len(names) - 1:
        names.remove(preparation["label_column"])
    if len(sheet.columns) != len(names):
        raise UsageError(
            f"{path} has no header and {len(sheet.columns)} columns. Give the {len(names)} that "
            "the run's files had, or all but the label, or name them in a header."
        )
    return replace(sheet, columns=dict(zip(names, sheet.columns.values(), strict=True)))


def clients_of(sheet: Sheet, config: Data, preparation: Preparation) -> list[str] | None:
    known = [*preparation.get("clients", ()), *preparation.get("by_client", ())]
    for name in sheet.columns:
        if config.client and folded(name) == folded(config.client):
            return as_trained.as_known(client_ids(sheet, name).to_pylist(), known)
    [stem] = files.names_of([sheet.origins[0].path])
    return [stem] * len(sheet) if stem in known else None


def columns_of(
    sheet: Sheet, found: dict[str, str], config: Data, run_decimal: str, preparation: Preparation
) -> list[Column]:
    """`found` gives the sheet's name for each of the run's columns."""
    described = preparation.get("columns", {})  # The first release read nothing but numbers.
    values: dict[str, list[Any]] = {name: [] for name in found}
    trained = {}
    for place, feature in enumerate(preparation["features"]):
        name = feature["column"]
        values[name].append(feature["value"])
        how = described.get(name, {"kind": "number", "form": ""})
        if feature["value"] is None and how["kind"] == "number":
            trained[found[name]] = as_trained.TrainedNumbers(
                how["form"], how.get("mark", ""), how.get("sign"), _usual_size(preparation, place)
            )
    numbers = as_trained.NumbersAsTrained(sheet, config, trained, run_decimal)

    columns = []
    for name, known in values.items():
        if found[name] in trained:
            column = numbers.column(found[name])
        elif None in known:
            form = described[name]["form"]
            column = as_trained.dates_as_trained(sheet, found[name], form, config)
        elif preparation.get("hashed"):
            reader = ColumnReader(sheet, config.having(categorical=None))
            column = as_trained.hashed(reader.category(found[name], described[name]["form"]))
        else:
            column = as_trained.categories_as_trained(sheet, found[name], known)
        if (count := column.missing.sum()) and "" not in known:
            sheet.findings.warn(
                f"{sheet.where(found[name])} lacks {count:,} values, and in training it lacked "
                "none. A number is filled in as usual, and text counts as no category."
            )
        columns.append(replace(column, name=name))
    sheet.findings.refuse_if_any()
    return columns


def _usual_size(preparation: Preparation, feature: int) -> float | None:
    """The root mean square of a feature's numbers in the training rows, as they were read."""
    if not preparation.get("pooled", True):
        return None
    return math.hypot(preparation["mean"][feature], preparation["std"][feature])


def scaled(
    sheet: Sheet, columns: list[Column], preparation: Preparation, clients: list[str] | None
) -> np.ndarray:
    can_fall_back = "by_client" in preparation and preparation.get("pooled", True)
    if unknown := can_fall_back and {*(clients or [""])} - {*preparation["by_client"]}:
        who = f"the client '{min(unknown)}'" if clients else "rows that name no client"
        sheet.findings.warn(f"The run scaled by client; {who} will be scaled by all clients' rows.")
    names, numbers = numbered(np.array(clients, object)) if clients else (None, None)
    return scaling.apply(preparation, matrix(columns, preparation["features"]), numbers, names)
