"""A file means to predict what it meant in training, whichever program has saved it."""

import csv
import io
import json
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from support import cli, metrics_of, record_of, refused, slow, snapshot, uneven

pytestmark = pytest.mark.usefixtures("no_pictures")

QUICK = "rounds=1 client.epochs=1 name=a"
TABLE = f"data=table data.path=t.csv partition.clients=2 {QUICK}"
SWAP_MARKS = str.maketrans(".,", ",.")


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr("fedrun.runs.recorder.Recorder.picture", lambda *_: None)
    monkeypatch.setattr("fedrun.analysis.figures.plot_partition", lambda *_: None)
    monkeypatch.setattr("fedrun.analysis.figures.plot_test_results", lambda *_: {})


def predicted(line, capsys):
    capsys.readouterr()
    assert cli(f"predict outputs/a {line}") == 0, capsys.readouterr().err
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def chances(content, capsys, settings=""):
    Path("new.csv").write_text(content)
    return [float(row["p_1"]) for row in predicted(f"new.csv {settings}", capsys)]


def loss(predictions, labels):
    pairs = zip(predictions, labels, strict=True)
    found = -np.mean([np.log(float(row[f"p_{label}"])) for row, label in pairs])
    return pytest.approx(found, abs=1e-5)


def patients(rng):
    return [
        {
            "site": n % 3 + 1,
            "share": int(rng.integers(20, 60) + 25 * (n % 2)) / 100,
            "income": int(rng.integers(20, 90)) * 1000,
            "dose": None if n % 7 == 0 else round(rng.normal(n % 2, 3), 2),
            "seen": date(2023, 1, 1) + timedelta(int(rng.integers(700))),
            "smokes": bool(rng.integers(2)),
            "grade": int(rng.integers(1, 4)),
            "town": str(rng.choice(["Москва", "Омск, центр"])),
            "label": n % 2,
        }
        for n in range(90)
    ]


def saved(rows, stem, rng, encodings, forms=("xlsx", "parquet", "jsonl", ",", ";", "\t")):
    """Writes the rows in a random way, and returns the file's name."""
    form = rng.choice(forms)
    case, as_floats = rng.choice([str.lower, str.upper]), rng.random() < 0.5
    names = rng.permutation(list(rows[0])).tolist()
    if as_floats:  # as pandas saves whole numbers
        rows = [row | {name: float(row[name]) for name in ("site", "grade")} for row in rows]
    records = [{case(name): row[name] for name in names} for row in rows]
    path = Path(f"{stem}.{form if form.isalpha() else 'csv'}")
    if form == "xlsx":
        book = openpyxl.Workbook()
        for cells in [records[0], *(record.values() for record in records)]:
            book.active.append(list(cells))
        book.save(path)
    elif form == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif form == "jsonl":
        path.write_text("\n".join(json.dumps(record, default=str) for record in records))
    else:
        marks = rng.choice([SWAP_MARKS, {}])
        share, income = rng.choice(["{:.0%}", "{}"]), rng.choice(["{:,}", "{}", "${:,.2f}"])
        day = rng.choice(["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d-%b-%Y"])
        spell = dict.fromkeys(["site", "grade"], lambda value: str(value).translate(marks)) | {
            "share": lambda value: share.format(value).translate(marks),
            "income": lambda value: income.format(value).translate(marks),
            "dose": lambda value: "NA" if value is None else str(value).translate(marks),
            "seen": lambda value: value.strftime(day),
            "smokes": lambda value: case(str(value)),
        }
        with path.open("w", encoding=rng.choice(encodings), newline="") as file:
            writer = csv.writer(file, delimiter=form)
            writer.writerow(records[0])
            writer.writerows([spell.get(name, str)(row[name]) for name in names] for row in rows)
    return path.name


@pytest.mark.parametrize("seed", range(4))
def test_held_out_rows_give_the_runs_test_loss_however_they_are_saved(seed, capsys):
    rng = np.random.default_rng(seed)
    rows = patients(rng)
    name = saved(rows, "t", rng, ["cp1251"], [["xlsx"], [","], [";"], ["\t"]][seed])
    line = f"data=table data.path={name} data.client=site data.categorical=grade data.missing=fill"
    personal = "algo=local data.scale=client" if seed % 2 else ""
    assert cli(f"{line} data.encoding=cp1251 {personal} {QUICK}") == 0
    logged = metrics_of("outputs/a")[-1]["personal/loss" if personal else "test/loss"]
    held_out = np.load("outputs/a/partition.npz")["test_rows"]
    for _ in range(12):
        shuffled = [rows[n] for n in rng.permutation(held_out)]
        found = predicted(saved(shuffled, "new", rng, ["utf-8-sig", "utf-16", "cp1251"]), capsys)
        assert logged == loss(found, [row["label"] for row in shuffled])


def test_a_single_row_is_read_as_in_training_or_asked_about(capsys):
    rows = [f'{20 + 7 * n % 60}.000,"{20 + n % 7},5",{30 + n}%,€{n},{n % 2}\n' for n in range(60)]
    Path("t.csv").write_text("".join(["income,bmi,share,fee,label\n", *rows]))
    assert cli(TABLE) == 0
    header = "income,bmi,share,fee\n"
    plain = chances(f"{header}85000,25,41%,3\n", capsys)
    for row in ["85.000,25,41%,€3", "85000,25,0.41,3", "85000,25,41,3", '"85,000",25.0,41%,3']:
        assert chances(f"{header}{row}\n", capsys) == plain
    Path("new.json").write_text('[{"income": 85.125, "bmi": 25, "share": 41, "fee": 3}]')
    [as_number] = chances(f'{header}"85,125",25,41%,3\n', capsys)
    assert float(predicted("new.json", capsys)[0]["p_1"]) == as_number
    assert as_number != plain[0]

    for row, cause in {
        "85000,25.125,41%,3": "data.decimal=point",
        "85000,25,41%,$3": "training's had €",
        "85000,25,3,3": "two ways",
    }.items():
        Path("new.csv").write_text(f"{header}{row}\n")
        assert cause in refused("predict outputs/a new.csv", capsys)

    # The earlier releases stored no notation.
    path = Path("outputs/a/preparation.json")
    stored = json.loads(path.read_text())
    for column in stored["columns"].values():
        column.pop("mark", None), column.pop("sign", None)
    path.write_text(json.dumps(stored))
    assert chances(f"{header}85000,25,41%,3\n", capsys) == plain
    assert chances(f"{header}85.000,25,41%,3\n", capsys, "data.decimal=comma") == plain
    assert "data.decimal=comma" in refused("predict outputs/a new.csv", capsys)


def test_dates_in_another_format_are_asked_about_where_day_and_month_could_be_swapped(capsys):
    rows = [f"{date(2024, 1, 1) + timedelta(5 * n)},{n % 2}\n" for n in range(60)]
    Path("t.csv").write_text("".join(["seen,label\n", *rows]))
    assert cli(TABLE) == 0
    expected = chances("seen\n2024-02-03\n", capsys)
    assert chances("seen\n03/02/2024\n", capsys, "data.date_format=%d/%m/%Y") == expected
    assert "data.date_format" in refused("predict outputs/a new.csv", capsys)


def test_an_empty_row_of_a_table_keeps_its_place(capsys):
    Path("t.csv").write_text("".join(f"{n % 9},{n % 5},{n % 2}\n" for n in range(30)))
    assert cli(f"{TABLE} data.header=false data.label=c3") == 0
    first, filled, last = chances("1,2\nNA,NA\n7,0\n", capsys)
    expected = pytest.approx([first, filled, last])
    assert chances("c1,c2\n1,2\n,\n\n7,0\n\n", capsys) == expected
    assert chances("1,\n,\n7,0\n", capsys) == chances("1,NA\nNA,NA\n7,0\n", capsys)
    assert chances("7,0\n", capsys) == pytest.approx([last])
    book = openpyxl.Workbook()
    for cells in [["c1", "c2"], [1, 2], [], [7, 0]]:
        book.active.append(cells)
    book.save("new.xlsx")
    Path("new.json").write_text('[{"c1": 1, "c2": 2}, {}, {"c1": 7, "c2": 0}]')
    for name in ("new.xlsx", "new.json"):
        assert [float(row["p_1"]) for row in predicted(name, capsys)] == expected


@pytest.mark.parametrize("model", ["client.lr=0.1", slow("model=lstm")])
def test_an_empty_text_keeps_its_place(model, capsys):
    rows = [f"{['black holes', 'what is entropy'][n % 2]},{n % 2}\n" for n in range(20)]
    Path("t.csv").write_text("".join(["text,label\n", *rows]))
    assert cli(f"data=text data.path=t.csv partition.clients=2 {model} {QUICK}") == 0
    first, last = chances("text\nwhat is entropy\nblack holes\n", capsys)
    for empty in ('""', ""):
        found = chances(f"text\nwhat is entropy\n{empty}\nblack holes\n\n", capsys)
        assert found[::2] == pytest.approx([first, last]) and 0 < found[1] < 1
    assert chances("text,\nwhat is entropy,\nblack holes,\n", capsys) == [first, last]
    np.save("new.npy", ["what is entropy", "black holes"])
    assert [float(row["p_1"]) for row in predicted("new.npy", capsys)] == [first, last]


def test_a_dealt_client_is_not_taken_for_the_site_of_that_number(capsys):
    rows = [f"{n % 3},{n % 7 + 10 * (n % 3)},{n % 2}\n" for n in range(60)]
    Path("t.csv").write_text("".join(["site,x,label\n", *rows]))
    assert cli(f"{TABLE} data.client=site data.scale=client algo=local partition=dirichlet") == 0
    Path("new.csv").write_text("site,x\n1,12\n")
    assert "Name a client" in refused("predict outputs/a new.csv", capsys)
    means = json.loads(Path("outputs/a/preparation.json").read_text())["by_client"]
    content = "site,x\n" + "".join(f"{site},{means[site]['mean'][0]}\n" for site in "012")
    found = chances(content, capsys, "--client 1")
    assert found == pytest.approx([found[0]] * 3)  # Each row is at its own site's mean.


def test_a_row_without_a_client_keeps_its_place_where_only_clients_have_models(capsys):
    rows = [f"{'ab'[n % 4 // 2]},{n % 7},{n % 2}\n" for n in range(40)]
    Path("t.csv").write_text("".join(["site,x,label\n", *rows]))
    assert cli(f"data=table data.path=t.csv data.client=site algo=local {QUICK}") == 0
    first, last = chances("site,x\na,1\nb,2\n", capsys)
    Path("new.csv").write_text("site,x\na,1\n,\nb,2\n")
    assert [row["p_1"] for row in predicted("new.csv", capsys)] == [str(first), "", str(last)]


@pytest.mark.parametrize("path", ["sites/a.csv", "sites", "sites/*.csv"])
def test_the_output_replaces_neither_the_data_nor_the_run(path, capsys, monkeypatch):
    Path("sites").mkdir()
    for name in ("sites/a.csv", "sites/b.csv", "new.csv"):
        Path(name).write_text("x,label\n" + "".join(f"{n % 5},{n % 2}\n" for n in range(20)))
    assert cli(f"{TABLE} data.path={path}") == 0
    Path("link.csv").symlink_to("sites/a.csv")
    before = snapshot(Path.cwd())
    monkeypatch.chdir("outputs")
    for output in ("../sites/a.csv", "../link.csv", "a/model.pt", "a/clients.csv"):
        assert "Choose another" in refused(f"predict a ../new.csv --output {output}", capsys)
    assert snapshot(Path.cwd().parent) == before
    Path("a/scores.csv").touch(0o600)
    assert cli("predict a ../new.csv --output a/scores.csv") == 0
    assert Path("a/scores.csv").stat().st_mode & 0o777 == 0o600


def test_images_of_another_size_and_in_rgb_give_the_grey_runs_loss(capsys):
    shades = np.random.default_rng(0).integers(256, size=12, dtype=np.uint8)
    for n, shade in enumerate(shades):
        name = Path("test" if n < 4 else "train", "ab"[n % 2], f"{n}.png")
        for root, shape in {"pics": (9, 7), "large": (20 + n, 31, 3)}.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.full(shape, shade)).save(root / name)
    assert cli(f"data=images data.path=pics model=lr partition.clients=2 {QUICK}") == 0
    logged = metrics_of("outputs/a")[-1]["test/loss"]
    found = predicted("large/test", capsys)
    assert logged == loss(found, [row["file"][0] for row in found])
    np.save("new.npy", np.tile(shades[:4, None, None, None], (1, 14, 14, 3)))
    assert logged == loss(predicted("new.npy", capsys), "abab")


@pytest.mark.slow
def test_a_pretrained_cifar_run_takes_its_own_images(capsys):
    import timm
    import transformers

    config = transformers.TimmWrapperConfig(architecture="test_resnet", num_labels=3)
    config.pretrained_cfg = timm.get_pretrained_cfg("test_resnet").to_dict()
    transformers.TimmWrapperForImageClassification(config).save_pretrained("resnet")
    images = np.random.default_rng(0).integers(256, size=(12, 32, 32, 3), dtype=np.uint8)
    for n, pixels in enumerate(images):
        folder = Path("cifar", "test" if n < 4 else "train", ["cat", "dog"][n % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{n}.png")
    model = "model=pretrained model.source=resnet data.image_size=48 data.augment=false"
    assert cli(f"data=cifar10 data.path=cifar {model} partition.clients=2 {QUICK}") == 0
    found = predicted("cifar/test", capsys)
    labels = [Path(row["file"]).parent.name for row in found]
    assert metrics_of("outputs/a")[-1]["test/loss"] == loss(found, labels)


@pytest.mark.parametrize("has_texts", [False, True])
def test_leafs_test_files_give_each_users_logged_loss(has_texts, capsys):
    rng, labels = np.random.default_rng(0), [0, 1] * 4

    def rows():
        if has_texts:
            return [" ".join(rng.choice(["good", "bad", "fine"], 3)) for _ in labels]
        return rng.normal(size=(len(labels), 3)).tolist()

    for split in ("train", "test"):
        Path("leaf", split).mkdir(parents=True)
        users = {user: {"x": rows(), "y": labels} for user in ("v", "u")}
        Path("leaf", split, "all.json").write_text(json.dumps({"user_data": users}))
    assert cli(f"data=leaf data.path=leaf algo=local {QUICK}") == 0
    for path in ("leaf/test", "leaf/test/all.json"):
        found = predicted(path, capsys)
        assert metrics_of("outputs/a")[-1]["personal/loss"] == loss(found, labels * 2)
        assert [row["user"] for row in found] == ["v"] * 8 + ["u"] * 8


def test_libsvm_rows_that_count_from_another_index_are_refused(capsys):
    x, y = sparse.random(20, 4, 0.8, "csr", random_state=0), np.arange(20) % 2
    dump_svmlight_file(x, y, "t.svm", zero_based=False)
    dump_svmlight_file(x, y, "new.svm", zero_based=True)
    assert cli(f"data=libsvm data.path=t.svm partition.clients=2 {QUICK}") == 0
    assert "zero_based=False" in refused("predict outputs/a new.svm", capsys)


def test_a_run_that_was_fine_tuned_on_a_gpu_predicts_without_it(capsys):
    assert cli(f"{uneven()} eval.finetune_epochs=1 device=cpu {QUICK}") == 0
    expected = predicted("data.npz --client 0", capsys)
    record = record_of("outputs/a")
    record["settings"] |= {"device": f"cuda:{torch.cuda.device_count()}", "precision": "tf32"}
    Path("outputs/a/run.json").write_text(json.dumps(record))
    assert predicted("data.npz --client 0", capsys) == expected
