import json
import shutil
import statistics
import subprocess
import sys
import warnings
from pathlib import Path
from xml.etree import ElementTree

import pytest
from matplotlib.figure import Figure
from stored_runs import report, rows, write_run
from support import cli, metrics_of, refused

from fedrun.runs.storage import write_json
from fedrun.support.tags import lower_is_better


def test_a_real_sweep_matches_a_direct_calculation(capsys):
    assert (
        cli(
            "-m algo=fedavg,fedpa seed=range(3) algo.burn_in_rounds=2 rounds=6 "
            "eval.every=2 hydra.sweep.dir=runs"
        )
        == 0
    )
    found = rows(capsys, "--last 3 --metric test/loss")
    assert [(row["algo"], row["runs"]) for row in found] == [("fedavg", "3"), ("fedpa", "3")]
    for row in found:
        runs = [metrics_of(f"runs/algo={row['algo']},seed={seed}") for seed in range(3)]
        means = [(run[4]["test/loss"] + run[6]["test/loss"]) / 2 for run in runs]
        assert (float(row["mean"]), float(row["std"])) == (
            statistics.fmean(means),
            statistics.stdev(means),
        )
    for suffix, start in {"png": b"\x89PNG", "pdf": b"%PDF", "svg": b"<?xml"}.items():
        report(capsys, f"--plot plot.{suffix} --log")
        assert Path(f"plot.{suffix}").read_bytes().startswith(start)
    assert "end of burn-in" in Path("plot.svg").read_text()


def test_runs_that_did_not_finish_and_copies_are_shown_but_not_pooled(capsys):
    write_run("a", "seed=0", [0, 0.2, 0.6, 0.8])
    write_run("b", "seed=1 algo.mu=3", [0, 0.5, 0.5, 0.6])
    write_run("c", "seed=2", [0, 0.1], "diverged")
    write_run("d", "seed=3", [0, 0.1, 0.9], "running")
    write_run("e", "seed=0", [0, 0.2, 0.6, 0.8])
    [row] = rows(capsys, "--target 0.5")
    assert (float(row["mean"]), row["runs"], row["rounds_to_target"]) == (0.7, "2", "1.5")
    for note in ("seed 2 diverged after round 1 of 3", "seed 3 running", "seed 0 again in e"):
        assert note in row["notes"]
    assert "3.0 (1 of 2)" in report(capsys, "--metric test/loss --target 0.25")


def test_a_window_longer_than_the_run_is_noted(capsys):
    write_run("a", "", [0, 0.8, 0.8, 0.8])
    assert not rows(capsys, "--last 3")[0]["notes"]
    assert "includes round 0" in rows(capsys, "--last 100")[0]["notes"]


def test_groups_are_labelled_by_what_was_varied_and_split_by_their_data(capsys):
    write_run("a", "algo=fedavg", [0.1] * 4)
    write_run("b", "algo=fedadam", [0.2] * 4)
    write_run("c", "algo=fedpa algo.shrinkage=0", [0.3] * 4)
    write_run("d", "algo=fedpa algo.shrinkage=1", [0.4] * 4)
    found = rows(capsys)
    assert list(found[0])[:3] == ["algo", "algo.shrinkage", "metric"]
    assert [row["algo.shrinkage"] for row in found] == ["", "", "0.0", "1.0"]
    write_run("e", "algo=fedavg seed=1", [0.5] * 4, source="edited")
    assert [row["runs"] for row in rows(capsys)] == ["1"] * 5


def test_the_best_settings_are_chosen_by_validation_alone(capsys):
    write_run("a", "client.lr=0.1 seed=0 name=x", [0.9] * 4, validation=0.5)
    write_run("b", "client.lr=0.2 seed=0 name=x", [0.1] * 4, validation=0.6)
    write_run("c", "client.lr=9 seed=0", [0.9] * 4, validation=0.9)
    write_run("d", "client.lr=9 seed=1", [0.9], "diverged")
    assert report(capsys).endswith("Best by val/macro_f1 (0.6): fedrun client.lr=0.2 seed=0\n")


def test_the_best_run_may_have_a_list_as_a_setting(capsys):
    write_run("a", "algo=custom algo._target_=a.B", [0.5] * 4, validation=0.5, sizes=[1, 2])
    assert "Best by val/macro_f1" in report(capsys)


@pytest.mark.parametrize(
    ("second", "command"),
    [
        (0, "-m client.lr=0.1 partition.seed=0 seed=0,1"),
        (1, "client.lr=0.1 partition.seed=0 seed=0"),
    ],
)
def test_the_best_settings_keep_a_split_that_was_fixed(second, command, capsys):
    write_run("a", "client.lr=0.1 seed=0 partition.seed=0", [0.9] * 4, validation=0.5)
    write_run("b", f"client.lr=0.1 seed=1 partition.seed={second}", [0.9] * 4, validation=0.5)
    assert report(capsys).endswith(f": fedrun {command}\n")


def test_users_text_stays_text(capsys):
    for name, text in {"a": "=1+1", "b": r"[red]50%_of|$x$\&<b>"}.items():
        write_run(name, "algo=custom algo._target_=a.B", [0.5] * 4, note=text)
    assert rows(capsys)[0]["algo.note"] == "'=1+1"
    assert r"[red]50%_of|$x$\&<b>" in report(capsys, "--plot plot.png")
    assert r"\[red\]50%\_of\|\$x\$\\\&\<b\>" in report(capsys, "--format markdown")
    latex = r"{[}red]50\%\_of\textbar{}\$x\$\textbackslash{}\&\textless{}b\textgreater{} &"
    assert latex in report(capsys, "--format latex")


def test_mistakes_get_a_message(capsys):
    assert "not a folder" in refused("report runs", capsys)
    write_run("a", "", [0.5] * 4)
    assert "Did you mean test/macro_f1?" in refused("report runs --metric test/macrof1", capsys)
    assert ".png" in refused("report runs --plot plot.doc", capsys)
    for line in ("--since 2", "--since 4 --plot plot.png"):
        assert "--since" in refused(f"report runs {line}", capsys)


def test_a_plot_can_leave_out_the_first_rounds(capsys, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    write_run("a", "algo=fedpa algo.burn_in_rounds=1", [0, 0.1, 0.8, 0.9])
    report(capsys, "--plot plot.png --since 2")
    [curve] = figures[0].axes[0].lines
    assert curve.get_xydata().tolist() == [[2, 0.8], [3, 0.9]]


@pytest.mark.parametrize(
    ("tags", "label"),
    [
        ("test/macro_f1", "test macro-F1"),
        ("test/macro_f1,val/macro_f1", "macro-F1"),
        ("test/macro_f1,val/macro_f1,test/loss", "macro-F1, loss"),
    ],
)
def test_the_y_axis_names_every_metric_on_it(tags, label, capsys, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    write_run("a", "", [0, 0.1, 0.8, 0.9], validation=0.5)
    report(capsys, f"--plot plot.png --metric {tags}")
    assert figures[0].axes[0].get_ylabel() == label


@pytest.mark.parametrize("options", [[], ["--plot", "plot.png"]])
def test_it_does_not_import_torch(options):
    write_run("a", "", [0.5] * 4)
    command = [sys.executable, "-X", "importtime", "-m", "fedrun", "report", "runs", *options]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "0.5000" in done.stdout and " torch" not in done.stderr


def test_a_branch_that_has_not_started_is_labelled_like_its_siblings(capsys):
    assert cli("rounds=1 name=base") == 0
    assert cli("-m start_from=outputs/base rounds=2 server.lr=0.5,1 hydra.sweep.dir=runs") == 0
    shutil.rmtree("runs/server.lr=1")
    first, second = rows(capsys)
    assert "not started" in second["notes"]
    assert "start_from" not in first


def test_a_metrics_direction_can_be_given(capsys):
    write_run("a", "", [0.9, 0.6, 0.3, 0.1])
    assert rows(capsys, "--target 0.5")[0]["rounds_to_target"] == "0.0"
    assert rows(capsys, "--target 0.5 --better lower")[0]["rounds_to_target"] == "2.0"
    assert lower_is_better("x/perplexity", {})


def test_any_text_gives_a_sound_svg_and_no_raw_warning(capsys):
    for name, text in {"a": "bell\x07", "b": "北京医院"}.items():
        write_run(name, "algo=custom algo._target_=a.B", [0.5] * 4, note=text)
    with warnings.catch_warnings(action="error"):
        report(capsys, "--plot plot.svg")
    assert ElementTree.parse("plot.svg").getroot().tag.endswith("svg")


def edit_record(name, **changes):
    path = Path("runs", name, "run.json")
    write_json(path, json.loads(path.read_text()) | changes)


def test_seeds_on_another_pretrained_model_get_another_row(capsys):
    for seed, files in enumerate(["before", "before", "edited", "edited"]):
        write_run(str(seed), f"model=pretrained model.source=mine seed={seed}", [0.5] * 4)
        edit_record(str(seed), data={"source": "same", "pretrained": files})
    assert [(row["model.files"], row["runs"]) for row in rows(capsys)] == [
        ("before", "2"),
        ("edited", "2"),
    ]
    assert "model.source=mine changed between them" in report(capsys)


def test_seeds_on_another_file_of_a_users_loader_get_another_row(capsys):
    for seed, file in enumerate(["before", "before", "edited"]):
        line = f"data=custom data._target_=a.load data.path=t.csv seed={seed}"
        write_run(str(seed), line, [0.5] * 4, source=f"drawn from {seed}")
        edit_record(str(seed), file=file)
    assert [row["runs"] for row in rows(capsys)] == ["2", "1"]


def test_a_run_that_a_correction_affects_says_so_and_is_not_pooled(capsys):
    for seed in range(3):
        write_run(str(seed), f"seed={seed}", [0.5] * 4)
    edit_record("0", corrections=["dropout masks repeated"])
    found = [(row["runs"], row["notes"]) for row in rows(capsys)]
    note = "An earlier release began this run, and dropout masks repeated."
    assert found == [("1", note), ("2", "")]
    assert f"Warning 1: {note}" in report(capsys)


def test_warnings_that_differ_only_in_a_count_are_repeated_once(capsys):
    for seed, (count, column) in enumerate([(3, "c1"), (1200, "c1"), (4, "c2")]):
        write_run(str(seed), f"seed={seed}", [0.5] * 4)
        edit_record(str(seed), warnings=[f"{column} lacks {count:,} values."])
    assert rows(capsys)[0]["notes"] == "c1 lacks 3 values.; c2 lacks 4 values."


@pytest.mark.parametrize(
    ("first", "second", "wins"),
    [
        ([0.8411] * 3, [0.8410] * 3, "0"),
        ([0.9] * 3, [0.5] * 3, "0"),
        ([0.9, 0.9 + 1e-7, 0.9 - 1e-7], [0.5] * 3, "0"),
        ([0.51, 0.61, 0.71], [0.5, 0.6, 0.7], "0"),
        ([0.9, 0.91, 0.92], [0.5] * 3, "1"),
    ],
)
def test_seeds_that_vary_nothing_give_no_winner(first, second, wins, capsys):
    for algo, scores in {"fedavg": first, "fedprox": second}.items():
        for seed, score in enumerate(scores):
            write_run(f"{algo}{seed}", f"algo={algo} seed={seed}", [score] * 4)
    assert [row["test/macro_f1 wins"] for row in rows(capsys, "--wide")] == [wins, "0"]
