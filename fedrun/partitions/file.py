"""A partition that was saved: JSON of each client's row numbers, or a run's partition.npz."""

import json
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from fedrun import Division
from fedrun.errors import UsageError


def from_file(path: str | None, labels: np.ndarray, has_dropped_rows: bool) -> Division:
    if path is None:
        raise UsageError("partition=file needs partition.path=, a JSON file or a partition.npz.")
    file = Path(path)
    try:
        if file.suffix.lower() == ".npz":
            return _read_run(file, len(labels))
        if has_dropped_rows:
            raise UsageError(
                f"partition.path={path} lists rows by number, but rows of this data were dropped "
                "or made into windows, so the numbers would mean other rows. Put each row's "
                "client into the data instead, and name it with data.client."
            )
        return Division(_read_json(file), file.name)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"partition.path={path} cannot be read: {error}. Give a run's partition.npz, or JSON "
            'such as {"north": [0, 3, 4], "south": [1, 2]}.'
        ) from None


def _read_json(file: Path) -> Any:
    clients = json.loads(file.read_bytes(), object_pairs_hook=_refuse_repeated_keys)
    if isinstance(clients, list):
        clients = {str(number): rows for number, rows in enumerate(clients)}
    if not isinstance(clients, dict):
        raise ValueError("it holds no clients")
    # The order of JSON's keys means nothing, and must not change the run.
    are_numbers = all(name.isdecimal() for name in clients)
    return {name: clients[name] for name in sorted(clients, key=int if are_numbers else str)}


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [name for name, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"it lists the client '{repeated[0]}' twice")
    return dict(pairs)


def _read_run(file: Path, rows: int) -> Division:
    if not zipfile.is_zipfile(file):
        raise ValueError("it is missing, or is no .npz file")
    with np.load(file) as saved:
        if missing := {"indices", "offsets", "train_rows"} - set(saved):
            raise ValueError(f"it has no array {min(missing)}")
        train, indices, offsets = saved["train_rows"], saved["indices"], saved["offsets"]
        names = [name for name in ("test", "val", "server") if f"{name}_rows" in saved]
        splits = {name: saved[f"{name}_rows"] for name in names}
        rows_read = int(saved["rows_read"]) if "rows_read" in saved else rows
    if rows_read != rows:
        raise ValueError(f"its run read {rows_read:,} rows, and this data has {rows:,}")
    if indices.max() >= len(train):
        raise ValueError("its run divided windows of texts, and not the rows that it read")
    return Division(np.split(train[indices], offsets[1:-1]), "as in an earlier run", splits)
