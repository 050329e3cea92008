"""A sheet's examples: the rows that have a label and a client, parsed once and then cached."""

import difflib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from fedrun.config.schema import Data
from fedrun.data.examples import Encoder, Examples, Fit, Source, learns_nothing, numbered
from fedrun.data.io import cache, files
from fedrun.data.prepare import labels
from fedrun.data.sheets import totals
from fedrun.data.sheets.findings import Findings
from fedrun.data.sheets.formats import SUFFIXES, read_sheet
from fedrun.data.sheets.sheet import MISSING, Sheet, among, matches
from fedrun.data.sheets.targets import missing_labels, targets
from fedrun.errors import UsageError

# The settings that a parse depends on.
_SHAPING = """header columns sheet encoding label client text features exclude categorical decimal
    date_format missing missing_values task tokenizer verbatim protect""".split()  # noqa: SIM905


class Labelled:
    def __init__(self, paths: list[Path], config: Data, has_file_clients: bool = False) -> None:
        self.config, self.findings = config, Findings()
        self.sheet = read_sheet(paths, config, self.findings)
        self.label = "" if config.task == "next_token" else self._label_column()
        self.client = next(iter(self.sheet.find_all(config.client, "data.client")), None)
        self._has_file_clients = has_file_clients
        if not config.verbatim:
            self.sheet = totals.without_totals(self.sheet, config, self.special)
        if self.client:
            self.drop(~self._owned(self.client), "no client id")
        if not self.label:
            return
        missing = missing_labels(self.sheet, self.label, config)
        if missing.any() and config.missing == "refuse":
            self.findings.problem(
                f"{self.sheet.cite(self.label, missing)} in place of a label. With data.missing="
                "fill or drop, such rows are dropped.",
                missing="fill",
            )
        self.drop(missing, "no label")

    @property
    def special(self) -> list[str]:
        """The columns that are never features."""
        return [name for name in (self.label, self.client) if name]

    def drop(self, rows: np.ndarray, what_they_have: str) -> None:
        if rows.all():
            self.findings.problem(f"{self.sheet.title}: every row has {what_they_have}.")
            self.findings.refuse_if_any()
        if rows.any():
            self.findings.warn(
                f"{self.sheet.title}: dropped {rows.sum():,} rows with {what_they_have}."
            )
            self.sheet = self.sheet.filter(~rows)

    def encoded(self) -> dict[str, Any]:
        """The targets and the clients. All the problems that were found are refused here."""
        nothing = np.empty((len(self.sheet), 0))
        found = {"task": "next_token", "labels": None, "written": None, "y": nothing}
        with self.findings.gathering():
            found = targets(self.sheet, self.label, self.config) if self.label else found
        self.findings.refuse_if_any()
        names, client = None, None
        if self.client:
            names, client = numbered(
                np.array(client_ids(self.sheet, self.client).to_pylist(), object)
            )
            self.sheet.warn_of_lookalikes(self.client, names)
        elif self._has_file_clients:
            stems = files.names_of([origin.path for origin in self.sheet.origins])
            names, client = numbered(np.array(stems)[self.sheet.origin_of_row])
        return found | {"client": client, "client_names": names, "label_column": self.label}

    def _label_column(self) -> str:
        """If there is none, a likely one stands in, so that the other problems show too."""
        wanted, names = self.config.label or "label", list(self.sheet.columns)
        try:
            return self.sheet.find(wanted, "data.label")
        except UsageError as error:
            close = difflib.get_close_matches(wanted, names, n=1, cutoff=0.75)
            usual = [own for own in names if own.lower() in ("class", "target", "outcome", "y")]
            likely = (close or usual or names[-1:])[0]
            self.findings.problem(f"{error} The guess below is '{likely}'.", label=likely)
            return likely

    def _owned(self, name: str) -> np.ndarray:
        ids = client_ids(self.sheet, name)
        owned = ~among(ids, [*MISSING, "none"])
        is_named = not matches(ids, r"^[-+]?[\d.,]+$")[owned].all()
        return owned | (among(ids, ["na"]) & is_named)  # Among names, NA may be a region.


def client_ids(sheet: Sheet, name: str) -> Any:
    return pc.replace_substring_regex(sheet.text(name), r"^(\d+)\.0$", r"\1")


def read_labelled(
    config: Data, parse: Callable[[Labelled], dict[str, Any]]
) -> tuple[Source, dict[str, Any]]:
    """`parse` gives `Labelled.encoded`, "x", and whatever else its reader wants back."""
    paths, warnings = files.given_files(config, SUFFIXES)
    has_file_clients = not Path(str(config.path)).is_file()

    def parsed() -> dict[str, Any]:
        rows = Labelled(paths, config, has_file_clients)
        return parse(rows) | {"warnings": rows.findings.warnings}

    key = [cache.content(paths), [*map(str, paths)], has_file_clients]
    key += [getattr(config, name) for name in _SHAPING]
    found = cache.cached(config.name, key, parsed, paths)
    return as_source(found | {"warnings": warnings + found["warnings"]}, config), found


def as_source(found: dict[str, Any], config: Data) -> Source:
    is_tagged = found["task"] == "multilabel"
    return Source(
        found["task"],
        found["labels"],
        Examples(found["x"], found["y"], found["client"]),
        fits=[top_tags(found["labels"], config)] if is_tagged else [],
        client_names={"train": found["client_names"]} if found["client_names"] else {},
        preparation={"labels": found["written"], "label_column": found["label_column"]},
        warnings=found["warnings"],
    )


def top_tags(names: list[Any], config: Data) -> Fit:
    def fit(train: Examples) -> tuple[Encoder, dict[str, Any]]:
        if learns_nothing(config):
            if len(names) > config.max_tags:
                raise UsageError(
                    f"There are {len(names):,} tags. Under privacy, choosing the most frequent "
                    "takes public rows: set data.public_fraction, or keep all the tags.",
                    {"data.max_tags": len(names)},
                )
            return lambda rows: rows, {}
        kept = labels.most_frequent(train.y, config.max_tags)
        if not len(kept):
            raise UsageError("No training row has a tag. Check data.label.")
        return lambda rows: replace(rows, y=rows.y[:, kept]), {"labels": [names[i] for i in kept]}

    return fit
