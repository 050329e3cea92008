"""Cut a table's rows into the windows of a forecast, as data.window and data.horizon ask."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedrun.data.examples import Examples
from fedrun.data.sheets.sheet import Sheet
from fedrun.errors import UsageError


@dataclass(frozen=True)
class Window:
    """An example is `length` rows of a series in a row, and the label `horizon` rows after them."""

    length: int
    horizon: int
    label_feature: int | None = None  # the feature that holds the label's past, if it is a number

    def find_rows(self, place: np.ndarray, horizon: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that follow a whole window by `horizon`, and where each window starts.

        `place` comes from `find_places`, and has a gap wherever a row was dropped since.
        """
        places = np.sort(place)
        ends = places.searchsorted(place - horizon)
        starts = np.maximum(ends - (self.length - 1), 0)
        has_no_gap = places[ends] - places[starts] == ends - starts
        is_whole = has_no_gap & (ends - starts == self.length - 1)
        targets = np.flatnonzero(is_whole & (places[ends] == place - horizon))
        return targets, starts[targets]

    def gather(self, x: np.ndarray, place: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Return the windows that `find_rows` found, as [windows, length, features]."""
        return x[np.argsort(place)[starts[:, None] + np.arange(self.length)]]

    def last_value_errors(self, splits: dict[str, Examples]) -> dict[str, float]:
        """Return by tag the RMSE of repeating each window's last label, on unscaled rows."""
        errors = {}
        for name, rows in splits.items():
            if self.label_feature is not None and name not in ("train", "public", "server"):
                misses = rows.x[:, -1, self.label_feature] - rows.y[:, 0]
                errors[f"{name}/rmse"] = float(np.sqrt(np.square(misses).mean()))
        return errors


def find_places(
    sheet: Sheet, column: str, time: np.ndarray, keys: list[Any], spacing: int
) -> np.ndarray:
    """Number the rows of each series in order. Rows with equal `keys` make up a series.

    Different series lie `spacing` apart, so that no window reaches from one into another.
    """
    keys = [key for key in keys if key is not None]
    order = np.lexsort([time, *keys])
    begins_series = np.zeros(len(time), bool)
    for key in keys:
        begins_series[1:] |= np.diff(key[order]) != 0
    is_repeat = np.zeros(len(time), bool)
    is_repeat[order[1:]] = (np.diff(time[order]) == 0) & ~begins_series[1:]
    if is_repeat.any():
        raise UsageError(
            f"{sheet.describe_cells(column, is_repeat)}, as an earlier row of its series does. A "
            "window needs one row for each time. Name the column that tells the series apart as "
            "data.client or data.group, or list finer columns in data.time, as in [date,hour]."
        )
    # A row without a time follows no other.
    begins_series |= np.isnan(time[order])
    places = np.empty(len(time), np.int64)
    places[order] = np.arange(len(time)) + spacing * begins_series.cumsum()
    return places
