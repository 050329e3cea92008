"""Turn a parsed table into the examples of a forecast."""

from fedrun.data.examples import pick
from fedrun.data.io.split_names import SPLITS
from fedrun.data.sheets.columns import (
    Column,
    ColumnReader,
    category_column,
)
from fedrun.data.sheets.labelled import LabelledSheet
from fedrun.data.sheets.parsing import Parsed
from fedrun.data.sheets.windows import Window
from fedrun.errors import UsageError


def past_of_label(rows: LabelledSheet, task: str) -> Column:
    if task == "multiclass":
        return category_column(rows.sheet, rows.label, "as written", rows.config)
    reader = ColumnReader(rows.sheet, rows.config.with_options(categorical=None))
    if task != "regression" or (column := reader.read_column(rows.label)).kind != "number":
        raise UsageError("data.window needs one number or one class in each row as the label.")
    return column


def cut_into_windows(parsed: Parsed, window: Window, max_values: float) -> Parsed:
    """Replace each row's features by the window before it. Drop the rows that have none."""
    rows, starts = window.find_rows(parsed["place"], window.horizon)
    if parsed["split"][rows].all():
        raise UsageError(
            f"data.window={window.length:,} with data.horizon={window.horizon:,} needs a series "
            f"of {window.length + window.horizon:,} complete rows, and no training series has so "
            "many. Lower them, or check data.client and data.group."
        )
    if lost := set(parsed["split"].tolist()) - set(parsed["split"][rows].tolist()):
        raise UsageError(f"The split {SPLITS[min(lost)]} is too short for data.window. Lower it.")
    values = len(rows) * window.length * parsed["x"].shape[1]
    if values > max_values:
        raise UsageError(
            f"{len(rows):,} windows of {window.length:,} rows and {parsed['x'].shape[1]:,} "
            f"features pass the limit of {max_values:,.0f} values. Lower data.window, or choose "
            "columns with data.features or data.exclude."
        )
    of_rows = {name: pick(parsed[name], rows) for name in ("y", "split", "client", "group", "time")}
    x = window.gather(parsed["x"], parsed["place"], starts)
    return parsed | of_rows | {"x": x, "has_dropped_rows": True}
