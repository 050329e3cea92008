import csv
import shlex
from pathlib import Path

import pytest
from scipy import stats
from support import EXAMPLES, assert_same_run, cli, metrics_of, refused, uneven

from fedrun.cli import main
from fedrun.support.tags import lower_is_better

QUICK = "rounds=2 client.epochs=2 data.val_fraction=0.2"


def report(line, capsys):
    capsys.readouterr()
    assert cli(f"report {line}") == 0
    return capsys.readouterr()


def rows(line, capsys):
    return list(csv.DictReader(report(f"{line} --format csv", capsys).out.splitlines()))


def test_best_keeps_each_methods_winner_within_each_condition(capsys):
    grid = "algo=fedavg,fedprox client.lr=1e-3,0.3 partition=iid,shards"
    assert cli(f"-m {grid} {QUICK} name=g") == 0
    every, kept = (rows(f"outputs/g --metric test/loss {best}", capsys) for best in ("", "--best"))
    assert len(kept) == 4
    for row in kept:
        alike = [o for o in every if (o["algo"], o["partition"]) == (row["algo"], row["partition"])]
        assert row["mean"] == min(alike, key=lambda other: float(other["validation"]))["mean"]


def test_only_a_winner_at_an_end_that_could_move_gets_a_warning(capsys):
    assert cli(f"-m client.lr=1e-3,0.5,1e3 client.weight_decay=0,1e-3 {QUICK} name=g") == 0
    assert "edge" not in report("outputs/g --metric test/loss", capsys).err
    low = " ".join(map(str, Path("outputs/g").glob("client.lr=0.*")))
    assert "client.lr=0.5 is at the edge" in report(f"{low} --metric test/loss", capsys).err


def test_best_needs_validation(capsys):
    assert cli("-m client.lr=0.1,0.2 rounds=1 name=g") == 0
    assert "data.val_fraction" in refused("report outputs/g --best", capsys)


@pytest.mark.parametrize(("rates", "is_clear"), [("0.3,0.001", True), ("0.3,0.3", False)])
def test_a_winner_is_marked_only_where_a_paired_test_supports_it(rates, is_clear, capsys):
    for label, rate, batch in zip("ab", rates.split(","), (20, 21), strict=True):
        method = f"label={label} client.lr={rate} client.batch_size={batch} name=g/{label}"
        assert cli(f"-m seed=range(3) rounds=2 {method}") == 0
    a, b = (
        [metrics_of(f"outputs/g/{label}/seed={seed}")[-1]["test/macro_f1"] for seed in range(3)]
        for label in "ab"
    )
    assert (stats.ttest_rel(a, b).pvalue < 0.05) == is_clear
    first, second = rows("outputs/g --wide", capsys)
    assert (first["method"], second["method"]) == ("a", "b")
    assert "client.lr" not in first
    assert (first["test/macro_f1 wins"], second["test/macro_f1 wins"]) == (str(int(is_clear)), "0")
    latex = report("outputs/g --wide --format latex --metric test/macro_f1", capsys).out
    assert ("\\textbf" in latex) == ("paired t-test" in latex) == is_clear
    assert ("No method is ahead" in latex) != is_clear
    assert first["test/loss wins"] == "1" or not is_clear


@pytest.mark.parametrize("sweep", ["algo=fedavg,fedprox", "partition.clients=10,20 seed=0,1"])
def test_no_verdict_is_given_without_rivals_and_seeds_to_test(sweep, capsys):
    assert cli(f"-m {sweep} rounds=1 name=g") == 0
    table = report("outputs/g --wide", capsys).out
    assert "No method is ahead" not in table
    assert "Not tested" in table


def test_the_users_algorithm_has_its_files_name_and_a_command_that_repeats_it(capsys):
    line = f"-m --config-dir {EXAMPLES}/configs algo=fedavg,adjusted seed=0,1 {QUICK} name=g"
    assert cli(line) == 0
    assert "algorithm  adjusted" in capsys.readouterr().out
    found = rows("outputs/g", capsys)
    assert sorted(row["algo"] for row in found) == ["adjusted", "fedavg"]
    assert "algo._target_" not in found[0]
    [best] = [text for text in report("outputs/g", capsys).out.splitlines() if "=adjusted" in text]
    assert main([*shlex.split(best.partition("): fedrun ")[2]), "name=again"]) == 0
    assert_same_run("outputs/again/seed=1", "outputs/g/algo=adjusted,seed=1")


def test_fewer_bytes_win_and_a_target_of_bytes_is_reached_from_below(capsys):
    assert cli("-m algo=fedavg,scaffold seed=0,1 rounds=3 name=g") == 0
    found = rows("outputs/g --wide --metric comm/up_bytes", capsys)
    assert [row["comm/up_bytes wins"] for row in found] == ["1", "0"]
    sent = metrics_of("outputs/g/algo=fedavg,seed=0")[2]["comm/up_bytes"]
    found = rows(f"outputs/g --metric comm/up_bytes --target {sent}", capsys)
    assert [float(row["rounds_to_target"]) for row in found] == [2, 1]


def test_a_clients_name_does_not_turn_its_score_around():
    assert not lower_is_better("clients/accuracy/normandy", {})
    assert lower_is_better("clients/loss/paris", {})


@pytest.mark.parametrize("sizes", ["data.train_size=100,1000", "data.test_fraction=0.1,0.3"])
def test_best_does_not_choose_among_amounts_of_data(sizes, capsys):
    assert cli(f"-m {uneven(sizes=(700, 700, 700))} {sizes} {QUICK} name=g") == 0
    assert len(rows("outputs/g --best", capsys)) == 2
