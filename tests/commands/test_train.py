"""A single run from the command line: what it prints, and what it stores."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from support import EXAMPLES, ROOT, cli, metrics_of, model_of, record_of, uneven

import fedrun


def test_a_plain_run_learns_and_fills_its_folder(capsys):
    result = fedrun.run([])
    output, folder = capsys.readouterr().out, result.folder
    assert result.status == record_of(folder)["status"] == "finished"
    assert result.metrics[-1]["test/macro_f1"] > 0.9
    assert result.metrics == [*map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())]
    assert "convention=prior" in output and "tensorboard --logdir outputs/" in output
    assert "\x1b" not in output and "\r" not in output
    assert yaml.safe_load((folder / "config.yaml").read_text())["partition"]["seed"] == 0
    assert {name: tuple(v.shape) for name, v in model_of(folder).items()} == {
        "weight": (10, 64),
        "bias": (10,),
    }
    with np.load(folder / "partition.npz") as saved:
        assert sorted(saved["indices"]) == list(range(1438)) and len(saved["offsets"]) == 21


def test_a_line_of_progress_says_when_its_scores_are_older(capsys, monkeypatch):
    monkeypatch.setattr("fedrun.support.console._SECONDS_BETWEEN_LINES", -1)
    assert cli("rounds=4 eval.every=2") == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("round ")]
    dated = {
        line.split()[1]: line.split("(scores of round ")[1][0] for line in lines if "(" in line
    }
    assert dated == {"1/4": "0", "3/4": "2"}


def test_the_header_tells_of_a_shrunk_cohort_unused_settings_and_client_state(capsys):
    assert cli(f"{uneven()} algo=scaffold cohort=50 algo.mu=1 partition.clients=3 rounds=1") == 0
    output = capsys.readouterr()
    assert "5 of the clients in each (cohort=50 is more" in output.out
    assert "420 B of client state" in output.out
    assert "algo.mu, partition.clients" in output.err


def test_the_header_mentions_batching_only_if_user_code_prevents_it(capsys):
    assert cli(f"{uneven()} rounds=0 name=plain") == 0
    assert "batched" not in capsys.readouterr().out
    assert "clients batched" in record_of("outputs/plain")["path"]
    assert cli(f"{uneven()} model=custom model._target_=toys.Branching rounds=0") == 0
    assert "one at a time, which can be slower (the code cannot be" in capsys.readouterr().out


def test_a_diverged_run_names_the_round_and_keeps_the_last_good_one(capsys):
    assert cli("model=mlp client.lr=1e30 name=run") == 3
    assert "Diverged in round 1" in capsys.readouterr().err
    assert (record_of("outputs/run")["status"], record_of("outputs/run")["round"]) == (
        "diverged",
        0,
    )
    assert all(torch.isfinite(value).all() for value in model_of("outputs/run").values())
    assert fedrun.run(["model=mlp", "client.lr=1e30"]).status == "diverged"


def test_an_error_in_user_code_keeps_its_traceback_and_the_rounds_before_it():
    with pytest.raises(ZeroDivisionError):
        cli("algo=custom algo._target_=toys.Buggy name=run")
    assert (record_of("outputs/run")["status"], record_of("outputs/run")["round"]) == ("failed", 2)


def test_state_kept_on_the_algorithm_itself_is_warned_about(capsys):
    assert cli("algo=custom algo._target_=toys.Counting rounds=2") == 0
    assert "changes its own attributes" in capsys.readouterr().err


def test_the_examples_run_together_from_their_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    parts = (
        "algo=clipped model=custom model._target_=nets.Tiny +model.hidden=9 "
        "data=custom data._target_=loaders.blobs"
    )
    assert (
        cli(f"--config-dir configs {parts} +data.sites=8 rounds=10 hydra.run.dir={tmp_path}/run")
        == 0
    )
    assert metrics_of(tmp_path / "run")[-1]["test/macro_f1"] > 0.85
    assert model_of(tmp_path / "run")["layers.1.weight"].shape == (9, 3)


@pytest.mark.parametrize("name", ["mine.py", "adjusted.py", "focal.py", "rounds.py"])
def test_the_docs_hold_the_examples_classes_in_at_most_30_lines_each(name):
    page = (ROOT / "docs/extending.md").read_text()
    for source in (EXAMPLES / name).read_text().split("\n\n\n")[1:]:
        assert source in page and source.count("\n") <= 30


def test_inspect_shows_the_costs_and_trains_nothing(capsys):
    assert cli("inspect partition=shards partition.clients=5 cohort=4") == 0
    output = capsys.readouterr().out
    assert "a round sends 10.4 kB down" in output and "to train a round" in output
    [picture] = [path for path in Path("outputs").rglob("*") if path.is_file()]
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_runs_with_its_own_configs():
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", str(ROOT)]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        wheel.extractall("site")
    script = (
        "from fedrun.config.compose import *; print(catalog.CONFIGS, "
        "Composer().run(['data=mnist']).settings.model.name)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd="site", capture_output=True, text=True
    )
    assert done.stdout.split() == [str(Path("site/fedrun/configs").resolve()), "mlp"]


@pytest.mark.parametrize(
    ("line", "width"), [("", 7), ("model.width=200", 200), ("model.bias=false", 7)]
)
def test_a_settings_default_does_not_replace_that_of_user_code(line, width):
    assert cli(f"model=custom model._target_=toys.of_width {line} rounds=0 name=run") == 0
    assert cli("resume outputs/run rounds=1") == 0
    assert len(model_of("outputs/run")["1.weight"]) == width


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        *((f"algo={algo}", "so this run is FedAvg") for algo in ("fedpa", "fedep", "fedsep")),
        ("algo=fedper model=logit", "FedPer is algo=local"),
        ("algo=moon model=logit", "MOON is FedAvg"),
    ],
)
def test_a_method_that_comes_down_to_another_says_so(line, warning, capsys):
    assert cli(f"{line} rounds=1") == 0
    assert warning in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
def test_the_header_is_utf8_in_a_locale_without_its_letters():
    command = [sys.executable, "-m", "fedrun", "rounds=0"]
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "α=0.5" in subprocess.check_output(command, env=ascii_locale).decode()
