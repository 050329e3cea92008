"""Write files so that they survive a kill or a full disk, check them, and lock folders."""

import json
import os
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from fedrun.errors import UsageError

FORMAT = 2  # the version of the stored files; migrations.py upgrades earlier ones


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a system error inside the block into a message that names `path`."""
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is intact. "
            "Free some space or allow writing there, then run the same command again."
        ) from None


def write_atomically(
    path: Path, content: str | Callable[[IO[bytes]], object], previous: Path | None = None
) -> None:
    """Replace the file completely or not at all. The old file moves to `previous`, if given."""
    staged = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            with staged.open("wb") as file:
                with suppress(OSError):  # A file that its owner has made private stays so.
                    shutil.copymode(path, staged)
                if isinstance(content, str):
                    file.write(content.encode())
                else:
                    content(file)
                file.flush()
                os.fsync(file.fileno())
            if previous and path.exists():
                path.replace(previous)
            staged.replace(path)
        finally:
            with suppress(OSError):
                staged.unlink()
        folder = os.open(path.parent, os.O_RDONLY)
        with suppress(OSError):  # Some network file systems cannot sync a folder.
            os.fsync(folder)
        os.close(folder)


def write_json(path: Path, values: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"format": FORMAT, **values}, indent=1) + "\n")


def read_json(path: Path, advice: str = "Restore it from a copy.") -> dict[str, Any]:
    try:
        return check_format(json.loads(path.read_bytes()), path)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged or missing ({error}). {advice}") from None


def is_intact_archive(path: Path) -> bool:
    """Return whether a zip file's checksums are right. `torch.load` does not verify them."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError):
        return False


def check_format(values: dict[str, Any], path: Path) -> dict[str, Any]:
    if values["format"] > FORMAT:
        raise UsageError(
            f"{path} has format {values['format']}, and this fedrun reads up to {FORMAT}. "
            "Upgrade fedrun."
        )
    return values


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create and lock a folder. The system frees the lock if this process dies.

    A folder that is still empty at the end is removed, so that a refused run leaves nothing.
    """
    lock = FileLock(folder / ".lock", timeout=0)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise UsageError(
                f"Another process is writing to {folder}. Wait for it, or choose another name. "
                "On a file system without locks, a killed run leaves its lock behind: if nothing "
                f"is running there, on any machine, delete {folder / '.lock'}."
            ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            if all(path.name == ".lock" for path in folder.iterdir()):
                (folder / ".lock").unlink(missing_ok=True)
                folder.rmdir()
        lock.release()
