"""Downloading into the cache. A broken transfer goes on where it stopped, in a later run too."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from fedrun.data.io import cache
from fedrun.errors import UsageError
from fedrun.support import console

TIMEOUT_S, BACKOFF_S = 30.0, 1.0
_TRIES = 4  # in a row that bring nothing


@dataclass(frozen=True)
class Remote:
    url: str
    checksum: str  # "algorithm:digest"

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def is_at(self, path: Path) -> bool:
        algorithm, _, expected = self.checksum.partition(":")
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return hashlib.file_digest(file, algorithm).hexdigest() == expected


def download(remote: Remote, subfolder: str) -> Path:
    """The verified file in the cache. A failed attempt leaves nothing under its name."""
    path = cache.cache_folder() / subfolder / remote.name
    if remote.is_at(path):
        return path  # without the lock, which a read-only cache could not give
    partial = path.with_name(f"{path.name}.partial")
    try:
        with cache.lock(path):
            if not remote.is_at(path):  # Another process may have been quicker.
                _fetch(remote, partial)
                if not remote.is_at(partial):
                    partial.unlink()
                    raise OSError("what arrived has the wrong checksum")
                partial.replace(path)
    except OSError as error:
        raise UsageError(
            f"Could not download {remote.name}: {_cause(error)}.\nTry again, or fetch {remote.url} "
            f"yourself and save it as {path}.\ndata.path= reads a copy that you have, and "
            "FEDRUN_DATA moves the cache."
        ) from None
    return path


def _fetch(remote: Remote, partial: Path) -> None:
    """urllib3 retries a request that gets no answer. An answer that breaks off is resumed here."""
    import requests
    from urllib3 import Retry

    retry = Retry(_TRIES - 1, backoff_factor=BACKOFF_S, status_forcelist=(429, 500, 502, 503, 504))
    with requests.Session() as session, partial.open("ab") as file:
        session.mount(remote.url, requests.adapters.HTTPAdapter(max_retries=retry))
        most, fruitless = file.tell(), 0
        while True:
            headers = {"Accept-Encoding": "identity", "Range": f"bytes={file.tell()}-"}
            with session.get(remote.url, headers=headers, stream=True, timeout=TIMEOUT_S) as answer:
                if answer.status_code == 416:  # Nothing is left.
                    return
                answer.raise_for_status()
                if answer.status_code != 206:  # The server sends all of it again.
                    file.truncate(file.seek(0))
                try:
                    return _append(answer, file)
                except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
                    fruitless, most = (
                        0 if file.tell() > most else fruitless + 1,
                        max(most, file.tell()),
                    )
                    if fruitless == _TRIES:
                        raise


def _append(answer: Any, file: IO[bytes]) -> None:
    left = int(answer.headers.get("content-length", 0))
    size = console.size(file.tell() + left) if left else "size unknown"
    done = f", {console.size(file.tell())} of it already here" if file.tell() else ""
    console.say(f"downloading {answer.url} ({size}{done})")
    with console.progress("MB", (file.tell() + left) // 10**6, file.tell() // 10**6) as show:
        for block in answer.iter_content(2**16):
            file.write(block)
            show(file.tell() // 10**6, "")


def _cause(error: OSError) -> str:
    from requests import exceptions

    if isinstance(error, exceptions.SSLError):
        return f"the secure connection failed ({error})"
    lost = exceptions.ConnectionError | exceptions.Timeout | exceptions.ChunkedEncodingError
    return "there is no connection, or it stalled" if isinstance(error, lost) else str(error)
