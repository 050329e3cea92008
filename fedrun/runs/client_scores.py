"""Write and read clients.csv, which holds each client's last scores on its own test rows."""

import csv
from pathlib import Path
from typing import Any

from fedrun.errors import UsageError
from fedrun.runs.folder import CLIENT_SCORES
from fedrun.runs.storage import write_atomically, writing
from fedrun.support.spreadsheet import as_csv, unescape_cell


def write(folder: Path, rows: list[dict[str, Any]]) -> None:
    path = folder / CLIENT_SCORES
    if not rows:
        with writing(path):
            path.unlink(missing_ok=True)  # It would hold an earlier round's scores.
        return
    metrics = {name: None for row in rows for name in row if name != "train_examples"}
    names = [*metrics, "train_examples"]
    write_atomically(path, as_csv([names, *([row.get(name) for name in names] for row in rows)]))


def read(folder: Path) -> dict[str, dict[str, float]]:
    path = folder / CLIENT_SCORES
    if not path.exists():
        return {}
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            scores = {}
            for row in csv.DictReader(file):
                client = unescape_cell(row.pop("client"))
                scores[client] = {metric: float(cell) for metric, cell in row.items() if cell}
            return scores
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"{path} has been changed ({error}). Restore it, or delete it with model.pt and "
            "resume the run."
        ) from None
