"""Downloads, against a mock on loopback."""

import bz2
import gzip
import hashlib
import io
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

from fedrun.data import cache, files
from fedrun.data.readers import cifar
from fedrun.errors import UsageError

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
        self.server.requests += 1
        body = b"<html>Please log in</html>" if fault == "html" else ARCHIVE
        self.send_response(404 if fault == "missing" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:100] if fault else body)
        if fault == "stall":
            self.server.over.wait(20)

    def log_message(self, *_):
        pass


def point_at(monkeypatch, port):
    url = f"http://127.0.0.1:{port}/cifar-100-python.tar.gz"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setitem(
        cifar.ARCHIVES, 100, files.Remote(url, f"md5:{hashlib.md5(ARCHIVE).hexdigest()}")
    )
    monkeypatch.setitem(
        cifar.BATCHES, 100, dict.fromkeys(["train", "test"], hashlib.md5(BATCH).hexdigest())
    )


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.faults, mock.requests, mock.over = [], 0, threading.Event()
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        point_at(monkeypatch, mock.server_port)
        yield mock
        mock.over.set()
        mock.shutdown()


@pytest.mark.parametrize("fault", ["cut", "stall", "html", "missing"])
def test_a_failed_download_leaves_nothing_and_the_next_try_heals(
    server, fault, capsys, monkeypatch
):
    server.faults.append(fault)
    with monkeypatch.context() as patch:
        patch.setattr(files, "TIMEOUT_S", 0.5)
        assert "Could not download" in refused("data=cifar100", capsys)
    assert not [path for path in Path("cache/cifar100").iterdir() if path.suffix != ".lock"]
    np.testing.assert_array_equal(data_of("data=cifar100").train.x, PIXELS.transpose(0, 2, 3, 1))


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

    monkeypatch.setattr(requests, "get", get)
    with pytest.raises(UsageError, match="the real cause"):
        files.download(files.Remote("http://127.0.0.1/file", "md5:0"), "mock")


def test_two_at_once_download_once_and_a_damaged_file_is_fetched_again(server):
    with ThreadPoolExecutor(2) as pool:
        paths = list(pool.map(lambda _: files.download(cifar.ARCHIVES[100], "cifar100"), range(2)))
    assert server.requests == 1
    paths[0].write_bytes(b"damaged")
    assert files.download(cifar.ARCHIVES[100], "cifar100").read_bytes() == ARCHIVE


def test_two_processes_fill_an_empty_cache():
    line = f"{small_cifar(300)} model=lr rounds=0"
    assert [exit_status(process) for process in [start(line), start(line)]] == [0, 0]
    assert len([path for path in Path("cache/prepared").iterdir() if path.is_dir()]) == 1


def test_a_cache_that_cannot_be_written_still_serves_and_still_parses(server, monkeypatch, capsys):
    data_of("data=cifar100")

    def read_only(*_, **__):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(files, "FileLock", read_only)
    monkeypatch.setattr(cache, "FileLock", read_only)
    assert len(data_of("data=cifar100").train) == 600 and not capsys.readouterr().err
    assert len(data_of(small_cifar()).train) == 40
    assert "FEDRUN_DATA" in capsys.readouterr().err


def test_a_parse_is_kept_and_a_damaged_one_is_made_again():
    builds = []

    def read():
        return cache.cached(
            "kind", "key", lambda: builds.append(1) or {"x": np.arange(999), "n": [1]}
        )

    read()
    assert read()["n"] == [1] and len(builds) == 1
    path = cache.entry("kind", "key") / "x.npy"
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
    files.each_member(Path("a.tar.bz2"), ["a"], lambda name, f: found.update({name: f.read()}))
    assert found == {"a": BATCH[:9000]}
