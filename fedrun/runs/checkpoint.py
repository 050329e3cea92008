"""checkpoint.pt: tensors and plain values only, so that loading it runs no code.

The clients' state lies beside it in clients/, so that a checkpoint writes only what has changed.
The two checkpoints share no file, so that one damaged file leaves one of them whole.
Format 1 held the clients' state in checkpoint.pt itself.
"""

import json
import pickle
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from fedrun.engine.network.network import Network
from fedrun.engine.setup.experiment import Experiment
from fedrun.engine.state import State
from fedrun.errors import UsageError
from fedrun.runs.folder import BEST, MODEL, Job, is_finished, metrics_lines, shown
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
    """Writes a folder's checkpoints. `client_files` are those of the one that it goes on from.

    A new checkpoint replaces the previous one, and takes over its files for the clients that
    have not trained since.
    """

    def __init__(self, folder: Path, network: Network, client_files: dict[int, str]) -> None:
        self._folder, self._network = folder, network
        self._latest_names = set(client_files.values())
        # For each of the two checkpoints, the files of the clients that have not trained since.
        self._current_in_latest = dict(client_files)
        self._current_in_previous: dict[int, str] = {}

    def note(self, before: State, after: State) -> None:
        for client, tensors in after.clients.items():
            if tensors is not before.clients.get(client):
                self._current_in_latest.pop(client, None)
                self._current_in_previous.pop(client, None)

    def save(self, state: State, history: History) -> None:
        self._save_checkpoint(state, history)
        if not (self._folder / PREVIOUS).exists():  # The first one has nothing to fall back on.
            self._save_checkpoint(state, history)
        self.save_models(state)

    def save_models(self, state: State) -> None:
        folder, network = self._folder, self._network
        _write(folder / MODEL, network.state_dict(state.weights, state.buffers))
        if state.best:
            _write(folder / BEST, network.state_dict(state.best.weights, state.best.buffers))

    def _save_checkpoint(self, state: State, history: History) -> None:
        folder, layout = self._folder, self._network.layout
        files = {k: name for k, name in self._current_in_previous.items() if k in state.clients}
        # A round may be saved twice, and the other checkpoint's files must stay as they are.
        paths = (folder / CLIENTS / f"{state.round}_{number}.pt" for number in count())
        for ids in _packed(state, sorted(state.clients.keys() - files.keys())):
            path = next(path for path in paths if not path.exists())
            with writing(path):
                path.parent.mkdir(exist_ok=True)
            states = {client: state.stored_client(layout, client) for client in ids}
            _write(path, {"format": FORMAT, "clients": states})
            files |= dict.fromkeys(ids, path.name)
        stored = replace(state, clients={}).stored(layout)
        content = {"format": FORMAT, **stored, "metrics": metrics_lines(history)}
        _write(folder / LATEST, content | {"client_files": files}, folder / PREVIOUS)

        needed = self._latest_names | set(files.values())
        self._latest_names = set(files.values())
        self._current_in_previous, self._current_in_latest = self._current_in_latest, files
        for path in (folder / CLIENTS).glob("[0-9]*_[0-9]*.pt"):
            if path.name not in needed:
                with suppress(OSError):
                    path.unlink()


def load(folder: Path) -> tuple[Checkpoint | None, list[Path]]:
    """The newest sound checkpoint, and the damaged files that were passed over for it."""
    damaged: list[Path] = []
    for path in filter(Path.exists, [folder / LATEST, folder / PREVIOUS]):
        found = _sound_checkpoint(path)
        if found is None:
            damaged.append(path)
            continue
        if damaged:
            console.notify(
                f"{shown(damaged[0])} is damaged, or a file in {CLIENTS}/ is; using the one of "
                f"round {found.state['round']}."
            )
        return found, damaged
    if damaged:
        raise UsageError(
            f"{shown(damaged[0])} is damaged, or a file in {CLIENTS}/ is, and there is no sound "
            "earlier checkpoint. Nothing was changed. Restore it from a copy, or start again "
            "under another name."
        )
    return None, []


def is_complete(job: Job) -> bool:
    """Whether the job has finished, and nothing in its folder is left to restore."""
    return is_finished(job) and not _needs_repair(job.folder)


def _needs_repair(folder: Path) -> bool:
    """Whether one checkpoint is lost, and going on from the other would make it again."""
    if not (folder / PREVIOUS).exists():  # It may have been deleted to save space.
        return False
    is_latest_sound = _sound_checkpoint(folder / LATEST) is not None
    is_previous_sound = _sound_checkpoint(folder / PREVIOUS) is not None
    return is_latest_sound != is_previous_sound


def _sound_checkpoint(path: Path) -> Checkpoint | None:
    try:
        state = _read(path)
        history = [json.loads(line) for line in state.pop("metrics").splitlines()]
        files = state.pop("client_files", {})
        folder = path.parent / CLIENTS
        held = {name: _read(folder / name, mmap=True) for name in set(files.values())}
        state["clients"] |= {k: held[name]["clients"][k] for k, name in files.items()}
    except _SIGNS_OF_DAMAGE:
        return None
    return Checkpoint(state, history, files)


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
        size += sum(tensor.nbytes for tensor in state.clients[client].values())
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
