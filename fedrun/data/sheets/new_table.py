"""Read a table that a run has not seen, and turn its columns into that run's unscaled features."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.examples import FileFormat
from fedrun.data.io import files
from fedrun.data.prepare.preparation import Preparation
from fedrun.data.prepare.table import TableScaling
from fedrun.data.sheets import as_trained, times
from fedrun.data.sheets.columns import category_column, matrix
from fedrun.data.sheets.formats import detect_encoding, read_sheet
from fedrun.data.sheets.keys import client_ids, number_groups
from fedrun.data.sheets.sheet import Sheet, normalise_name, setting_as_list
from fedrun.data.sheets.windows import Window, find_places
from fedrun.errors import UsageError


def reading_settings(path: Path, run: Data) -> Data:
    """Return the run's data settings, without those that may well differ for a new file."""
    config = run.with_options(decimal="auto", date_format=None, verbatim=False)
    if run.separator and run.separator.encode() not in files.read_decompressed(path)[1][:100_000]:
        config = config.with_options(separator=None)
    if run.encoding:  # The new file may be in the run's encoding, or have been saved as Unicode.
        encoding = detect_encoding(files.read_decompressed(path)[1])
        if encoding and encoding.lower().startswith("utf"):
            return config.with_options(encoding=None)
    return config


def read_new_sheet(path: Path, config: Data, trained: FileFormat, needed: list[str]) -> Sheet:
    """Read the file. If the run's file had no header, this one may lack a header and the label."""
    by_position = config.header is False or config.columns
    by_name = config.with_options(header="auto" if by_position else True, columns=None, text=needed)
    if not by_position:
        return read_sheet([path], by_name)
    with suppress(UsageError):  # A single row looks like a header without data.
        sheet = read_sheet([path], by_name)
        if not sheet.findings.problems:
            return sheet
    sheet = read_sheet([path], config.with_options(header=False, columns=None))
    names = list(trained.columns or setting_as_list(config.columns) or sheet.columns)
    if len(sheet.columns) == len(names) - 1 and trained.label_column in names:
        names.remove(trained.label_column)
    if len(sheet.columns) != len(names):
        raise UsageError(
            f"{path} has no header and {len(sheet.columns)} columns. Give the {len(names)} that "
            "the run's files had, or all but the label, or name them in a header."
        )
    return replace(sheet, columns=dict(zip(names, sheet.columns.values(), strict=True)))


def find_clients(sheet: Sheet, config: Data, preparation: Preparation) -> list[str] | None:
    """Return each row's client, from the client column or from a file named after a client."""
    known = list(preparation.clients or [])
    if scaling := preparation.find(TableScaling):
        known.extend(scaling.by_client)
    for name in sheet.columns:
        if config.client and normalise_name(name) == normalise_name(config.client):
            return as_trained.respell(client_ids(sheet, name).to_pylist(), known)
    [stem] = files.short_names([sheet.origins[0].path])
    return [stem] * len(sheet) if stem in known else None


def read_features(
    sheet: Sheet,
    names: dict[str, str],
    config: Data,
    run_decimal: str,
    trained: FileFormat,
    scaling: TableScaling,
) -> np.ndarray:
    """Return the run's features. `names` gives the sheet's name for each of the run's columns."""
    described = trained.columns or {}  # This is empty for a run of the first release.
    values: dict[str, list[Any]] = {name: [] for name in names}
    trained_numbers = {}
    for feature, mean, std in zip(scaling.features, scaling.mean, scaling.std, strict=True):
        name = feature["column"]
        values[name].append(feature["value"])
        how = described.get(name, {"kind": "number", "form": ""})
        if feature["value"] is None and how["kind"] == "number":
            size = math.hypot(mean, std) if scaling.pooled else None
            notation = how["form"], how.get("mark", ""), how.get("sign")
            trained_numbers[names[name]] = as_trained.TrainedNumbers(*notation, size)
    numbers = as_trained.NumbersAsTrained(sheet, config, trained_numbers, run_decimal)

    columns = []
    for name, known in values.items():
        if names[name] in trained_numbers:
            column = numbers.column(names[name])
        elif None in known:
            column = as_trained.read_dates(sheet, names[name], described[name]["form"], config)
        elif trained.hashed:
            column = category_column(sheet, names[name], described[name]["form"], config)
            column = as_trained.hash_categories(column)
        else:
            column = as_trained.read_categories(sheet, names[name], known)
        if (count := column.missing.sum()) and "" not in known:
            sheet.findings.warn(
                f"{sheet.where(names[name])} lacks {count:,} values, and in training it lacked "
                "none. A number is filled in as usual, and text counts as no category."
            )
        columns.append(replace(column, name=name))
    sheet.findings.raise_if_problems()
    return matrix(columns, scaling.features, bool(trained.sparse))


def cut_windows(
    sheet: Sheet, x: np.ndarray, config: Data, trained: FileFormat
) -> tuple[np.ndarray, np.ndarray]:
    """Return the window that ends in each row, and a mask of the rows that have a whole one."""
    window, place = Window(**trained.window or {}), places_in_series(sheet, config, trained)
    rows, starts = window.find_rows(place, horizon=0)
    if not len(rows):
        raise UsageError(
            f"{sheet.title} has no series of {window.length:,} rows, as a window needs."
        )
    windows = np.zeros((len(x), window.length, x.shape[1]))
    windows[rows] = window.gather(x, place, starts)
    return windows, np.isin(np.arange(len(x)), rows)


def read_times(sheet: Sheet, config: Data, trained: FileFormat) -> np.ndarray:
    """Return a number for each row's data.time."""
    described = trained.columns or {}
    form_by_name = {normalise_name(name): how.get("form") for name, how in described.items()}
    columns = []
    for name in setting_as_list(config.time):
        forms = list(filter(None, [form_by_name.get(normalise_name(name))]))
        column = sheet.find(name, "the run's data.time")
        columns.append(times.read_times(sheet, column, config, forms)[0])
    return times.combine(columns)


def places_in_series(sheet: Sheet, config: Data, trained: FileFormat) -> np.ndarray:
    """Number a forecast's rows in order, with a gap between the series of clients or groups."""
    wanted = [*setting_as_list(config.client), *setting_as_list(config.group or None)]
    keys = [name for name in sheet.columns if normalise_name(name) in map(normalise_name, wanted)]
    series = [number_groups(sheet, keys)] if keys else []
    time = read_times(sheet, config, trained)
    column = sheet.find(setting_as_list(config.time)[-1], "the run's data.time")
    return find_places(sheet, column, time, series, spacing=Window(**trained.window or {}).horizon)


def warn_of_unknown_clients(sheet: Sheet, scaling: TableScaling, clients: list[str] | None) -> None:
    unknown = set(clients or [""]).difference(scaling.by_client)
    if unknown and scaling.by_client and scaling.pooled:
        who = f"the client '{min(unknown)}'" if clients else "rows that name no client"
        sheet.findings.warn(f"The run scaled by client; {who} will be scaled by all clients' rows.")
