"""Downloads files into the cache. An interrupted download is resumed, even by a later run."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from fedrun.data.io import cache
from fedrun.errors import UsageError
from fedrun.support import console

TIMEOUT_S, BACKOFF_S = 30.0, 1.0
_MAX_ATTEMPTS = 4  # A download fails after this many attempts in a row that bring no new bytes.


@dataclass(frozen=True)
class Remote:
    url: str
    checksum: str  # "algorithm:digest"

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def matches_file(self, path: Path) -> bool:
        algorithm, _, expected = self.checksum.partition(":")
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return hashlib.file_digest(file, algorithm).hexdigest() == expected


def download(remote: Remote, subfolder: str) -> Path:
    """Return the file's path in the cache. Download and verify it unless a valid copy is there."""
    path = cache.cache_folder() / subfolder / remote.name
    if remote.matches_file(path):
        return path  # No lock is taken here, so that a read-only cache works.
    partial = path.with_name(f"{path.name}.partial")
    try:
        with cache.lock(path):
            if not remote.matches_file(path):  # Another process may have been quicker.
                _fetch(remote, partial)
                if not remote.matches_file(partial):
                    partial.unlink()
                    raise OSError("what arrived has the wrong checksum")
                partial.replace(path)
    except OSError as error:
        raise UsageError(
            f"Could not download {remote.name}: {_describe_error(error)}.\nTry again, or fetch "
            f"{remote.url} yourself and save it as {path}.\ndata.path= reads a copy that you have, "
            "and FEDRUN_DATA moves the cache."
        ) from None
    return path


def _fetch(remote: Remote, partial: Path) -> None:
    """Download into `partial`. urllib3 retries failed requests; this loop resumes broken ones."""
    import requests
    from urllib3 import Retry

    busy_statuses = (429, 500, 502, 503, 504)
    retry = Retry(_MAX_ATTEMPTS - 1, backoff_factor=BACKOFF_S, status_forcelist=busy_statuses)
    with requests.Session() as session, partial.open("ab") as file:
        session.mount(remote.url, requests.adapters.HTTPAdapter(max_retries=retry))
        largest_size = file.tell()
        failures = 0
        while True:
            headers = {"Accept-Encoding": "identity", "Range": f"bytes={file.tell()}-"}
            response = session.get(remote.url, headers=headers, stream=True, timeout=TIMEOUT_S)
            with response:
                if response.status_code == 416:  # The file is already complete.
                    return
                response.raise_for_status()
                if response.status_code != 206:  # The server sends the whole file again.
                    file.truncate(file.seek(0))
                try:
                    return _write_body(response, file)
                except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
                    failures = 0 if file.tell() > largest_size else failures + 1
                    largest_size = max(largest_size, file.tell())
                    if failures == _MAX_ATTEMPTS:
                        raise


def _write_body(response: Any, file: IO[bytes]) -> None:
    remaining = int(response.headers.get("content-length", 0))
    size = console.size(file.tell() + remaining) if remaining else "size unknown"
    done = f", {console.size(file.tell())} of it already here" if file.tell() else ""
    console.say(f"downloading {response.url} ({size}{done})")
    with console.progress("MB", (file.tell() + remaining) // 10**6, file.tell() // 10**6) as show:
        for block in response.iter_content(2**16):
            file.write(block)
            show(file.tell() // 10**6, "")


def _describe_error(error: OSError) -> str:
    from requests import exceptions

    if isinstance(error, exceptions.SSLError):
        return f"the secure connection failed ({error})"
    lost = exceptions.ConnectionError | exceptions.Timeout | exceptions.ChunkedEncodingError
    return "there is no connection, or it stalled" if isinstance(error, lost) else str(error)
