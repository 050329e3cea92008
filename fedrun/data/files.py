"""Finding, downloading and unpacking data files. The user's own files are only ever read."""

import lzma
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from filelock import FileLock

from fedrun.config.schema import Data
from fedrun.data import cache
from fedrun.errors import UsageError, nearest
from fedrun.support import console

TIMEOUT_S = 30.0


@dataclass(frozen=True)
class Remote:
    url: str
    checksum: str  # "algorithm:digest"

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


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


def download(remote: Remote, subfolder: str) -> Path:
    """The verified file in the cache. A failed attempt leaves nothing under its name."""
    import pooch

    path = cache.cache_folder() / subfolder / remote.name
    algorithm, _, expected = remote.checksum.partition(":")
    if path.is_file() and pooch.file_hash(str(path), algorithm) == expected:
        return path  # without the lock, which a read-only cache could not give
    pooch.get_logger().setLevel("WARNING")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            pooch.retrieve(remote.url, remote.checksum, path.name, path.parent, downloader=_stream)
    except (OSError, ValueError) as error:
        import requests

        cause = str(error)
        if not isinstance(error, OSError):  # Some of requests' errors are ValueErrors too.
            cause = "what arrived has the wrong checksum"
        elif isinstance(error, requests.exceptions.SSLError):
            cause = f"the secure connection failed ({error})"
        elif isinstance(error, requests.ConnectionError | requests.Timeout):
            cause = "there is no connection, or it stalled"
        raise UsageError(
            f"Could not download {remote.name}: {cause}.\nTry again, or fetch {remote.url} "
            f"yourself and save it as {path}.\ndata.path= reads a copy that you have, and "
            "FEDRUN_DATA moves the cache."
        ) from None
    return path


def _stream(url: str, target: str, _pooch: object) -> None:
    import requests

    console.say(f"downloading {url}")
    with requests.get(url, stream=True, timeout=TIMEOUT_S) as response:
        response.raise_for_status()
        total = int(response.headers.get("content-length", 0)) // 10**6
        with Path(target).open("wb") as file, console.progress("MB", total) as show:
            for block in response.iter_content(2**20):
                file.write(block)
                show(file.tell() // 10**6, "")


def each_member(
    archive: Path, names: Sequence[str], use: Callable[[str, IO[bytes]], object]
) -> None:
    """Stream the regular files with these base names. No path in the archive is ever followed."""
    missing = set(names)
    errors = tarfile.TarError, zlib.error, lzma.LZMAError
    # Not tarfile's stream mode, which stops after the first of a parallel compressor's blocks.
    with reading(archive, "a tar archive", *errors), tarfile.open(archive) as tar:
        for member in tar:
            name = member.name.rpartition("/")[2]
            if member.isfile() and name in missing and (file := tar.extractfile(member)):
                missing.remove(name)
                use(name, file)
    if missing:
        raise UsageError(f"{archive} lacks {', '.join(sorted(missing))}.")


def unpacked(config: Data, remote: Remote, names: Sequence[str]) -> list[Path]:
    """An archive's members: from data.path, loose or still packed, or else downloaded."""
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

    folder = cache.entry("unpacked", [cache.content([archive]) if archive else remote.url, names])
    paths = [folder / name for name in names]
    if not all(path.is_file() for path in paths):
        archive = archive or download(remote, config.name)
        with reading(archive, f"an archive to unpack in {folder}"), cache.staging(folder) as staged:

            def save(name: str, member: IO[bytes]) -> None:
                console.say(f"unpacking {name}")
                with (staged / name).open("wb") as file:
                    shutil.copyfileobj(member, file, 2**20)

            if not all(path.is_file() for path in paths):  # another process may have been quicker
                each_member(archive, names, save)
    return paths
