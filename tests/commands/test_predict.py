"""predict on a run's test rows gives the logged scores."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from support import TESTS, cli, metrics_of, record_of, refused, uneven

import fedrun

RNG = np.random.default_rng(0)
ROWS = [
    {
        "key": f"=k{n}",
        "site": "abc"[n % 3],
        "dose": "" if n % 9 == 0 else round(RNG.normal(n % 2 + n % 3 * 5), 2),
        "seen": f"2024-{n % 12 + 1:02}-{n % 27 + 1:02}",
        "ward": RNG.choice(["x", "y", "NA"]),
        "note": " ".join(RNG.choice(["good", "bad", "Köln", "ok"][n % 2 :], 4)),
        "label": ["ill", "well"][n % 2],
    }
    for n in range(90)
]
TABLE = "data=table data.path=t.csv data.client=site data.exclude=[key,note] data.missing=fill"


def save(name, rows, columns=None, header=True):
    with Path(name).open("w", newline="") as file:
        writer = csv.DictWriter(file, columns or list(rows[0]), extrasaction="ignore")
        writer.writerows([{name: name for name in writer.fieldnames}] * header + rows)


def held_out_rows(folder="outputs/a"):
    return np.load(f"{folder}/partition.npz")["test_rows"]


def predicted(line, capsys):
    capsys.readouterr()
    assert cli(f"predict {line}") == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def loss(predictions, labels):
    pairs = zip(predictions, labels, strict=True)
    losses = [-np.log(float(row[f"p_{label}"])) for row, label in pairs]
    return pytest.approx(np.mean(losses), abs=1e-5)


@pytest.mark.parametrize(
    ("line", "tag"),
    [
        (TABLE, "test"),
        (f"{TABLE} data.scale=client algo=fedper model=mlp", "personal"),
        ("data=text data.path=t.csv data.text=note client.lr=0.1", "test"),
    ],
)
def test_columns_in_any_order_give_the_logged_loss(line, tag, capsys):
    save("t.csv", ROWS)
    assert cli(f"{line} rounds=3 name=a") == 0
    rows = [ROWS[n] for n in held_out_rows()]
    save("new.csv", rows, list(reversed(ROWS[0]))[1:])
    Path("t.csv").unlink()
    found = predicted("outputs/a new.csv", capsys)
    assert metrics_of("outputs/a")[-1][f"{tag}/loss"] == loss(found, [r["label"] for r in rows])
    assert [row["key"] for row in found] == [f"'{row['key']}" for row in rows]


@pytest.mark.parametrize("line", ["algo=ditto", "algo=local", "eval.finetune_epochs=2"])
def test_a_clients_own_model_gives_its_logged_loss(line, capsys):
    save("t.csv", ROWS)
    assert cli(f"{TABLE} {line} rounds=3 name=a") == 0
    rows = [ROWS[n] for n in held_out_rows() if n % 3 == 1]
    save("new.csv", rows, ["dose", "seen", "ward"])
    found = predicted("outputs/a new.csv --client b", capsys)
    assert metrics_of("outputs/a")[-1]["clients/loss/b"] == loss(found, [r["label"] for r in rows])
    assert "a, b, c" in refused("predict outputs/a new.csv --client d", capsys)
    if line == "algo=local":
        assert "Name a client" in refused("predict outputs/a new.csv", capsys)


def test_the_best_model_and_a_file_without_a_header(capsys):
    columns = ["dose", "label", "ward"]
    save("t.csv", ROWS, columns, header=False)
    line = "data=table data.path=t.csv data.header=false data.label=c2 data.missing=fill"
    assert cli(f"{line} data.val_fraction=0.2 rounds=9 name=a") == 0
    rows, best = [ROWS[n] for n in held_out_rows()], record_of("outputs/a")["best_round"]
    assert best < 9
    for kept in (columns, ["dose", "ward"]):
        save("new.csv", rows, kept, header=False)
        found = predicted("outputs/a new.csv --best", capsys)
        assert metrics_of("outputs/a")[best]["test/loss"] == loss(found, [r["label"] for r in rows])


def test_a_released_folder_predicts_with_unseen_and_missing_cells(capsys):
    shutil.copytree(TESTS / "runs/format1_table", ".", dirs_exist_ok=True)
    with Path("t.csv").open() as file:
        rows = [list(csv.DictReader(file)), held_out_rows("run")]
    rows = [rows[0][n] for n in rows[1]]
    save("t.csv", rows)
    found = predicted("run t.csv", capsys)
    assert metrics_of("run")[-1]["test/loss"] == loss(found, [row["label"] for row in rows])

    save("odd.csv", [{"dose": "", "visit": "2030-01-01", "smoker": "often"}])
    assert cli("predict run odd.csv --output out.csv") == 0
    assert "'often', which training never saw" in capsys.readouterr().err
    bias = torch.load("run/model.pt")["bias"].softmax(0)
    assert float(Path("out.csv").read_text().split(",")[-1]) == pytest.approx(bias[1].item())
    save("odd.csv", [{"dose": 1, "visit": "x"}])
    assert "needs one column 'smoker'" in refused("predict run odd.csv", capsys)
    assert "would replace" in refused("predict run odd.csv --output odd.csv", capsys)


def test_images_sparse_rows_and_arrays(capsys):
    for n, pixels in enumerate(RNG.integers(256, size=(12, 9, 7, 3), dtype=np.uint8)):
        folder = Path("pics", "test" if n < 4 else "train", "ab"[n % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{n}.png")
    line = "data=images data.path=pics data.image_size=6 partition.clients=2"
    assert cli(f"{line} rounds=2 name=i") == 0
    found = predicted("outputs/i pics/test", capsys)
    assert metrics_of("outputs/i")[-1]["test/loss"] == loss(found, [r["file"][0] for r in found])

    x, y = sparse.random(40, 9, 0.4, "csr", random_state=0), np.arange(40) % 2
    dump_svmlight_file(x, y, "all.svm", zero_based=False)
    assert cli("data=libsvm data.path=all.svm rounds=2 name=a") == 0
    dump_svmlight_file(x[held_out_rows()], y[held_out_rows()], "new.svm", zero_based=False)
    found = predicted("outputs/a new.svm", capsys)
    assert metrics_of("outputs/a")[-1]["test/loss"] == loss(found, y[held_out_rows()])

    result = fedrun.run(f"{uneven()} model=mlp rounds=2 name=n".split())
    saved = np.load("data.npz")
    found = predicted("outputs/n data.npz", capsys)
    assert result.metrics[-1]["test/loss"] == loss(found, saved["y_test"])
    chances = result.model()(torch.tensor(saved["x_test"]).float()).softmax(1)
    assert chances[0, 2].item() == pytest.approx(float(found[0]["p_2"]))
    np.save("short.npy", saved["x_test"][:, :2])
    assert "float[6]" in refused("predict outputs/n short.npy", capsys)
