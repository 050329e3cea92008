"""Find what a new file says about its rows besides their inputs: columns, groups and times."""

from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.io.array_files import load_npz
from fedrun.data.io.split_names import SPLIT_BY_WORD
from fedrun.data.new_rows import NewRows
from fedrun.data.prepare.preparation import Preparation
from fedrun.data.readers import image_layout
from fedrun.data.readers.saved_inputs import LABELS_BY_INPUTS
from fedrun.data.sheets import keys, new_table
from fedrun.data.sheets.sheet import setting_as_list
from fedrun.errors import UsageError, did_you_mean

NO_UNIT = -1  # of a row that names no group
_MIN_STRETCHES = 20


class Units(NamedTuple):
    """The parts of a file that are independent of each other, and so are drawn in a resample."""

    of_row: np.ndarray  # a number for each row
    noun: str  # in the plural


class Columns:
    """The named values of each row: a table's columns, other arrays, or images' folders."""

    def __init__(
        self, path: Path, rows: NewRows, run: Data, typed: dict[str, Any], preparation: Preparation
    ) -> None:
        """`run` has the run's data settings, and `typed` those that were given for this file."""
        self.path, self.rows, self.preparation = path, rows, preparation
        self.config = rows.config or run.with_options(**typed)
        self.run_decimal, self.typed_label = run.decimal, typed.get("label")
        saved = load_npz(path) if path.suffix.lower() == ".npz" else {}
        self.inputs_name = next((name for name in LABELS_BY_INPUTS if name in saved), "x")
        # Beside x_test, the name patient means patient_test. Other splits' arrays do not count.
        self.arrays: dict[str, Any] = dict(saved)
        if self.inputs_name != "x":
            of_test = {name: saved[name] for name in saved if "test" in name.split("_")}
            self.arrays = of_test | {name.removesuffix("_test"): x for name, x in of_test.items()}

    @cached_property
    def folders(self) -> dict[str, list[str]]:
        """Each image's "class", "client" and "group", as far as its folders give them."""
        config, paths = self.config, self.rows.image_paths
        if not paths or self.rows.sheet is not None:
            return {}
        root = self.path if self.path.is_dir() else self.path.parent
        by_image = [
            [name for name in path.relative_to(root).parts[:-1] if not self._is_split(name)]
            for path in paths
        ]
        if config.mask and not config.layout:  # As in training, a folder is one patient.
            names = ["/".join(folders) for folders in by_image]
            return {"client": names, "group": names} if len(set(names)) > 1 else {}
        levels = image_layout.parse_layout(config) if config.layout else ["class"]
        # The file may be one client's folder, which lacks the first levels.
        levels = levels[max(len(levels) - max(map(len, by_image)), 0) :]
        return {
            level: [folders[depth] if depth < len(folders) else "" for folders in by_image]
            for depth, level in enumerate(levels)
        }

    def texts(self, name: str, option: str) -> np.ndarray:
        """Return a column's values as texts. `option` is how the user has named the column."""
        sheet, others = self.rows.sheet, self._other_columns()
        if sheet is not None and (name != "client" or name in sheet.columns or not others):
            return np.array(keys.client_ids(sheet, sheet.find(name, option)).to_pylist(), object)
        if name not in others:
            hint = did_you_mean(name, others) or f" It has: {', '.join(others) or 'none'}."
            raise UsageError(
                f"{option}: {self.path} has no '{name}' with a value for each row.{hint}"
            )
        return np.array([str(value) for value in np.ravel(others[name]).tolist()], object)

    def units(self) -> Units:
        config, sheet = self.config, self.rows.sheet
        if config.group is True:
            raise UsageError("data.group=true must be a column's name, or false.")
        if names := setting_as_list(config.group or None):
            return Units(self._number_groups(names), f"groups of {', '.join(names)}")
        if "group" in (found := self._image_keys()):
            return Units(found["group"], "groups of images")
        if not config.time:
            return Units(np.arange(len(self.rows)), "rows")
        if sheet is not None:
            times = new_table.read_times(sheet, config, self.preparation.file_format)
        else:
            times = np.ravel(self._required(setting_as_list(config.time)[0], "time"))
        # Rows that are close in time are alike, so a stretch of time counts as one draw.
        distinct, order = np.unique(times, return_inverse=True)
        count = min(len(distinct), max(round(len(distinct) ** (1 / 3)), _MIN_STRETCHES))
        return Units(order * count // len(distinct), "stretches of time")

    def _is_split(self, folder: str) -> bool:
        return folder.lower() in SPLIT_BY_WORD and folder not in (self.preparation.labels or [])

    def _image_keys(self) -> dict[str, Any]:
        if not self.rows.image_paths:
            return {}
        root = self.path if self.path.is_dir() else self.path.parent
        # A new site's names need not fit the pattern for clients, which no score depends on.
        config = self.config.with_options(client_pattern=None)
        return image_layout.find_keys(self.folders, self.rows.image_paths, root, config)

    def _other_columns(self) -> dict[str, Any]:
        count = len(self.rows)
        arrays = {k: x for k, x in self.arrays.items() if x.shape[:1] == (x.size,) == (count,)}
        clients = {"client": self.rows.clients} if self.rows.clients else {}
        others = {} if self.rows.sheet is not None else self.rows.other_columns
        return clients | others | self.folders | arrays

    def _required(self, name: str, setting: str) -> Any:
        name = name.removesuffix("_train")
        if name not in (others := self._other_columns()):
            raise self._lacks(name, setting)
        return others[name]

    def _number_groups(self, names: list[str]) -> np.ndarray:
        if (sheet := self.rows.sheet) is None:
            texts = np.array([np.ravel(self._required(name, "group")) for name in names], str)
            numbers = np.unique(texts.T, axis=0, return_inverse=True)[1].ravel()
            return np.where(np.isin(texts, ["", "nan"]).any(0), NO_UNIT, numbers)
        try:
            names = [sheet.find(name, "data.group") for name in names]
        except UsageError:
            raise self._lacks(", ".join(names), "group") from None
        lacks_id = np.any([keys.lacks_id(sheet, name) for name in names], axis=0)
        return np.where(lacks_id, NO_UNIT, keys.number_groups(sheet, names))

    def _lacks(self, name: str, setting: str) -> UsageError:
        return UsageError(
            f"{self.path} has no '{name}', which data.{setting} names. The intervals need it, "
            f"since rows that belong together are drawn together. Give this file's name for it "
            f"as data.{setting}=NAME or, if the rows are independent, add data.{setting}=false."
        )
