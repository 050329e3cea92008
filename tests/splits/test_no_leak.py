"""No held-out group, later row or given row reaches training, whatever settings are combined.

Each row's label is its number plus a half, so the splits can be read back from the targets alone.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from support import data_of, slow, write_table

from fedrun import UsageError

ROWS = 360


def random_case(seed):
    """Return a table's columns, and settings that are drawn independently of each other."""
    rng = np.random.default_rng(seed)

    def chance(share):
        return rng.random() < share

    group = rng.integers(60, size=ROWS)
    site = rng.integers(4, size=ROWS) if chance(0.2) else group % 4
    time = np.argsort(np.argsort(group + rng.normal(0, 4, ROWS)))
    table = {
        "site": np.array(list("abcd"))[site],
        "case": group,
        "when": time // (3 if chance(0.3) else 1),
        "part": np.array(["train", "val", "test"])[
            np.digitize(group + rng.random(ROWS) * 3, [44, 52])
        ],
        "u": rng.normal(size=ROWS).round(3),
        "text": np.array([f"word{n}" for n in rng.integers(6, size=ROWS)], object),
        "label": np.arange(ROWS) + 0.5,
    }
    is_text = chance(0.3)
    chosen = {"data": "text" if is_text else "table", "partition.seed": seed, "data.split": "false"}
    chosen |= {"partition.clients": 3} if is_text else {"data.features": "[u,text]"}
    options = {
        "data.client": (0.7, "site"),
        "data.group": (0.6, "case"),
        "data.time": (0.5, "when"),
        "data.split": (0.25, "part"),
        "data.test_path": (0.2, "given.csv"),
        "data.val_fraction": (0.5, 0.15),
        "data.train_size": (0.15, 30),
        "data.public_fraction": (0.15, 0.25),
        "partition": (0.5, rng.choice(["iid", "quantity", "file"])),
    }
    chosen |= {key: value for key, (share, value) in options.items() if chance(share)}
    if "data.client" in chosen:
        options = {
            "data.test_clients": (0.3, "b"),
            "data.split_by": (0.4, rng.choice(["row", "client"])),
            "data.max_client_size": (0.15, 70),
            "data.protect": (0.15 * ("data.public_fraction" in chosen), "true"),
        }
        chosen |= {key: value for key, (share, value) in options.items() if chance(share)}
    if not chosen.keys() & {"data.group", "data.time", "data.test_path"}:
        chosen["data.split"] = "part"
    if "data.time" in chosen and not is_text and chance(0.5):
        table["when"] = time
        chosen |= {"data.window": 2, "data.horizon": int(rng.integers(1, 3))}
    if chosen.get("partition") == "file":
        chosen["partition.path"] = "clients.json"
        Path("clients.json").write_text(
            json.dumps({"p": [*range(0, 60, 2)], "q": [*range(1, 60, 2)]})
        )
    return table, chosen


def load(table, chosen):
    is_given = (table["case"] >= 55) & ("data.test_path" in chosen)
    write_table("rows.csv", **{name: values[~is_given] for name, values in table.items()})
    write_table("given.csv", **{name: values[is_given] for name, values in table.items()})
    data = data_of("data.path=rows.csv " + " ".join(f"{k}={v}" for k, v in chosen.items()))
    rows = {name: split.y[:, 0].astype(int) for name, split in data.loaded_splits.items()}
    return data, rows, np.flatnonzero(is_given)


def check(seed):
    table, chosen = random_case(seed)
    data, rows, given = load(table, chosen)
    fitted = np.concatenate([rows.pop("train"), rows.pop("public", given[:0])])
    held = np.concatenate(list(rows.values()))
    assert len(set(held)) == len(held) and not {*fitted} & {*held, *given}

    if chosen["data.split"] == "part":
        assert set(table["part"][fitted]) == {"train"}
    if "data.test_clients" in chosen:
        assert "b" not in table["site"][fitted] and set(table["site"][rows["unseen"]]) == {"b"}
    if "data.group" in chosen:
        assert not {*table["case"][fitted]} & {*table["case"][held]}
        assert not {*table["case"][rows.get("val", [])]} & {*table["case"][rows.get("test", [])]}
    if "data.time" in chosen and chosen.get("data.split_by") != "client":
        client = table["site"] if "data.client" in chosen else np.zeros(ROWS)
        for row in held:
            assert (table["when"][fitted[client[fitted] == client[row]]] < table["when"][row]).all()

    # Whatever the held-out rows hold, the training rows and their preparation stay the same.
    table["u"][held], table["text"][held] = 1e6, "poison"
    poisoned = load(table, chosen)[0]
    assert not (poisoned.train.x != data.train.x).sum()
    stored, other = data.preparation.stored(), poisoned.preparation.stored()
    for key in ("features", "fill", "mean", "std", "vocabulary"):
        assert stored.get(key) == other.get(key)


@pytest.mark.parametrize("first", [0, 20, *(slow(first) for first in range(40, 600, 20))])
def test_nothing_held_out_reaches_training_scaling_or_a_vocabulary(first):
    refusals = []
    for seed in range(first, first + 20):
        try:
            check(seed)
        except UsageError as error:
            refusals.append(f"{seed}: {error}")
    assert len(refusals) <= 6, refusals  # A refusal cannot leak, but it must be the exception.
