"""A size that cannot work is refused, with the setting and the limit, before it is tried."""

import resource
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from support import arrays, assert_same_run, cli, png, refused, speeches

from fedrun.engine.machine.spill import DiskStore
from fedrun.support import limits

PAST_A_LIMIT = {
    "model=mlp model.width=1000000": "model.width=1,000,000",
    "model=two_layer model.width=100000000": "model.width=100,000,000",
    "data=synthetic_tags data.clients=1e12": "up to 100,000,000",
    "data=synthetic_tags data.max_words=1e9": "data.max_words",
    "data=synthetic_tags data.max_tags=1e12": "data.max_tags",
    "data=least_squares data.clients=1e12": "up to 1,000,000",
    "data=least_squares data.rows=1e12": "data.rows",
    "data=least_squares data.dimensions=1e6": "up to 10,000",
    "client.steps_per_epoch=1e12": "up to 1,000,000",
    "client.steps_per_epoch=1e6 client.batch_size=full": "client.steps_per_epoch=1,000,000",
    "client.epochs=1e12": "up to 1,000,000",
    "partition.clients=1e12": "partition.clients",
    "data=images data.path=images data.image_size=100000": "limit of 8 GB",
    "workers=1000 device=cpu": "workers=1000",
    "threads=1e6": "up to 1,024",
    "-m seed=range(1000000)": "limit of 10,000",
    "-m seed=range(200) cohort=range(1,200)": "seed and cohort",
}


def write_images():
    for name in "ab":
        Path("images", name).mkdir(parents=True)
        Path("images", name, "0.png").write_bytes(png(np.zeros((8, 8), np.uint8)))


@pytest.mark.parametrize("line", PAST_A_LIMIT)
def test_a_size_past_its_limit_is_refused(line, capsys, monkeypatch):
    monkeypatch.setattr(limits, "memory", lambda: 6e9)
    write_images()
    assert PAST_A_LIMIT[line] in refused(line, capsys)


def test_a_shortage_that_was_not_foreseen_gets_a_message(capsys):
    Path("plugin.py").write_text("import torch\ndef huge(): return torch.nn.Linear(10**8, 10**8)")
    assert cli("model=custom model._target_=plugin.huge") == 1
    assert "Out of memory" in capsys.readouterr().err


@contextmanager
def ulimit(kind, room):
    """A real limit on this process, with that many bytes to spare."""
    field = "VmSize:" if kind == resource.RLIMIT_AS else "VmData:"
    words = Path("/proc/self/status").read_text().split()
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (1024 * int(words[words.index(field) + 1]) + int(room), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
WIDE = "model=mlp model.width=1000 partition=iid partition.clients=1000"  # 4.3 MB of weights
TEXTS = "data=text data.path=speeches.csv"
PAST_ULIMIT = {
    f"{WIDE} cohort=200 aggregate=median": "2.58 GB for the cohort's gathered updates",
    f"{WIDE} algo=scaffold": "4.35 GB for the clients' state",
    f"{WIDE} participation=fedbuff participation.concurrency=900 cohort=1 rounds=2000": (
        "3.87 GB for about 900 earlier models"
    ),
    f"{WIDE} algo=fedpa algo.burn_in_rounds=9 client.epochs=1001": "4.3 GB for a client's 1,000",
    "MANY aggregate=krum": "3.2 GB for the distances between 10,000 updates",
    "MANY aggregate=geometric_median": "2.4 GB for the distances between 10,000 updates",
    f"{TEXTS} model=lstm data.max_length=100000": "data.max_length",
    f"{TEXTS} model=transformer data.max_length=100000": "data.max_length",
    "IMAGES model=cnn client.batch_size=full": "client.batch_size",
    "aggregate=custom aggregate._target_=plugin.Greedy": "2.6 GB for a million models",
}


@on_linux
@pytest.mark.parametrize("case", PAST_ULIMIT)
def test_what_cannot_fit_under_ulimit_is_refused_before_any_round(case, capsys):
    speeches()
    Path("plugin.py").write_text(
        "import fedrun\n"
        "class Greedy(fedrun.Stage):\n"
        "    def memory_needed(self, settings, start, cohort):\n"
        "        return {'a million models': 10**6 * start.nbytes}"
    )
    line, rows = case, np.arange(10_000)
    if "MANY" in case:
        line = case.replace("MANY", arrays(rows[:, None] / 7, rows % 2, rows))
    elif "IMAGES" in case:
        images = np.zeros((len(rows), 64, 64), np.uint8)
        line = case.replace("IMAGES", arrays(images, rows % 2, 0 * rows))
    with ulimit(resource.RLIMIT_AS, 2e9):
        assert PAST_ULIMIT[case] in refused(f"{line} device=cpu name=r", capsys)
    assert not Path("outputs/r/metrics.jsonl").exists()


@on_linux
def test_state_goes_to_disk_where_ulimit_does_not_count_files(monkeypatch):
    line = "algo=scaffold model=mlp model.width=200 rounds=2 client.epochs=1 device=cpu"
    assert cli(f"{line} name=free") == 0
    kept, keep = [], DiskStore.__call__
    monkeypatch.setattr(DiskStore, "__call__", lambda *args: kept.append(1) or keep(*args))
    with ulimit(resource.RLIMIT_DATA, 2e9):
        left = limits.remaining_ulimit()
    assert left == (pytest.approx(2e9, rel=0.01), float("inf"))
    monkeypatch.setattr(limits, "remaining_ulimit", lambda: left._replace(memory=8e6))
    assert cli(f"{line} name=limited") == 0
    assert kept
    assert_same_run("outputs/limited", "outputs/free")
