"""checkpoint.pt: tensors and plain values only, so that loading it runs no code."""

import json
import pickle
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from fedrun.engine.setup import Experiment
from fedrun.errors import UsageError
from fedrun.runs.folder import MODEL, metrics_lines, shown
from fedrun.runs.storage import FORMAT, check_format, is_sound_archive, write_atomically, writing
from fedrun.support import console
from fedrun.support.tags import History

LATEST, PREVIOUS = "checkpoint.pt", "checkpoint.previous.pt"
_SIGNS_OF_DAMAGE = (
    pickle.PickleError,
    OSError,
    EOFError,
    RuntimeError,
    ValueError,
    KeyError,
    TypeError,
)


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
            if not is_sound_archive(path):
                raise ValueError
            state = check_format(torch.load(path, "cpu", weights_only=True), path)
            history = [json.loads(line) for line in state.pop("metrics").splitlines()]
        except _SIGNS_OF_DAMAGE:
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


def has_same_frozen(folder: Path, record: dict[str, Any], experiment: Experiment) -> bool:
    """Frozen weights are in no checkpoint, but they are in model.pt, which is asked if the
    fingerprint differs or is missing: another CPU may round the same draws otherwise."""
    frozen = experiment.network.frozen
    if record.get("frozen") == experiment.frozen_fingerprint:
        return True
    if not is_sound_archive(folder / MODEL):
        return "frozen" not in record
    saved = torch.load(folder / MODEL, "cpu", weights_only=True)
    return all(
        name not in saved
        or (saved[name].shape == own.shape and saved[name].to(own).allclose(own, 1e-5, 1e-7))
        for name, own in frozen.items()
    )


def set_aside(damaged: list[Path]) -> None:
    """Keep a damaged file, but not where the next save would make it the one to fall back on."""
    for path in damaged:
        with writing(path):
            path.replace(path.with_suffix(".damaged"))


def _dump(content: Any, file: IO[bytes]) -> None:
    try:
        torch.save(content, file)
    except RuntimeError as error:  # On a full disk, torch's own error hides the system's.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
