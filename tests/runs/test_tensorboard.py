"""Check what a real TensorBoard server, on the loopback address, shows of a sweep."""

import json
import re
import subprocess
import sys
import time
from urllib.parse import quote
from urllib.request import ProxyHandler, build_opener

import pytest
from support import cli, metrics_of


def test_tensorboard_serves_the_tags_the_pictures_and_the_hparams_columns():
    assert (
        cli("-m algo=fedavg,fedpa algo.burn_in_rounds=1 rounds=3 name=sweep client.clip_norm=9")
        == 0
    )
    assert cli("algo=fedprox rounds=3 client.clip_norm=null name='sweep/algo=fedprox'") == 0
    options = "--logdir outputs/sweep --host 127.0.0.1 --port 0 --load_fast false"
    command = [sys.executable, "-m", "tensorboard.main", *options.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(
                m[0] for line in server.stderr if (m := re.search(r"http://127.0.0.1:\d+", line))
            )
            check(
                lambda path: json.load(
                    build_opener(ProxyHandler({})).open(f"{url}/data/plugin/{path}")
                )
            )
        finally:
            server.kill()


def check(get):
    deadline = time.monotonic() + 60
    while sum("test/confusion" in tags for tags in get("images/tags").values()) < 3:
        assert time.monotonic() < deadline
        time.sleep(0.2)
    scalars = get("scalars/tags")
    assert sorted(scalars) == ["algo=fedavg", "algo=fedpa", "algo=fedprox"]
    assert {"train/loss", "test/loss", "test/macro_f1", "fedpa/sampling"} <= set(
        scalars["algo=fedpa"]
    )
    points = get("scalars/scalars?run=algo%3Dfedpa&tag=test/macro_f1")
    logged = [row["test/macro_f1"] for row in metrics_of("outputs/sweep/algo=fedpa")]
    assert [value for _, _, value in points] == pytest.approx(logged)
    opening = ["Overview/test/loss", "Overview/test/macro_f1"]
    assert sorted(scalars["algo=fedpa"])[:2] == opening
    copied = get(f"scalars/scalars?run=algo%3Dfedpa&tag={opening[1]}")
    assert [point[1:] for point in copied] == [point[1:] for point in points]
    assert "partition" in get("images/tags")["algo=fedavg"]
    assert get("text/tags")["algo=fedavg"] == ["settings"]
    charts = get("custom_scalars/layout")["category"][0]["chart"]
    assert [chart["title"] for chart in charts] == ["loss", "macro-F1"]

    experiment = get(f"hparams/experiment?request={quote('{}')}")
    assert {"algo", "algo.mu", "algo.shrinkage", "seed"} <= {
        info["name"] for info in experiment["hparamInfos"]
    }
    assert "test/macro_f1" in {info["name"]["tag"] for info in experiment["metricInfos"]}
    by_clip = [{"hparam": "client.clip_norm", "order": "ORDER_ASC"}]
    request = {"sliceSize": 9, "allowedStatuses": ["STATUS_UNKNOWN"], "colParams": by_clip}
    groups = get(f"hparams/session_groups?request={quote(json.dumps(request))}")["sessionGroups"]
    assert [group["hparams"]["algo"] for group in groups] == ["fedavg", "fedpa", "fedprox"]
