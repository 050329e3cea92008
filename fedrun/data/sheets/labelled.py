"""Find each row's label, client, group, time and split in a sheet."""

import difflib
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedrun.config.schema import Data
from fedrun.data.io.data_files import DataFiles
from fedrun.data.io.split_names import SPLITS
from fedrun.data.rows_by_split import number_optional_clients, number_splits
from fedrun.data.sheets import keys, times, totals, windows
from fedrun.data.sheets.as_trained import respell
from fedrun.data.sheets.formats import read_sheet
from fedrun.data.sheets.sheet import is_one_of, matches
from fedrun.data.sheets.targets import (
    find_missing_labels,
    guess_label_by_values,
    read_survival,
    read_targets,
)
from fedrun.errors import UsageError


class LabelledSheet:
    """A sheet whose columns have their roles. Rows that lack a label or a client are dropped."""

    def __init__(self, files: DataFiles, config: Data) -> None:
        self.sheet = read_sheet(files.paths, config)
        self.config, self.findings, self._files = config, self.sheet.findings, files
        self.label = "" if config.task == "next_token" else self._find_label_column()
        self.client, self.event = self._find_column("client"), self._find_column("event")
        self._group_columns, self._split = self._find_columns("group"), self._find_column("split")
        self.time_columns = self._find_columns("time")
        self._check_roles()
        roles = [("split", self._split), *(("group", name) for name in self._group_columns)]
        roles += [("time", name) for name in self.time_columns]
        roles += [("label", self.label), ("client", self.client), ("event", self.event)]
        self.roles = {name: role for role, name in roles if name}
        self.special_columns = list(self.roles)  # These are no features unless they are times.
        self.time_formats: dict[str, str] = {}  # by column; "" for numbers
        if not config.verbatim:
            self.sheet = totals.drop_total_rows(self.sheet, config, self.special_columns)

        # Each row's "split", and its "time" and "place" if any. `drop` keeps them in step.
        self._by_row = {"split": number_splits(files.splits)[self.sheet.origin_of_row]}
        self._has_dropped_rows = False
        if self.label and self._by_row["split"].any():
            self._drop_unlabelled_files()
            self._respell_held_out_labels()
        if self.client:
            lacks_id = keys.lacks_id(self.sheet, self.client)
            self.drop(lacks_id & ~self._fills_held_out_file(lacks_id), "no client id")
        self._read_keys()
        for name in filter(None, [self.label, self.event] if self.label else []):
            self._drop_missing(name, find_missing_labels(self.sheet, name, config), "label")

    def drop(self, rows: np.ndarray, fault: str) -> None:
        """Drop the rows in a mask. `fault` says what these rows have, such as "no label"."""
        if rows.all():
            self.findings.problem(f"{self.sheet.title}: every row has {fault}.")
            self.findings.raise_if_problems()
        if rows.any():
            self.findings.warn(f"{self.sheet.title}: dropped {rows.sum():,} rows with {fault}.")
            self._has_dropped_rows |= bool((rows & ~self.is_held_out).any())
            self.sheet = self.sheet.filter(~rows)
            self._by_row = {name: values[~rows] for name, values in self._by_row.items()}

    @property
    def is_held_out(self) -> np.ndarray:
        """Whether a file or data.split holds each row out."""
        return self._by_row["split"] > 0

    @property
    def has_test_rows(self) -> bool:
        return bool((self._by_row["split"] == SPLITS.index("test")).any())

    def encode_labels(self) -> dict[str, Any]:
        """Return each row's target, client and split. If the file has problems, raise them all."""
        nothing = np.empty((len(self.sheet), 0))
        parsed: dict[str, Any] = {
            "task": "next_token",
            "labels": None,
            "written": None,
            "y": nothing,
        }
        with self.findings.collect_errors():
            if self.event:
                parsed = read_survival(self.sheet, self.label, self.event, self.config)
            elif self.label:
                parsed = read_targets(self.sheet, self.label, self.config)
        if self._by_row["split"].all():
            self.findings.problem(f"{self.sheet.title} has no row to train on.")
        elif parsed["task"] == "multiclass" and self.is_held_out.any():
            self._check_held_out_classes(parsed["y"])
        self.findings.raise_if_problems()
        client, names = self.number_clients()
        if self.client:
            self.sheet.warn_of_lookalikes(self.client, names or [])
        parsed |= {"group": self._number_groups(), "time": None} | self._by_row
        parsed |= {"has_dropped_rows": self._has_dropped_rows, "split_remark": self._files.remark}
        return parsed | {"client": client, "client_names": names, "label_column": self.label}

    def _check_held_out_classes(self, y: np.ndarray) -> None:
        if not np.isin(y[self.is_held_out], y[~self.is_held_out]).any():
            self.findings.problem(
                f"{self.sheet.describe_cells(self.label, self.is_held_out)}. No held-out row has a "
                "class of the training rows, so write the labels in one way."
            )

    def _find_columns(self, setting: str) -> list[str]:
        value = getattr(self.config, setting)
        if value is True:
            raise UsageError(f"data.{setting}=true must be a column's name, or false.")
        return self.sheet.find_all(value or None, f"data.{setting}")

    def _find_column(self, setting: str) -> str | None:
        return next(iter(self._find_columns(setting)), None)

    def _find_label_column(self) -> str:
        """Find the label column. If it is missing, guess one, so that other problems show too."""
        wanted, names = self.config.label or "label", list(self.sheet.columns)
        try:
            return self.sheet.find(wanted, "data.label")
        except UsageError as error:
            close = difflib.get_close_matches(wanted, names, n=1, cutoff=0.75)
            usual = [name for name in names if name.lower() in ("class", "target", "outcome", "y")]
            likely = (close or usual or [guess_label_by_values(self.sheet)])[0]
            self.findings.problem(str(error), label=likely)
            return likely

    def _check_roles(self) -> None:
        config = self.config
        if (config.task == "survival") != bool(config.event):
            raise UsageError(
                "task=survival and data.event go together. data.label names the column of times, "
                "and data.event the one with 1 for an event and 0 for a censored row."
            )
        if config.task == "segmentation":
            raise UsageError("task=segmentation needs masks. Use data=images with data.mask.")
        if self.label in (self._split, *self._group_columns, *self.time_columns):
            advice = " A survival time is given as data.label alone." if config.event else ""
            self.findings.problem(f"'{self.label}' is the label, so it cannot split rows.{advice}")
        if config.window and not config.time:
            raise UsageError("data.window needs data.time, the column that orders the rows.")
        if config.horizon != 1 and not config.window:
            raise UsageError("data.horizon needs data.window, the number of rows to predict from.")

    def _fills_held_out_file(self, rows: np.ndarray) -> np.ndarray:
        """Return those of the marked rows that make up a whole held-out file."""
        origins = self.sheet.origin_of_row
        return rows & self.is_held_out & ~np.isin(origins, origins[~rows])

    def _drop_unlabelled_files(self) -> None:
        """A competition's test file has no labels, and Hugging Face hides them as -1."""
        is_held_out = self.is_held_out
        text = self.sheet.text(self.label)
        is_hidden = is_one_of(text, ["-1"])
        lacks_label = is_one_of(text, ["", "?"]) | (is_hidden & ~is_hidden[~is_held_out].any())
        unlabelled = self._fills_held_out_file(lacks_label)
        for origin in np.unique(self.sheet.origin_of_row[unlabelled]):
            self.findings.warn(f"{self._files.paths[origin]} has no labels, and is left out.")
        self.drop(unlabelled, "no label")

    def _respell_held_out_labels(self) -> None:
        """Spell a held-out file's classes as training does. UCI Adult's adds a full stop."""
        text, is_held_out = self.sheet.text(self.label), self.is_held_out
        if self.config.verbatim or not matches(text, r"\pL").any():
            return
        cells = respell(text.to_pylist(), pc.unique(text.filter(~is_held_out)).to_pylist())
        columns = self.sheet.columns | {self.label: pa.array(cells, pa.string())}
        self.sheet = replace(self.sheet, columns=columns)

    def _read_keys(self) -> None:
        if self._split:
            named = keys.read_split_column(self.sheet, self._split)
            is_open = self._by_row["split"] == 0  # A held-out file is held out whatever it says.
            if (is_unknown := is_open & (named < 0)).any():
                cells = self.sheet.describe_cells(self._split, is_unknown)
                self.findings.problem(f"{cells}. data.split needs train, val or test in each row.")
            self._by_row["split"] = np.where(is_open, np.maximum(named, 0), self._by_row["split"])
        for name in self._group_columns:
            self._drop_missing(name, keys.lacks_id(self.sheet, name), "group")
        if self.time_columns:
            with self.findings.collect_errors():
                self._read_times()

    def _read_times(self) -> None:
        columns = {}
        for name in self.time_columns:
            columns[name], self.time_formats[name] = times.read_times(self.sheet, name, self.config)
        self._by_row["time"] = times.combine(list(columns.values()))
        incomplete = max(columns, key=lambda name: np.isnan(columns[name]).sum())
        self._drop_missing(incomplete, np.isnan(self._by_row["time"]), "time")
        if self.config.window:
            # The places are found before rows without a label go, so that no window spans a gap.
            series = [self.number_clients()[0], self._number_groups(), self._by_row["split"]]
            self._by_row["place"] = windows.find_places(
                self.sheet, self.time_columns[-1], self._by_row["time"], series, self.config.horizon
            )

    def _drop_missing(self, column: str, missing: np.ndarray, role: str) -> None:
        if missing.any() and self.config.missing == "refuse":
            self.findings.problem(
                f"{self.sheet.describe_cells(column, missing)} in place of a {role}. With "
                "data.missing=fill or drop, such rows are dropped.",
                missing="fill",
            )
        self.drop(missing, f"no {role}")

    def number_clients(self) -> tuple[np.ndarray | None, list[str] | None]:
        if not self.client:
            return number_optional_clients(np.array(self._files.clients)[self.sheet.origin_of_row])
        ids = np.array(keys.client_ids(self.sheet, self.client).to_pylist(), object)
        return number_optional_clients(np.where(keys.lacks_id(self.sheet, self.client), "", ids))

    def _number_groups(self) -> np.ndarray | None:
        return keys.number_groups(self.sheet, self._group_columns) if self._group_columns else None
