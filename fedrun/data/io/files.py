"""Finds and unpacks data files. The user's files are never changed."""

import bz2
import gzip
import lzma
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fedrun.config.schema import Data
from fedrun.data.io import cache
from fedrun.data.io.download import Remote, download
from fedrun.errors import UsageError, did_you_mean
from fedrun.support import console

MemberReader = Callable[[str, IO[bytes]], object]  # It gets an archive member's name and file.
MAX_BYTES = 1e9  # the largest unpacked size of a file that is parsed in memory
_COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def existing_data_path(config: Data) -> Path:
    if config.path is None:
        raise UsageError(f"data={config.name} needs data.path=, the file or folder to read.")
    return existing_path(config.path, "data.path")


def existing_path(name: str, setting: str) -> Path:
    path = Path(name)
    if not path.exists():
        siblings = [other.name for other in path.parent.glob("*")]
        raise UsageError(f"{setting}={path} does not exist.{did_you_mean(path.name, siblings)}")
    return path


def short_names(paths: Sequence[Path]) -> list[str]:
    """Return a short, distinct name for each file: its stem, or else its relative path."""
    stems = [uncompressed_name(path).stem for path in paths]
    if len(set(stems)) == len(paths):
        return stems
    root = os.path.commonpath(paths)
    have_same_name = len({path.name for path in paths}) == 1
    return [str((path.parent if have_same_name else path).relative_to(root)) for path in paths]


def read_decompressed(path: Path) -> tuple[Path, bytes]:
    """Return a file's name and bytes. For a compressed file, return those of the file inside."""
    advice = "Keep fewer rows or columns, or use data=arrays."
    check_file_size(path, MAX_BYTES, advice)
    name, suffix = uncompressed_name(path), path.suffix.lower()
    with reading(path, "a file", zipfile.BadZipFile, zlib.error, lzma.LZMAError, RuntimeError):
        if suffix != ".zip":
            file = _COMPRESSED.get(suffix, open)(path, "rb")
        else:
            members = map(Path, zipfile.ZipFile(path).namelist())
            names = [member for member in members if member.suffix and not is_hidden(member)]
            if len(names) != 1:
                raise ValueError(f"it holds {len(names)} files. Unpack it, and name the data")
            name = names[0]
            file = zipfile.Path(path, name.as_posix()).open("rb")
        with file:
            content = file.read(int(MAX_BYTES) + 1)
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path} unpacks to over the limit of {console.size(MAX_BYTES)}. {advice}")
    return name, content


def uncompressed_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path


def find(root: Path, name: str) -> Path | None:
    if root.is_file():
        return root if root.name == name else None
    matches = (path for depth in range(3) for path in sorted(root.glob("*/" * depth + name)))
    return next((path for path in matches if path.is_file()), None)


def is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "__MACOSX")) or path.name in ("Thumbs.db", "desktop.ini")


def check_file_size(path: Path, limit: float, advice: str) -> None:
    if path.stat().st_size > limit:
        size = console.size(path.stat().st_size)
        raise UsageError(f"{path} holds {size}, and the limit is {console.size(limit)}. {advice}")


@contextmanager
def reading(path: Path, form: str, *errors: type[BaseException]) -> Iterator[None]:
    """Turn an error from reading a file into a `UsageError` that names the file and its `form`."""
    errors += (OSError, EOFError, ValueError)
    try:
        yield
    except errors as error:
        raise UsageError(f"{path} cannot be read as {form}: {error}") from None


def for_each_member(
    archive: Path, names: Sequence[str], use: MemberReader, optional: Sequence[str] = ()
) -> None:
    """Call `use` on the tar's regular files with these base names. Their paths are never used."""
    remaining = {*names, *optional}
    errors = tarfile.TarError, zlib.error, lzma.LZMAError
    # tarfile's stream mode would stop after the first block that a parallel compressor wrote.
    with reading(archive, "a tar archive", *errors), tarfile.open(archive) as tar:
        for member in tar:
            name = member.name.rpartition("/")[2]
            if member.isfile() and name in remaining and (file := tar.extractfile(member)):
                remaining.remove(name)
                use(name, file)
    if missing := remaining & set(names):
        raise UsageError(f"{archive} lacks {', '.join(sorted(missing))}.")


def unpack_archive(
    config: Data, remote: Remote, names: Sequence[str], optional: Sequence[str] = ()
) -> list[Path]:
    """Return the paths of an archive's files. Find them in data.path, or else download them.

    Any `optional` files are unpacked as well, because reading the archive again may take an hour.
    """
    archive = None
    if config.path is not None:
        source = existing_data_path(config)
        root = source.parent if source.is_file() else source
        already_unpacked = [path for name in names if (path := find(root, name))]
        if len(already_unpacked) == len(names) and source.name != remote.name:
            return already_unpacked
        archive = find(root, remote.name) or (source if ".tar" in source.suffixes else None)
        if archive is None:
            expected = f"neither {', '.join(names)} nor {remote.name}"
            hint = " For an .npz file, use data=arrays." if source.suffix == ".npz" else ""
            raise UsageError(f"data.path={config.path}: {root} holds {expected}.{hint}")

    members = [*names, *(name for name in optional if name not in names)]
    key = [cache.hash_files([archive]) if archive else remote.url, members]
    folder = cache.entry_folder("unpacked", key, [archive] if archive else [])
    paths = [folder / name for name in names]
    if not all(path.is_file() for path in paths):
        archive = archive or download(remote, config.name)
        with reading(archive, f"an archive to unpack in {folder}"), cache.staging(folder) as staged:

            def save(name: str, member: IO[bytes]) -> None:
                console.say(f"unpacking {name}")
                with (staged / name).open("wb") as file:
                    shutil.copyfileobj(member, file, 2**20)

            if not all(path.is_file() for path in paths):  # Another process may have been quicker.
                for_each_member(archive, names, save, optional)
    return paths
