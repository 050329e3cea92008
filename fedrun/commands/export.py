"""fedrun export: save a fine-tuned model for use without fedrun."""

from pathlib import Path

from fedrun.errors import UsageError
from fedrun.runs.stored_run import StoredRun
from fedrun.support import console


def export(run: Path, folder: Path, client: str | None, best: bool) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not an empty folder. Choose another.")
    StoredRun(run).export(folder.resolve(), client, best)
    console.fields({"exported": str(folder)})
