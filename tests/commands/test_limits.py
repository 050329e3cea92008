"""A size that cannot work is refused, with the setting and the limit, before it is tried."""

from pathlib import Path

import numpy as np
import pytest
from support import cli, png, refused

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
    Path("own.py").write_text("import torch\ndef huge(): return torch.nn.Linear(10**8, 10**8)")
    assert cli("model=custom model._target_=own.huge") == 1
    assert "Out of memory" in capsys.readouterr().err
