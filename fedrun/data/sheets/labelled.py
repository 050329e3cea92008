"""Find the rows of a sheet that have a label and a client. The parsed result is cached."""

import difflib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from fedrun.config.schema import Data
from fedrun.data.examples import Examples, FileFormat, Source, number_clients
from fedrun.data.io import cache, files
from fedrun.data.prepare.targets import FrequentTags
from fedrun.data.sheets import totals
from fedrun.data.sheets.formats import SUFFIXES, read_sheet
from fedrun.data.sheets.sheet import MISSING, Sheet, is_one_of, matches
from fedrun.data.sheets.targets import find_missing_labels, read_survival, read_targets
from fedrun.errors import UsageError

# The cache's key includes these settings, because the parsed result depends on them.
_PARSE_SETTINGS = """header columns sheet encoding label client text features exclude categorical
    decimal date_format missing missing_values task tokenizer verbatim
    protect event prompt response messages""".split()  # noqa: SIM905


class LabelledSheet:
    """A sheet with its label and client columns. Rows that lack either value are dropped."""

    def __init__(self, paths: list[Path], config: Data, has_file_clients: bool = False) -> None:
        self.sheet = read_sheet(paths, config)
        self.config, self.findings = config, self.sheet.findings
        self.label = "" if config.task == "next_token" else self._find_label_column()
        self.client = next(iter(self.sheet.find_all(config.client, "data.client")), None)
        self.event = next(iter(self.sheet.find_all(config.event, "data.event")), None)
        if (config.task == "survival") != bool(config.event):
            raise UsageError(
                "task=survival and data.event go together. data.label names the column of times, "
                "and data.event the one with 1 for an event and 0 for a censored row."
            )
        if config.task == "segmentation":
            raise UsageError("task=segmentation needs masks. Use data=images with data.mask.")
        roles = {"label": self.label, "client": self.client, "event": self.event}
        self.roles = {name: role for role, name in roles.items() if name}
        self.special_columns = list(self.roles)  # These are never features.
        self._has_file_clients = has_file_clients
        if not config.verbatim:
            self.sheet = totals.drop_total_rows(self.sheet, config, self.special_columns)
        if self.client:
            ids = client_ids(self.sheet, self.client)
            has_id = ~is_one_of(ids, [*MISSING, "none"])
            if not matches(ids, r"^[-+]?[\d.,]+$")[has_id].all():
                has_id |= is_one_of(ids, ["na"])  # Among names, NA may be a region.
            self.drop(~has_id, "no client id")
        if not self.label:
            return
        for name in filter(None, [self.label, self.event]):
            missing = find_missing_labels(self.sheet, name, config)
            if missing.any() and config.missing == "refuse":
                self.findings.problem(
                    f"{self.sheet.describe_cells(name, missing)} in place of a label. With "
                    "data.missing=fill or drop, such rows are dropped.",
                    missing="fill",
                )
            self.drop(missing, "no label")

    def drop(self, rows: np.ndarray, fault: str) -> None:
        """Drop the rows in a mask. `fault` says what these rows have, such as "no label"."""
        if rows.all():
            self.findings.problem(f"{self.sheet.title}: every row has {fault}.")
            self.findings.raise_if_problems()
        if rows.any():
            self.findings.warn(f"{self.sheet.title}: dropped {rows.sum():,} rows with {fault}.")
            self.sheet = self.sheet.filter(~rows)

    def encode_labels(self) -> dict[str, Any]:
        """Return each row's target and client number. If the file has problems, raise them all."""
        nothing = np.empty((len(self.sheet), 0))
        parsed = {"task": "next_token", "labels": None, "written": None, "y": nothing}
        with self.findings.collect_errors():
            if self.event:
                parsed = read_survival(self.sheet, self.label, self.event, self.config)
            elif self.label:
                parsed = read_targets(self.sheet, self.label, self.config)
        self.findings.raise_if_problems()
        names, client = None, None
        if self.client:
            ids = client_ids(self.sheet, self.client).to_pylist()
            client, names = number_clients(np.array(ids, object))
            self.sheet.warn_of_lookalikes(self.client, names)
        elif self._has_file_clients:
            stems = files.short_names([origin.path for origin in self.sheet.origins])
            client, names = number_clients(np.array(stems)[self.sheet.origin_of_row])
        return parsed | {"client": client, "client_names": names, "label_column": self.label}

    def _find_label_column(self) -> str:
        """Find the label column. If it is missing, guess one, so that other problems show too."""
        wanted, names = self.config.label or "label", list(self.sheet.columns)
        try:
            return self.sheet.find(wanted, "data.label")
        except UsageError as error:
            close = difflib.get_close_matches(wanted, names, n=1, cutoff=0.75)
            usual = [name for name in names if name.lower() in ("class", "target", "outcome", "y")]
            likely = (close or usual or names[-1:])[0]
            self.findings.problem(f"{error} The guess below is '{likely}'.", label=likely)
            return likely


def client_ids(sheet: Sheet, name: str) -> Any:
    """Return a column of client ids as texts, with 7 in place of 7.0."""
    return pc.replace_substring_regex(sheet.text(name), r"^(\d+)\.0$", r"\1")


def read_labelled(
    config: Data, parse: Callable[[LabelledSheet], dict[str, Any]]
) -> tuple[Source, dict[str, Any]]:
    """Read the files in data.path, and return the data set and the cached result of `parse`.

    That result must hold "x" and the entries of `LabelledSheet.encode_labels`, and may hold more.
    """
    paths, warnings = files.find_data_files(config, SUFFIXES)
    has_file_clients = not Path(str(config.path)).is_file()

    def read() -> dict[str, Any]:
        rows = LabelledSheet(paths, config, has_file_clients)
        return parse(rows) | {"warnings": rows.findings.warnings}

    key = [cache.hash_files(paths), [*map(str, paths)], has_file_clients]
    key += [getattr(config, name) for name in _PARSE_SETTINGS]
    parsed = cache.cached(config.name, key, read, paths)
    return to_source(parsed | {"warnings": warnings + parsed["warnings"]}, config), parsed


def to_source(parsed: dict[str, Any], config: Data) -> Source:
    return Source(
        parsed["task"],
        parsed["labels"],
        Examples(parsed["x"], parsed["y"], parsed["client"], parsed["client_names"]),
        steps=[FrequentTags(parsed["labels"], config)] if parsed["task"] == "multilabel" else [],
        written_labels=parsed["written"],
        file_format=FileFormat(label_column=parsed["label_column"]),
        warnings=parsed["warnings"],
    )
