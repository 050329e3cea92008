"""Settings are chosen, and methods compared, only within one problem."""

import csv
from pathlib import Path

import pytest
from support import cli, record_of, refused, settings_of

from fedrun.config import conditions

QUICK = "rounds=1 client.epochs=1 data.val_fraction=0.2"
LOADER = """import numpy as np
def load(blur=0.0, gain=1.0):
    x = np.random.default_rng(0).normal(size=(200, 2))
    noise = blur * np.random.default_rng(1).normal(size=200)
    return {"x_train": gain * x, "y_train": (x[:, 0] + noise > 0).astype(int)}
"""


def rows(line, capsys):
    capsys.readouterr()
    assert cli(f"report {line} --format csv") == 0
    return list(csv.DictReader(capsys.readouterr().out.splitlines()))


def test_best_does_not_choose_the_easiest_of_a_users_data(capsys):
    Path("user.py").write_text(LOADER)
    assert cli(f"-m data=custom data._target_=user.load +data.blur=0,3 {QUICK} name=g") == 0
    assert [row["data.blur"] for row in rows("outputs/g --best", capsys)] == ["0", "3"]


def test_a_users_file_declares_what_may_be_tuned_and_the_run_keeps_that(capsys):
    Path("user.py").write_text(
        "import fedrun\n"
        "class Shrink(fedrun.Stage):\n"
        "    def __init__(self, budget, factor): self.factor = budget * factor\n"
        "    def adjust(self, mean, server): return {'delta': self.factor * mean['delta']}"
    )
    Path("configs/privacy").mkdir(parents=True)
    (file := Path("configs/privacy/shrink.yaml")).write_text(
        "_target_: user.Shrink\n"
        "_settings_: {budget: {default: 1.0}, factor: {default: 1.0, condition: false}}"
    )
    line = f"-cd configs privacy=shrink {QUICK} name=g"
    assert "condition: false" in refused(f"tune {line} privacy.budget=interval(0.1,1.0)", capsys)
    assert cli(f"-m {line} privacy.budget=0.5,1 privacy.factor=0.001,1") == 0
    file.unlink()
    every, kept = (rows(f"outputs/g --metric test/loss {best}", capsys) for best in ("", "--best"))
    assert [row["privacy.budget"] for row in kept] == ["0.5", "1.0"]
    assert [row["mean"] for row in kept] == [
        row["mean"] for row in every if row["privacy.factor"] == "1.0"
    ]


def test_best_does_not_choose_the_larger_epsilon(capsys):
    assert cli(f"-m privacy=gaussian privacy.noise=1 cohort=2,15 {QUICK} name=g") == 0
    kept = rows("outputs/g --best --metric test/loss --x privacy/epsilon", capsys)
    assert len({row["privacy/epsilon"] for row in kept}) == 2


@pytest.mark.parametrize(
    ("line", "fixed", "tuned"),
    [
        ("", "data.name partition.alpha participation.spread eval.max_examples", "cohort rounds"),
        ("privacy=gaussian privacy.noise=1", "cohort rounds privacy.noise", "privacy.clip"),
        ("privacy=gaussian privacy.epsilon=1", "privacy.epsilon privacy.delta", "cohort rounds"),
        ("compress=topk aggregate=krum", "compress.fraction aggregate.name", "aggregate.faulty"),
        ("data=text", "data.text", "data.max_words data.tokenizer client.lr"),
        ("data=text task=next_token", "data.max_words data.tokenizer", "client.lr"),
        ("task=focal", "task.gamma task._target_", "model.name"),
    ],
)
def test_which_settings_are_conditions(line, fixed, tuned):
    found = conditions.keys(settings_of(line), {})
    assert set(fixed.split()) <= found and not found & set(tuned.split())


def test_best_does_not_choose_between_two_versions_of_a_users_loader(capsys):
    for seed, text in enumerate([LOADER, LOADER.replace("blur=0.0", "blur=3.00")]):
        Path("user.py").write_text(text)
        assert cli(f"data=custom data._target_=user.load {QUICK} seed={seed} name=g/{seed}") == 0
    assert record_of("outputs/g/0")["data"]["source"] != record_of("outputs/g/1")["data"]["source"]
    assert len(rows("outputs/g --best", capsys)) == 2
