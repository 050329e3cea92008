"""Caches the results of slow parsing on disk, and loads them as memory-mapped arrays."""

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

_VERSION = 5  # Raise it when any parser's result changes.
_CSR_PARTS = ("data", "indices", "indptr")
_PRIVATE = "-private"  # the suffix of a cache entry that only its owner may read


def cache_folder() -> Path:
    if folder := os.environ.get("FEDRUN_DATA"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedrun"


def fingerprint(*parts: Any) -> str:
    """Return a short hash of NumPy arrays, CSR arrays and values that JSON can store."""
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


def hash_files(files: Sequence[Path]) -> str:
    """Return a hash of the files' bytes. Large inputs are hashed again only after they change."""

    def compute_hash() -> dict[str, Any]:
        digests = []
        for path in console.track(files, "checking files", len(files)):
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        return {"digest": fingerprint(digests)}

    stats = [path.stat() for path in files]
    if len(files) < 1000 and sum(status.st_size for status in stats) < 1e8:
        return str(compute_hash()["digest"])
    stamps = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]
    return str(cached("digest", [[*map(str, files)], stamps], compute_hash, files)["digest"])


def cached(
    kind: str,
    key: Any,
    build: Callable[[], dict[str, Any]],
    sources: Sequence[Path] | None = None,
    exclusive: bool = False,
) -> dict[str, Any]:
    """Load a dict of arrays and JSON values from the cache, or call `build` and cache its result.

    `sources` are the input files; other users can read the result only if they can read those.
    If `exclusive` is true, other processes wait for this process's result and do not build it too.
    """
    folder = entry_folder(kind, key, sources)
    with suppress(OSError, ValueError, EOFError):  # The entry may be absent or damaged.
        return _load(folder)
    if exclusive:
        with ExitStack() as stack:
            with suppress(OSError):  # The cache cannot be written, which is reported below.
                stack.enter_context(lock(folder.with_suffix(".turn")))
            return cached(kind, key, build, sources)
    values = build()
    try:
        with staging(folder) as staged:
            with suppress(OSError, ValueError, EOFError):  # Another process may have built it.
                return _load(folder)
            _store(values, staged)
        return _load(folder)
    except OSError as error:
        console.notify(f"Cannot cache in {cache_folder()} ({error}). Set FEDRUN_DATA to move it.")
        return values


def entry_folder(kind: str, key: Any, sources: Sequence[Path] | None = None) -> Path:
    """Return a cache entry's folder. It is private unless every user can read the `sources`."""
    folder = cache_folder() / "prepared"
    if sources is not None and _are_public(sources):
        return folder / f"{kind}-{fingerprint(_VERSION, key)}"
    return folder / f"{kind}-{fingerprint(_VERSION, key, os.getuid())}{_PRIVATE}"


def _are_public(files: Sequence[Path]) -> bool:
    """Return whether every user who can reach the cache can read these files."""
    parents = {(path.resolve() if path.is_symlink() else path).parent for path in files}
    folders = {folder for parent in parents for folder in _with_ancestors(parent)}
    folders -= _with_ancestors(cache_folder())  # These folders protect the cached copy as well.
    are_readable = all(path.stat().st_mode & stat.S_IROTH for path in files)
    return are_readable and all(folder.stat().st_mode & stat.S_IXOTH for folder in folders)


def _with_ancestors(folder: Path) -> set[Path]:
    return {folder.resolve(), *folder.resolve().parents}


def lock(path: Path) -> FileLock:
    """Return the lock to hold while creating `path`. Any user who shares the cache can take it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    umask = os.umask(0o022)  # The umask can only be read by setting it.
    os.umask(umask)
    return FileLock(f"{path}.lock", mode=0o666 & ~umask)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Lock `folder` and yield an empty folder, which replaces it if the block writes any file."""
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
    def load_array(name: str) -> np.ndarray:
        return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="c"))

    index = json.loads((folder / "index.json").read_text())
    values = index["plain"] | {name: load_array(name) for name in index["dense"]}
    for name, shape in index["sparse"].items():
        parts = tuple(load_array(f"{name}.{part}") for part in _CSR_PARTS)
        values[name] = sparse.csr_array(parts, shape=tuple(shape))
    return values
