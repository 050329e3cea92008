"""Save and load checkpoint.pt. It holds only tensors and plain values, so loading runs no code.

The clients' state is stored beside it in clients/, so that a checkpoint writes only the clients
that have changed. The latest and the previous checkpoint share no file, so one damaged file
always leaves one of them intact.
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
from fedrun.runs.folder import BEST, MODEL, Job, Record, format_path, is_finished, metrics_lines
from fedrun.runs.migrations import UNKNOWN, upgrade_checkpoint
from fedrun.runs.storage import FORMAT, check_format, is_intact_archive, write_atomically, writing
from fedrun.support import console
from fedrun.support.tags import History

LATEST, PREVIOUS, CLIENTS = "checkpoint.pt", "checkpoint.previous.pt", "clients"
_FILE_BYTES = 2**20  # A file is kept until all its clients have trained again, so it must be small.
_DAMAGE = (pickle.PickleError, OSError, EOFError, RuntimeError, ValueError, KeyError, TypeError)


class Checkpoint(NamedTuple):
    state: dict[str, Any]  # as `State.to_checkpoint` returns it
    history: History
    client_files: dict[int, str]  # by client, the file in clients/ that holds its state


class Saver:
    """Writes a folder's checkpoints. `client_files` belong to the checkpoint that the run loaded.

    The folder keeps two checkpoints. A new one replaces the older, and reuses its files for the
    clients that have not trained since.
    """

    def __init__(self, folder: Path, network: Network, client_files: dict[int, str]) -> None:
        self._folder, self._network = folder, network
        self._latest_names = set(client_files.values())
        # For each of the two checkpoints, the files of the clients that have not trained since.
        self._current_in_latest = dict(client_files)
        self._current_in_previous: dict[int, str] = {}

    def note_trained_clients(self, before: State, after: State) -> None:
        for client, tensors in after.clients.items():
            if tensors is not before.clients.get(client):
                self._current_in_latest.pop(client, None)
                self._current_in_previous.pop(client, None)

    def save(self, state: State, history: History) -> None:
        self._save_checkpoint(state, history)
        if not (self._folder / PREVIOUS).exists():  # The first checkpoint needs a backup too.
            self._save_checkpoint(state, history)
        self.save_models(state)

    def save_models(self, state: State) -> None:
        folder, network = self._folder, self._network
        _write(folder / MODEL, network.state_dict(state.model_weights, state.buffers))
        if state.best:
            _write(folder / BEST, network.state_dict(state.best.model_weights, state.best.buffers))

    def _save_checkpoint(self, state: State, history: History) -> None:
        folder, layout = self._folder, self._network.layout
        reusable = self._current_in_previous
        files = {client: name for client, name in reusable.items() if client in state.clients}
        # A round may be saved twice, and the other checkpoint's files must stay as they are.
        paths = (folder / CLIENTS / f"{state.round}_{number}.pt" for number in count())
        for ids in _group_into_files(state, sorted(state.clients.keys() - files.keys())):
            path = next(path for path in paths if not path.exists())
            with writing(path):
                path.parent.mkdir(exist_ok=True)
            states = {client: state.client_to_checkpoint(layout, client) for client in ids}
            _write(path, {"format": FORMAT, "clients": states})
            files |= dict.fromkeys(ids, path.name)
        stored = replace(state, clients={}).to_checkpoint(layout)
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
    """Return the newest intact checkpoint, if any, and the newer ones that are damaged."""
    damaged: list[Path] = []
    problem = f"is damaged, or a file in {CLIENTS}/ is"
    for path in filter(Path.exists, [folder / LATEST, folder / PREVIOUS]):
        if checkpoint := _load_if_intact(path):
            if damaged:
                name, round = format_path(damaged[0]), checkpoint.state["round"]
                console.notify(f"{name} {problem}; using the one of round {round}.")
            return checkpoint, damaged
        damaged.append(path)
    if damaged:
        raise UsageError(
            f"{format_path(damaged[0])} {problem}, and there is no intact earlier checkpoint. "
            "Nothing was changed. Restore it from a copy, or start again under another name."
        )
    return None, []


def is_complete(job: Job) -> bool:
    if not is_finished(job):
        return False
    if not (job.folder / PREVIOUS).exists():  # It may have been deleted to save space.
        return True
    # If only one checkpoint is intact, a resume restores the other from it.
    is_latest_intact = _load_if_intact(job.folder / LATEST) is not None
    is_previous_intact = _load_if_intact(job.folder / PREVIOUS) is not None
    return is_latest_intact == is_previous_intact


def _load_if_intact(path: Path) -> Checkpoint | None:
    try:
        state = upgrade_checkpoint(_read(path))
        history = [json.loads(line) for line in state.pop("metrics").splitlines()]
        files = state.pop("client_files")
        folder = path.parent / CLIENTS
        loaded = {name: _read(folder / name, mmap=True)["clients"] for name in set(files.values())}
        state["clients"] |= {client: loaded[name][client] for client, name in files.items()}
    except _DAMAGE:
        return None
    return Checkpoint(state, history, files)


def has_same_frozen_weights(folder: Path, record: Record, experiment: Experiment) -> bool:
    """Return whether the experiment's frozen weights equal those of the run in `folder`.

    If the fingerprints differ, the weights are compared with model.pt within a tolerance, since
    another CPU may round the same random numbers differently.
    """
    if record["frozen"] == experiment.frozen_fingerprint:
        return True
    if not is_intact_archive(folder / MODEL):
        return record["frozen"] == UNKNOWN
    saved = torch.load(folder / MODEL, "cpu", weights_only=True)
    return all(
        saved[name].shape == weights.shape and saved[name].to(weights).allclose(weights, 1e-5, 1e-7)
        for name, weights in experiment.network.frozen.items()
        if name in saved
    )


def _group_into_files(state: State, clients: Iterable[int]) -> Iterator[list[int]]:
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
    if not is_intact_archive(path):
        raise ValueError
    return check_format(torch.load(path, "cpu", weights_only=True, mmap=mmap), path)


def _write(path: Path, content: Any, previous: Path | None = None) -> None:
    def dump(file: IO[bytes]) -> None:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # On a full disk, torch's error hides the system's.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise

    write_atomically(path, dump, previous)
