"""A slow parse happens once: its result is kept under its input's content and memory-mapped."""

import hashlib
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from scipy import sparse

from fedrun.support import console

_VERSION = 3  # Raise it when any parser's result changes.
_CSR_PARTS = ("data", "indices", "indptr")
_PRIVATE = "-private"  # ends the name of an entry that only its owner may read


def cache_folder() -> Path:
    if chosen := os.environ.get("FEDRUN_DATA"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedrun"


def fingerprint(*parts: Any) -> str:
    """A digest of arrays and plain values."""
    digest = hashlib.sha256()
    for part in parts:
        arrays = [getattr(part, name) for name in _CSR_PARTS] if sparse.issparse(part) else [part]
        for array in arrays:
            if isinstance(array, np.ndarray):
                digest.update(f"{array.dtype}{array.shape}".encode())
                digest.update(np.ascontiguousarray(array).data)
            else:
                digest.update(json.dumps(array).encode())
    return digest.hexdigest()[:20]


def content(files: Sequence[Path]) -> str:
    """A digest of the files' bytes. Large inputs are read again only after they change."""

    def read() -> dict[str, Any]:
        digests = []
        for path in console.track(files, "checking files", len(files)):
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        return {"digest": fingerprint(digests)}

    stats = [path.stat() for path in files]
    if len(files) < 1000 and sum(status.st_size for status in stats) < 1e8:
        return str(read()["digest"])
    stamps = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]
    return str(cached("digest", [[*map(str, files)], stamps], read, files)["digest"])


def cached(
    kind: str,
    key: Any,
    build: Callable[[], dict[str, Any]],
    sources: Sequence[Path] | None = None,
    in_turn: bool = False,
) -> dict[str, Any]:
    """The result of `build`: arrays, CSR arrays and plain values by name.

    `sources` are the files that it is made from, as for `entry`.
    If `in_turn`, other processes wait for this one's result and do not build it too.
    """
    folder = entry(kind, key, sources)
    with suppress(OSError, ValueError, EOFError):  # absent or damaged
        return _load(folder)
    if in_turn:
        with ExitStack() as turn:
            with suppress(OSError):  # The cache cannot be written, which is reported below.
                turn.enter_context(lock(folder.with_suffix(".turn")))
            return cached(kind, key, build, sources)
    values = build()
    try:
        with staging(folder) as staged:
            with suppress(OSError, ValueError, EOFError):  # another process was quicker
                return _load(folder)
            _store(values, staged)
        return _load(folder)
    except OSError as error:
        console.notify(f"Cannot cache in {cache_folder()} ({error}). Set FEDRUN_DATA to move it.")
        return values


def entry(kind: str, key: Any, sources: Sequence[Path] | None = None) -> Path:
    """The folder for a result. It is private, unless anyone may read the files in `sources`."""
    folder = cache_folder() / "prepared"
    if sources is not None and _are_public(sources):
        return folder / f"{kind}-{fingerprint(_VERSION, key)}"
    return folder / f"{kind}-{fingerprint(_VERSION, key, os.getuid())}{_PRIVATE}"


def _are_public(files: Sequence[Path]) -> bool:
    """Whether everyone who can reach the cache can read these files."""
    parents = {(path.resolve() if path.is_symlink() else path).parent for path in files}
    # Not the folders above the cache, since they guard a copy as they guard the files.
    folders = {folder for parent in parents for folder in _and_above(parent)}
    folders -= _and_above(cache_folder())
    return all(path.stat().st_mode & stat.S_IROTH for path in files) and all(
        folder.stat().st_mode & stat.S_IXOTH for folder in folders
    )


def _and_above(folder: Path) -> set[Path]:
    return {folder.resolve(), *folder.resolve().parents}


def lock(path: Path) -> FileLock:
    """For making `path`. Anyone who shares the cache may take it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    umask = os.umask(0o022)
    os.umask(umask)
    return FileLock(f"{path}.lock", mode=0o666 & ~umask)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Under a lock, yields an empty folder. If it gets filled, it takes `folder`'s place."""
    staged = folder.with_suffix(".partial")
    with lock(folder):
        shutil.rmtree(staged, ignore_errors=True)
        is_private = folder.name.endswith(_PRIVATE)
        staged.mkdir(0o700 if is_private else 0o777)
        try:
            yield staged
            if is_private:
                for path in staged.iterdir():
                    path.chmod(0o600)
            if any(staged.iterdir()):
                shutil.rmtree(folder, ignore_errors=True)
                staged.rename(folder)
        finally:
            shutil.rmtree(staged, ignore_errors=True)


def _store(values: dict[str, Any], folder: Path) -> None:
    index: dict[str, Any] = {"plain": {}, "dense": [], "sparse": {}}
    for name, value in values.items():
        if sparse.issparse(value):
            index["sparse"][name] = value.shape
            for part in _CSR_PARTS:
                np.save(folder / f"{name}.{part}.npy", getattr(value, part))
        elif isinstance(value, np.ndarray):
            index["dense"].append(name)
            np.save(folder / f"{name}.npy", value)
        else:
            index["plain"][name] = value
    (folder / "index.json").write_text(json.dumps(index))


def _load(folder: Path) -> dict[str, Any]:
    def array(name: str) -> np.ndarray:
        return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="c"))

    index = json.loads((folder / "index.json").read_text())
    values = index["plain"] | {name: array(name) for name in index["dense"]}
    for name, shape in index["sparse"].items():
        parts = tuple(array(f"{name}.{part}") for part in _CSR_PARTS)
        values[name] = sparse.csr_array(parts, shape=tuple(shape))
    return values
