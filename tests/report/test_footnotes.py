"""A report repeats the warnings that bear on its scores."""

import csv
import re
from pathlib import Path

import numpy as np
from support import arrays, cli, record_of

from fedrun.support import console

QUICK = "rounds=1 client.epochs=1"


def output(line, capsys):
    capsys.readouterr()
    assert cli(line) == 0
    return capsys.readouterr()


def rare_class():
    """One row in ten has the class 1, and no feature tells."""
    x, y = np.random.default_rng(0).normal(size=(400, 2)), (np.arange(400) % 10 == 0).astype(int)
    return arrays(x, y, np.arange(400) // 100, x_test=x, y_test=y)


def test_each_warning_of_a_row_is_repeated_once_in_every_form(capsys):
    line = f"-m {rare_class()} attack=none,noise seed=0,1 rounds=3 client.lr=1 name=g"
    printed = set(re.findall("^warning: (.*)", output(line, capsys).err, re.MULTILINE))
    [at_start], [at_end] = (
        [text for text in printed if word in text] for word in ("nobody", "class")
    )
    for options in ("", "--wide", "--by client", "--format latex", "--format markdown"):
        table = output(f"report outputs/g {options}", capsys).out
        assert table.count(at_start) == table.count("accuracy flatters it") == 1
        assert table.count("warnings 1, 2") == 1
    for options in ("", "--wide"):
        table = output(f"report outputs/g {options} --format csv", capsys).out
        notes = [row["notes"] for row in csv.DictReader(table.splitlines())]
        assert notes == [at_end, f"{at_start}; {at_end}"]
    assert at_end in output("report outputs/g --by client --format csv", capsys).err


def test_the_table_of_a_tuning_has_them(capsys):
    line = f"tune attack=noise attack.share=0.01 client.lr=interval(0.1,1.0) {QUICK}"
    assert "Warning 1: attack.share=0.01" in output(f"{line} --trials 1 --seeds 2", capsys).out


def test_a_warning_is_stored_though_it_is_not_shown_but_not_one_about_the_machine(capsys):
    Path("user.py").write_text(
        "import fedrun\nclass Broken(fedrun.Logger):\n    def log(self, row): raise OSError"
    )
    line = f"attack=noise attack.share=0.01 logger=custom logger._target_=user.Broken {QUICK}"
    assert "without that logger" in output(f"{line} name=loud", capsys).err
    with console.quiet(warnings=False):
        assert not output(f"{line} name=quiet", capsys).err
    expected = ["attack.share=0.01 of 20 clients is nobody."]
    assert (
        record_of("outputs/loud")["warnings"] == record_of("outputs/quiet")["warnings"] == expected
    )


def test_an_extended_run_loses_the_warnings_that_no_longer_hold_and_keeps_the_others(capsys):
    assert cli(f"{QUICK} name=base") == 0
    branch = "start_from=outputs/base seed=1 partition.seed=0 algo=fedpa algo.burn_in_rounds=2"
    assert cli(f"{branch} client.epochs=2 rounds=2 name=r") == 0
    before = output("report outputs/r", capsys).out
    assert cli("resume outputs/r rounds=3") == 0
    after = output("report outputs/r", capsys).out
    assert "never samples" in before and "never samples" not in after
    assert before.count("do not vary with seed") == after.count("do not vary with seed") == 1
