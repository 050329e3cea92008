"""Read LEAF's JSON files (Caldas et al., 2018), which hold x and y for each user."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.examples import Source
from fedrun.data.io import cache, files
from fedrun.data.io.data_files import find_data_files
from fedrun.data.io.split_names import SPLITS
from fedrun.data.readers.arrays import from_arrays
from fedrun.errors import UsageError

_MARKERS = {"<BOS>", "<EOS>", "<PAD>"}  # in LEAF's Reddit; fedrun adds its own
_SENT140_TEXT = 5  # Its fields are id, date, query, user, text and, in some files, the split.


def leaf(config: Data) -> Source:
    found = find_data_files(config, {".json"})
    listed = {
        split: [path for path, own in zip(found.paths, found.splits, strict=True) if own == split]
        for split in SPLITS
        if split in found.splits
    }

    def parse() -> dict[str, Any]:
        splits = {split: read_leaf_split(paths, config) for split, paths in listed.items()}
        return {f"{part}_{name}": splits[name][part] for name in splits for part in splits[name]}

    key = [{split: cache.hash_files(paths) for split, paths in listed.items()}]
    named = cache.cached("leaf", [*key, config.field, config.verbatim], parse, found.paths)
    if "y_train" not in named:
        if config.task not in ("auto", "next_token"):
            raise UsageError(f"{config.path} has tokens to predict, and no labels. Drop data.task.")
        config = config.with_options(task="next_token")
    source = from_arrays(named, config, str(config.path))
    return replace(source, warnings=[*found.warnings, *source.warnings])


def read_leaf_split(paths: list[Path], config: Data) -> dict[str, np.ndarray]:
    """Return "x", "client" and, unless the next token is to be predicted, "y"."""
    parts: dict[str, list[np.ndarray]] = {"x": [], "y": [], "client": []}
    for path in paths:
        files.check_file_size(path, 2e9, "Split it into several files in one folder.")
        form = "LEAF's JSON, with x and y for each user in user_data"
        with files.reading(path, form, KeyError, TypeError, AttributeError, IndexError):
            # num_samples is often wrong, so it is not consulted.
            users = json.loads(path.read_bytes())["user_data"]
            field = config.field or _find_text_field(path, users, config)
            for user, rows in users.items():
                if len(rows["x"]) != len(rows["y"]):
                    raise ValueError(f"user {user} has {len(rows['x'])} x and {len(rows['y'])} y")
                if None in rows["y"]:
                    raise ValueError(f"y of user {user} is missing in row {rows['y'].index(None)}")
                if not rows["y"]:
                    continue
                if isinstance(rows["y"][0], dict):
                    parts["x"].append(np.array(list(map(_join_chunks, rows["x"], rows["y"]))))
                else:
                    parts["x"].append(_read_rows(rows["x"], field))
                    parts["y"].append(np.array(rows["y"]))
                parts["client"].append(np.full(len(rows["y"]), user))
    with files.reading(paths[0].parent, "LEAF data with rows of one shape"):
        if parts["x"] and not parts["y"]:
            del parts["y"]
        return {name: np.concatenate(values) for name, values in parts.items()}


def _find_text_field(path: Path, users: dict[str, Any], config: Data) -> int | None:
    """Return the number of the field that holds the text, if the rows are records of fields."""
    rows = [row for of_user in users.values() for row in of_user["x"][:20]]
    are_texts = all(isinstance(row, list) and all(isinstance(x, str) for x in row) for row in rows)
    if not rows or not are_texts or len({len(row) for row in rows}) > 1:
        return None
    fields = list(zip(*rows, strict=True))
    has_id = any(all(value.isdecimal() for value in values) for values in fields)
    words = [sum(value.count(" ") for value in values) for values in fields]
    if len(fields) == _SENT140_TEXT and not all(value.isdecimal() for value in fields[-1]):
        return _SENT140_TEXT if any(words) or has_id or config.verbatim else None
    if config.verbatim or not (has_id and any(words)):
        return None
    if len(fields) == _SENT140_TEXT + 1 and len(set(fields[-1])) <= len(SPLITS):
        return _SENT140_TEXT
    likely = words.index(max(words)) + 1
    raise UsageError(
        f"{path} has {len(fields)} fields in each row, such as {rows[0]!r:.200}. Ids and dates "
        f"must not be read as words, so name the text with data.field. It seems to be field "
        f"{likely}, and the others will be left out.",
        {"data.field": likely},
    )


def _read_rows(rows: list[Any], field: int | None) -> np.ndarray:
    """Return one client's numbers or texts. A text may be saved as a list of its words."""
    if field:
        if not all(isinstance(row, list) and len(row) >= field for row in rows):
            raise ValueError(f"data.field={field} needs rows of {field} fields or more")
        return np.array([str(row[field - 1]) for row in rows])
    try:
        return np.array(rows, np.float32)
    except ValueError:
        if not all(isinstance(part, str) for row in rows for part in row):
            raise
        return np.array([row if isinstance(row, str) else " ".join(row) for row in rows])


def _join_chunks(chunks: list[list[str]], targets: dict[str, Any]) -> str:
    """Return a Reddit post, which is saved in chunks of ten tokens, as one text."""
    tokens = [chunks[0][0], *(token for chunk in targets["target_tokens"] for token in chunk)]
    return " ".join(token for token in tokens if token not in _MARKERS)
