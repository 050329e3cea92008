"""checkpoint.pt: tensors and plain values only, so that loading it runs no code."""

import json
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from fedrun.errors import UsageError
from fedrun.runs.folder import metrics_lines, shown
from fedrun.runs.storage import FORMAT, check_format, write_atomically, writing
from fedrun.support import console
from fedrun.support.tags import History

LATEST, PREVIOUS, MODEL = "checkpoint.pt", "checkpoint.previous.pt", "model.pt"


class Checkpoint(NamedTuple):
    state: dict[str, Any]  # a `State.stored`
    history: History


def save(folder: Path, checkpoint: Checkpoint, model: dict[str, torch.Tensor]) -> None:
    content = {"format": FORMAT, **checkpoint.state, "metrics": metrics_lines(checkpoint.history)}
    write_atomically(folder / LATEST, lambda file: _dump(content, file), folder / PREVIOUS)
    write_atomically(folder / MODEL, lambda file: _dump(model, file))


def load(folder: Path) -> tuple[Checkpoint | None, list[Path]]:
    """The newest sound checkpoint, and the damaged files that were passed over for it."""
    damaged: list[Path] = []
    for path in filter(Path.exists, [folder / LATEST, folder / PREVIOUS]):
        try:
            with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums.
                if archive.testzip():
                    raise ValueError
            state = check_format(torch.load(path, "cpu", weights_only=True), path)
            history = [json.loads(line) for line in state.pop("metrics").splitlines()]
        except (zipfile.BadZipFile, pickle.PickleError, *_OTHER_SIGNS_OF_DAMAGE):
            damaged.append(path)
            continue
        if damaged:
            console.warn(
                f"{shown(damaged[0])} is damaged; using the one of round {state['round']}."
            )
        return Checkpoint(state, history), damaged
    if damaged:
        raise UsageError(
            f"{shown(damaged[0])} is damaged, and there is no sound earlier checkpoint. Nothing "
            "was changed. Restore it from a copy, or start again under another name."
        )
    return None, []


def set_aside(damaged: list[Path]) -> None:
    """Keep a damaged file, but not where the next save would make it the one to fall back on."""
    for path in damaged:
        with writing(path):
            path.replace(path.with_suffix(".damaged"))


_OTHER_SIGNS_OF_DAMAGE = (OSError, EOFError, RuntimeError, ValueError, KeyError, TypeError)


def _dump(content: Any, file: IO[bytes]) -> None:
    try:
        torch.save(content, file)
    except RuntimeError as error:  # On a full disk, torch's own error hides the system's.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
