"""checkpoint.pt: tensors and plain values only, so that loading it runs no code.

The clients' state lies beside it in clients/, so that a checkpoint writes only what has changed.
Format 1 held that state in checkpoint.pt itself.
"""

import json
import pickle
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from fedrun.engine.network.network import Network
from fedrun.engine.setup import Experiment
from fedrun.engine.state import State
from fedrun.errors import UsageError
from fedrun.runs.folder import BEST, MODEL, metrics_lines, shown
from fedrun.runs.storage import FORMAT, check_format, is_sound_archive, write_atomically, writing
from fedrun.support import console
from fedrun.support.tags import History

LATEST, PREVIOUS, CLIENTS = "checkpoint.pt", "checkpoint.previous.pt", "clients"
_FILE_BYTES = 2**20  # A file stays until all its clients have trained again, so it is small.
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
    client_files: dict[int, str]  # where in its folder each client's state is


class Saver:
    """Writes a folder's checkpoints. `client_files` are those of the one that it goes on from."""

    def __init__(self, folder: Path, network: Network, client_files: dict[int, str]) -> None:
        self._folder, self._network = folder, network
        self._files, self._changed = client_files, set[int]()

    def note(self, before: State, after: State) -> None:
        changed = (k for k, own in after.clients.items() if own is not before.clients.get(k))
        self._changed.update(changed)

    def save(self, state: State, history: History) -> None:
        folder, network = self._folder, self._network
        files = {
            k: v for k, v in self._files.items() if k in state.clients and k not in self._changed
        }
        for number, ids in enumerate(_packed(state, sorted(state.clients.keys() - files.keys()))):
            path = folder / CLIENTS / f"{state.round}_{number}.pt"
            with writing(path):
                path.parent.mkdir(exist_ok=True)
            states = {client: state.stored_client(network.layout, client) for client in ids}
            _write(path, {"format": FORMAT, "clients": states})
            files |= dict.fromkeys(ids, path.name)
        stored = replace(state, clients={}).stored(network.layout)
        content = {"format": FORMAT, **stored, "metrics": metrics_lines(history)}
        _write(folder / LATEST, content | {"client_files": files}, folder / PREVIOUS)
        _write(folder / MODEL, network.state_dict(state.weights, state.buffers))
        if state.best:
            _write(folder / BEST, network.state_dict(state.best.weights, state.best.buffers))

        needed = {*files.values(), *self._files.values()}  # by this checkpoint and the previous
        self._files, self._changed = files, set()
        for path in (folder / CLIENTS).glob("[0-9]*_[0-9]*.pt"):
            if path.name not in needed:
                with suppress(OSError):
                    path.unlink()


def load(folder: Path) -> tuple[Checkpoint | None, list[Path]]:
    """The newest sound checkpoint, and the damaged files that were passed over for it."""
    damaged: list[Path] = []
    for path in filter(Path.exists, [folder / LATEST, folder / PREVIOUS]):
        try:
            state = _read(path)
            history = [json.loads(line) for line in state.pop("metrics").splitlines()]
            files = state.pop("client_files", {})
            held = {name: _read(folder / CLIENTS / name, mmap=True) for name in set(files.values())}
            state["clients"] |= {k: held[name]["clients"][k] for k, name in files.items()}
        except _SIGNS_OF_DAMAGE:
            damaged.append(path)
            continue
        if damaged:
            console.warn(
                f"{shown(damaged[0])} is damaged; using the one of round {state['round']}."
            )
        return Checkpoint(state, history, files), damaged
    if damaged:
        raise UsageError(
            f"{shown(damaged[0])} is damaged, or a file in {CLIENTS}/ is, and there is no sound "
            "earlier checkpoint. Nothing was changed. Restore it from a copy, or start again "
            "under another name."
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


def _packed(state: State, clients: Iterable[int]) -> Iterator[list[int]]:
    """The clients of each file."""
    ids: list[int] = []
    size = 0
    for client in clients:
        ids.append(client)
        size += sum(own.nbytes for own in state.clients[client].values())
        if size >= _FILE_BYTES:
            yield ids
            ids, size = [], 0
    if ids:
        yield ids


def _read(path: Path, mmap: bool = False) -> dict[str, Any]:
    if not is_sound_archive(path):
        raise ValueError
    return check_format(torch.load(path, "cpu", weights_only=True, mmap=mmap), path)


def _write(path: Path, content: Any, previous: Path | None = None) -> None:
    write_atomically(path, lambda file: _dump(content, file), previous)


def _dump(content: Any, file: IO[bytes]) -> None:
    try:
        torch.save(content, file)
    except RuntimeError as error:  # On a full disk, torch's own error hides the system's.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
