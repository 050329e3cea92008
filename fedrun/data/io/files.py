"""Finding and unpacking data files. The user's own files are only ever read."""

import bz2
import glob
import gzip
import lzma
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fedrun.config.schema import Data
from fedrun.data.io import cache
from fedrun.data.io.download import Remote, download
from fedrun.errors import UsageError, nearest
from fedrun.support import console

MOST_BYTES = 1e9  # of one file that is parsed, once it is unpacked
_COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_NOTES = re.compile(r"(?i)(readme|licen[cs]e|~\$).*")


def given_path(config: Data) -> Path:
    if config.path is None:
        raise UsageError(f"data={config.name} needs data.path=, the file or folder to read.")
    path = Path(config.path)
    if not path.exists():
        siblings = [other.name for other in path.parent.glob("*")]
        raise UsageError(f"data.path={path} does not exist.{nearest(path.name, siblings)}")
    return path


def given_files(config: Data, suffixes: Collection[str] = ()) -> tuple[list[Path], list[str]]:
    """The file, a folder's files with these suffixes, or a glob's matches; and warnings."""
    if config.path and not Path(config.path).exists() and glob.has_magic(config.path):
        listed, suffixes = sorted(map(Path, glob.glob(config.path, recursive=True))), ()  # noqa: PTH207
    elif (path := given_path(config)).is_dir():
        listed = sorted(path.iterdir())
    else:
        return [path], []

    def is_data(path: Path) -> bool:
        is_known = not suffixes or _inner(path).suffix.lower() in {*suffixes, ".zip"}
        return path.is_file() and is_known and not _NOTES.fullmatch(path.name)

    paths = [path for path in listed if not is_hidden(path) and is_data(path)]
    if not paths:
        raise UsageError(f"data.path={config.path} holds no file that data={config.name} reads.")
    warnings = []
    if skipped := sorted(own.name for own in set(listed) - set(paths) if not is_hidden(own)):
        warnings.append(f"{config.path}: skipped {', '.join(skipped[:10])}.")
    splits = [own.name for own in paths if re.search(r"(?i)(\b|_)(test|val(id)?)(\b|_)", own.name)]
    if splits:
        warnings.append(
            f"{config.path}: {splits[0]} is trained on like every other file, and is no held-out "
            "split. To leave it out, give a glob."
        )
    return paths, warnings


def names_of(paths: Sequence[Path]) -> list[str]:
    """Short names that tell the files apart."""
    stems = [_inner(path).stem for path in paths]
    if len(set(stems)) == len(paths):
        return stems
    root = os.path.commonpath(paths)
    is_by_folder = len({path.name for path in paths}) == 1
    return [str((path.parent if is_by_folder else path).relative_to(root)) for path in paths]


def unpacked_content(path: Path) -> tuple[Path, bytes]:
    """The file's name and bytes, from inside its compression if it has any."""
    advice = "Keep fewer rows or columns, or use data=arrays."
    refuse_above(path, MOST_BYTES, advice)
    name, suffix = _inner(path), path.suffix.lower()
    with reading(path, "a file", zipfile.BadZipFile, zlib.error, lzma.LZMAError, RuntimeError):
        if suffix == ".zip":
            members = map(Path, zipfile.ZipFile(path).namelist())
            names = [own for own in members if own.suffix and not is_hidden(own)]
            if len(names) != 1:
                raise ValueError(f"it holds {len(names)} files. Unpack it, and name the data")
            name = names[0]
        stored = zipfile.Path(path, name.as_posix()) if suffix == ".zip" else path
        with _COMPRESSED.get(suffix, type(stored).open)(stored, "rb") as file:
            content = file.read(int(MOST_BYTES) + 1)
    if len(content) > MOST_BYTES:
        raise UsageError(
            f"{path} unpacks to over the limit of {console.size(MOST_BYTES)}. {advice}"
        )
    return name, content


def _inner(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path


def find(root: Path, name: str) -> Path | None:
    """The file of that name at `root`, or up to two folders below it."""
    if root.is_file():
        return root if root.name == name else None
    matches = (path for depth in range(3) for path in sorted(root.glob("*/" * depth + name)))
    return next((path for path in matches if path.is_file()), None)


def is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "__MACOSX")) or path.name in ("Thumbs.db", "desktop.ini")


def refuse_above(path: Path, limit: float, advice: str) -> None:
    if (size := path.stat().st_size) > limit:
        raise UsageError(
            f"{path} holds {console.size(size)}, and the limit is {console.size(limit)}. {advice}"
        )


@contextmanager
def reading(path: Path, form: str, *errors: type[BaseException]) -> Iterator[None]:
    """Turn a library's complaint about a file into a message that names the file."""
    errors += (OSError, EOFError, ValueError)
    try:
        yield
    except errors as error:
        raise UsageError(f"{path} cannot be read as {form}: {error}") from None


def each_member(
    archive: Path,
    names: Sequence[str],
    use: Callable[[str, IO[bytes]], object],
    spare: Sequence[str] = (),
) -> None:
    """Stream the regular files with these base names. No path in the archive is ever followed."""
    missing = {*names, *spare}
    errors = tarfile.TarError, zlib.error, lzma.LZMAError
    # Not tarfile's stream mode, which stops after the first of a parallel compressor's blocks.
    with reading(archive, "a tar archive", *errors), tarfile.open(archive) as tar:
        for member in tar:
            name = member.name.rpartition("/")[2]
            if member.isfile() and name in missing and (file := tar.extractfile(member)):
                missing.remove(name)
                use(name, file)
    if missing := missing & set(names):
        raise UsageError(f"{archive} lacks {', '.join(sorted(missing))}.")


def unpacked(
    config: Data, remote: Remote, names: Sequence[str], spare: Sequence[str] = ()
) -> list[Path]:
    """An archive's members: from data.path, loose or still packed, or else downloaded.

    Those `spare` ones that it holds are unpacked too, since a second pass may take an hour.
    """
    archive = None
    if config.path is not None:
        given = given_path(config)
        root = given.parent if given.is_file() else given
        is_archive = given.name == remote.name
        loose = [path for name in names if (path := find(root, name))]
        if len(loose) == len(names) and not is_archive:
            return loose
        archive = find(root, remote.name) or (given if ".tar" in given.suffixes else None)
        if archive is None:
            wanted = f"neither {', '.join(names)} nor {remote.name}"
            hint = " For an .npz file, use data=arrays." * (given.suffix == ".npz")
            raise UsageError(f"data.path={config.path}: {root} holds {wanted}.{hint}")

    members = [*names, *(name for name in spare if name not in names)]
    key = [cache.content([archive]) if archive else remote.url, members]
    folder = cache.entry("unpacked", key, [archive] if archive else [])
    paths = [folder / name for name in names]
    if not all(path.is_file() for path in paths):
        archive = archive or download(remote, config.name)
        with reading(archive, f"an archive to unpack in {folder}"), cache.staging(folder) as staged:

            def save(name: str, member: IO[bytes]) -> None:
                console.say(f"unpacking {name}")
                with (staged / name).open("wb") as file:
                    shutil.copyfileobj(member, file, 2**20)

            if not all(path.is_file() for path in paths):  # another process may have been quicker
                each_member(archive, names, save, spare)
    return paths
