"""From two files that differ in one user's rows, the sums before noise must differ only by that
user's clipped update, so nothing that prepares the data may pass that user's rows on."""

import json
from pathlib import Path

import numpy as np
import pytest
from ordinary_data import write_csv
from support import (
    NEEDED,
    NOT_FOR_PRIVATE_CLIENTS,
    cli,
    engine_of,
    first_round,
    refused,
    slow,
    typed,
)

from fedrun import UsageError
from fedrun.config import catalog

USERS, CLIP = 20, 0.01
PRIVATE = f"privacy=gaussian privacy.noise=0 privacy.clip={CLIP} cohort=all precision=fp64"
COMMON = f"data.client=user {PRIVATE} algo.burn_in_rounds=0 client.epochs=2 rounds=2"
TABLE = "data=table data.exclude=[note,tags] data.missing=fill"
TEXT = "data=text data.text=note data.max_words=40"
REFUSED = {"centralized", "local", *NOT_FOR_PRIVATE_CLIENTS}


def neighbours():
    """The second file's user u00 has more rows, with new and extreme values of every kind."""
    rng, words = np.random.default_rng(0), ["red", "green", "blue", "round", "flat"]
    header = ["user", "income", "town", "note", "tags", "label"]
    rows = []
    for n in range(5 * USERS):
        note = " ".join(rng.choice(words, 4))
        rows.append([f"u{n % USERS:02}", rng.normal(), words[n % 3], note, f"|t{n % 3}|", n % 2])
    others = [row for row in rows if row[0] != "u00"]
    extreme = [["u00", 1e6, "Aarau", "aardvark नमस्ते " * 50, "|t2|", 1]] * 40
    extreme += [["u00", "", "", "zebra", "|t1|t2|", 0]]
    return write_csv("a.csv", header, rows), write_csv("b.csv", header, extreme + others)


def sums(line, path):
    """Of the updates of all the other users, and with that of u00."""
    with engine_of(f"{COMMON} {line} data.path={path}") as (experiment, engine):
        names = experiment.data.client_names
        assert names[0] == "u00"
        cohorts = range(1, len(names)), range(len(names))
        means = [first_round(experiment, engine, list(ids)).mean["delta"] for ids in cohorts]
        return [len(names) * mean for mean in means]


def assert_only_its_own_update_differs(line):
    (others_a, all_a), (others_b, all_b) = (sums(line, path) for path in neighbours())
    assert others_a.norm() > CLIP / 10
    assert (others_a - others_b).norm() < 1e-9 * CLIP
    assert 0 < (all_a - all_b).norm() <= 2 * CLIP
    assert (all_b - others_b).norm() <= CLIP * (1 + 1e-9)


@pytest.mark.parametrize("algo", [name for name in catalog.built_in("algo") if name != "custom"])
@pytest.mark.parametrize("data", [TABLE, slow(TEXT)])
def test_every_algorithm_keeps_the_bound_or_is_refused(data, algo):
    line = f"{data} algo={algo} model=mlp model.width=4 {typed(NEEDED.get(algo, {}))}"
    line += " algo.tau=0.01"  # At FedLC's usual τ, a user with only one class has no gradient.
    if algo == "fedsa_lora":  # Nor has A, while B is zero.
        line += " +model.starts_at_zero=false client.lr=0.5"
    if algo in REFUSED:
        with pytest.raises(UsageError, match=r"privacy"):
            sums(line, neighbours()[0])
    else:
        assert_only_its_own_update_differs(line)


@pytest.mark.parametrize(
    "line",
    [
        f"{TABLE} data.scale=client",
        f"{TABLE} data.scale=log",
        f"{TABLE} data.split_by=row data.val_fraction=0.2",
        f"{TABLE} data.unit_norm=true",
        f"{TABLE} data.public_fraction=0.2",
        f"{TEXT} data.public_fraction=0.2",
        f"{TEXT} data.label=tags",
        f"{TEXT} model=lstm model.width=4 data.max_length=8",
        f"{TEXT} model=lstm model.width=4 data.max_length=8 data.task=next_token",
    ],
)
def test_so_does_every_way_to_prepare_the_data(line):
    assert_only_its_own_update_differs(line)


def test_the_pooled_preparation_fails_this_test():
    with pytest.raises((AssertionError, RuntimeError)):
        assert_only_its_own_update_differs(f"{TABLE} data.features=[income] data.protect=false")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{TABLE} data.scale=pooled", "data.scale=periodic"),
        (f"{TABLE} data.scale=client data.split_by=client", "by its own training rows"),
        (f"{TABLE} data.train_size=50", "data.max_client_size"),
        (f"{TEXT} data.label=tags data.max_tags=2", "data.max_tags=3"),
        ("data=table data.features=[town] data.label=income data.missing=drop", "public_fraction"),
        (f"{TABLE} compress=custom compress._target_=toy_parts.BySize", "reads sizes"),
    ],
)
def test_what_needs_all_clients_rows_is_refused(line, cause, capsys):
    assert cause in refused(f"{COMMON} {line} data.path={neighbours()[1]}", capsys)


@pytest.mark.parametrize("data", [TABLE, TEXT, f"{TEXT} model=lstm model.width=4"])
def test_the_header_says_what_is_public_and_no_value_is_stored(data, capsys):
    path = neighbours()[1]
    assert cli(f"{COMMON} {data} data.path={path} privacy.noise=1 rounds=1 name=run") == 0
    assert "number of clients count as public" in capsys.readouterr().out
    stored = json.dumps(json.loads(Path("outputs/run/preparation.json").read_text()))
    assert not any(value in stored for value in ("Aarau", "aardvark", "green"))
