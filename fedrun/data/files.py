"""Finding and unpacking data files. The user's own files are only ever read."""

import lzma
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from fedrun.config.schema import Data
from fedrun.data import cache
from fedrun.data.download import Remote, download
from fedrun.errors import UsageError, nearest
from fedrun.support import console


def given_path(config: Data) -> Path:
    if config.path is None:
        raise UsageError(f"data={config.name} needs data.path=, the file or folder to read.")
    path = Path(config.path)
    if not path.exists():
        siblings = [other.name for other in path.parent.glob("*")]
        raise UsageError(f"data.path={path} does not exist.{nearest(path.name, siblings)}")
    return path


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
            raise UsageError(f"data.path={config.path}: {root} holds {wanted}.")

    members = [*names, *(name for name in spare if name not in names)]
    folder = cache.entry("unpacked", [cache.content([archive]) if archive else remote.url, members])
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
