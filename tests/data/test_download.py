"""Downloads, against a mock on loopback."""

import bz2
import gzip
import hashlib
import io
import os
import pickle
import socket
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import requests
from support import data_of, exit_status, refused, small_cifar, start

from fedrun.config.schema import Data
from fedrun.data.io import cache, download, files
from fedrun.data.readers import cifar
from fedrun.errors import UsageError
from fedrun.support import console

PIXELS = np.random.default_rng(0).integers(256, size=(600, 3, 32, 32), dtype=np.uint8)
BATCH = pickle.dumps(
    {"data": PIXELS.reshape(600, -1), "fine_labels": [n % 100 for n in range(600)]}
)


def tar_of(members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz", compresslevel=1) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return content.getvalue()


ARCHIVE = tar_of({"cifar-100-python/train": BATCH, "cifar-100-python/test": BATCH})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        fault = self.server.faults.pop(0) if self.server.faults else None
        first = int(self.headers["Range"][6:-1]) if self.server.has_ranges else 0
        self.server.requests.append(first)
        body = b"<html>Please log in</html>" if fault == "html" else ARCHIVE[first:]
        self.send_response({"missing": 404, "busy": 503}.get(fault, 206 if first else 200))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(
            body[: {None: len(body), "late cut": int(0.83 * len(body))}.get(fault, 100)]
        )
        if fault == "stall":
            self.server.over.wait(20)

    def log_message(self, *_):
        pass


def point_at(monkeypatch, port):
    url = f"http://127.0.0.1:{port}/cifar-100-python.tar.gz"
    monkeypatch.setattr(download, "BACKOFF_S", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setitem(
        cifar.ARCHIVES, 100, download.Remote(url, f"md5:{hashlib.md5(ARCHIVE).hexdigest()}")
    )
    monkeypatch.setitem(
        cifar.BATCHES, 100, dict.fromkeys(["train", "test"], hashlib.md5(BATCH).hexdigest())
    )


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.faults, mock.requests, mock.over = [], [], threading.Event()
        mock.has_ranges = True
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        point_at(monkeypatch, mock.server_port)
        yield mock
        mock.over.set()
        mock.shutdown()


@pytest.mark.parametrize("fault", ["cut", "stall", "html", "missing", "busy"])
def test_a_download_that_keeps_failing_leaves_no_file_and_the_next_try_heals(
    server, fault, capsys, monkeypatch
):
    server.faults += [fault] * 9
    with monkeypatch.context() as patch:
        patch.setattr(download, "TIMEOUT_S", 0.2)
        assert "Could not download" in refused("data=cifar100", capsys)
    assert not Path("cache/cifar100/cifar-100-python.tar.gz").exists()
    server.faults.clear()
    np.testing.assert_array_equal(data_of("data=cifar100").train.x, PIXELS.transpose(0, 2, 3, 1))


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_cut_download_goes_on_by_itself_into_a_file_that_others_can_read(
    server, has_ranges, capsys
):
    server.faults, server.has_ranges = ["busy", "late cut"], has_ranges
    before = os.umask(0o002)
    try:
        path = download.download(cifar.ARCHIVES[100], "cifar100")
    finally:
        os.umask(before)
    assert path.read_bytes() == ARCHIVE
    assert (server.requests[-1] > 0.8 * len(ARCHIVE)) == has_ranges
    assert f"({console.size(len(ARCHIVE))})" in capsys.readouterr().out
    assert {file.stat().st_mode & 0o777 for file in path.parent.iterdir()} == {0o664}


def test_offline_the_message_names_the_file_its_address_and_its_place(monkeypatch, capsys):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        point_at(monkeypatch, unanswered.getsockname()[1])
        message = refused("data=cifar100", capsys)
    assert cifar.ARCHIVES[100].url in message
    assert str(Path("cache/cifar100/cifar-100-python.tar.gz").resolve()) in message


@pytest.mark.parametrize("kind", [requests.exceptions.SSLError, requests.exceptions.InvalidSchema])
def test_a_bad_certificate_or_proxy_is_not_blamed_on_the_file_or_the_line(kind, monkeypatch):
    def get(*_, **__):
        raise kind("the real cause")

    monkeypatch.setattr(requests.Session, "get", get)
    with pytest.raises(UsageError, match="the real cause"):
        download.download(download.Remote("http://127.0.0.1/file", "md5:0"), "mock")


def test_two_at_once_download_once_and_a_damaged_file_is_fetched_again(server):
    with ThreadPoolExecutor(2) as pool:
        paths = list(
            pool.map(lambda _: download.download(cifar.ARCHIVES[100], "cifar100"), range(2))
        )
    assert len(server.requests) == 1
    paths[0].write_bytes(b"damaged")
    assert download.download(cifar.ARCHIVES[100], "cifar100").read_bytes() == ARCHIVE


@pytest.mark.slow
def test_two_processes_fill_an_empty_cache():
    line = f"{small_cifar(300)} model=lr rounds=0"
    assert [exit_status(process) for process in [start(line), start(line)]] == [0, 0]
    assert len([path for path in Path("cache/prepared").iterdir() if path.is_dir()]) == 1


def test_a_cache_that_cannot_be_written_still_serves_and_still_parses(server, monkeypatch, capsys):
    data_of("data=cifar100")

    def read_only(*_, **__):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(cache, "FileLock", read_only)
    assert len(data_of("data=cifar100").train) == 600 and not capsys.readouterr().err
    assert len(data_of(small_cifar()).train) == 40
    assert "FEDRUN_DATA" in capsys.readouterr().err


def test_a_parse_is_kept_and_a_damaged_one_is_made_again():
    builds = []

    def build():
        builds.append(1)
        return {"x": np.arange(999), "n": [1]}

    def read():
        return cache.cached("kind", "key", build)

    read()
    assert read()["n"] == [1] and len(builds) == 1
    path = cache.entry_folder("kind", "key") / "x.npy"
    path.write_bytes(path.read_bytes()[:500])
    assert read()["x"].sum() == 498_501 and len(builds) == 2


def test_loose_batches_are_read_but_an_unknown_pickle_is_never_opened(server):
    Path("root/cifar-100-python").mkdir(parents=True)
    for name in ("train", "test"):
        Path("root/cifar-100-python", name).write_bytes(BATCH)
    assert len(data_of("data=cifar100 data.path=root").train) == 600
    Path("root/cifar-100-python/test").write_bytes(b"cos\nmkdir\n(S'opened'\ntR.")
    with pytest.raises(UsageError, match="not the original"):
        data_of("data=cifar100 data.path=root")
    assert not Path("opened").exists() and not server.requests


def test_an_archive_from_a_parallel_compressor_is_read_whole():
    plain, found = gzip.decompress(tar_of({"a": BATCH[:9000]})), {}
    Path("a.tar.bz2").write_bytes(bz2.compress(plain[:5000]) + bz2.compress(plain[5000:]))
    files.for_each_member(Path("a.tar.bz2"), ["a"], lambda name, f: found.update({name: f.read()}))
    assert found == {"a": BATCH[:9000]}


def test_stack_overflow_is_unpacked_once_with_or_without_its_validation_split(capsys):
    names = [f"stackoverflow_{part}.h5" for part in ("train", "test", "held_out")]
    Path("so.tar.gz").write_bytes(tar_of(dict.fromkeys(names, b"x")))
    config, remote = Data(path="so.tar.gz"), download.Remote("so.tar.bz2", "")
    for wanted in (names[:2], names):
        assert [path.name for path in files.unpack_archive(config, remote, wanted, names)] == wanted
    assert capsys.readouterr().out.count("unpacking") == 3
