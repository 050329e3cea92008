"""Tables as they are published: without a header, with gaps, dates and ids, in many files."""

import bz2
import gzip
import json
import lzma
import shlex
import uuid
import zipfile
from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import StandardScaler
from support import cli, data_of, refused

from fedrun import UsageError
from fedrun.cli import main
from fedrun.data.io import files

WHOLE = "data.test_fraction=0 partition.clients=1"
TABLE = f"data=table data.path=t.csv {WHOLE}"
ROWS = 60
RNG = np.random.default_rng(0)
U, AGE = RNG.normal(size=ROWS).round(2), RNG.integers(20, 90, ROWS)
LABEL = RNG.choice(["ill", "well"], ROWS)


def csv_text(header=True, **columns):
    columns = {"u": U, **columns, "label": columns.pop("label", LABEL)}
    rows = list(zip(*columns.values(), strict=True))
    if header:
        rows.insert(0, list(columns))
    quoted = ([f'"{cell}"' if "," in str(cell) else str(cell) for cell in row] for row in rows)
    return "".join(",".join(row) + "\n" for row in quoted)


def save(**columns):
    Path("t.csv").write_text(csv_text(**columns))


def unscaled(data):
    return data.train.x * data.preparation.stored()["std"] + data.preparation.stored()["mean"]


def follow_remedy(message):
    command = shlex.split(message.splitlines()[-1])
    assert command[0] == "fedrun"
    return main(command[1:])


@pytest.mark.parametrize("label", ["", "data.label=45", "data.label=ill"])
def test_a_table_without_a_header_is_recognised_and_loses_no_row(label, capsys):
    save(header=False, age=[*AGE[:-55], *[45] * 55])
    message = refused(f"{TABLE} {label} rounds=0", capsys)
    assert "seems to have no header" in message and follow_remedy(message) == 0
    for named in ["data.header=false data.label=c3", "data.columns=[u,age,label]"]:
        data = data_of(f"{TABLE} {named}")
        np.testing.assert_allclose(unscaled(data)[:, 0], U, atol=1e-12)
        assert data.labels == ["ill", "well"]
    assert "it has 3 columns" in refused(f"{TABLE} data.columns=[a,b]", capsys)


@pytest.mark.parametrize(("header", "label"), [("0,1,2", "2"), ("400.5,1990,kind", "kind")])
def test_numbers_may_name_columns(header, label):
    Path("t.csv").write_text(f"{header}\n{csv_text(header=False, age=AGE)}")
    assert len(data_of(f"{TABLE} data.label={label}").train) == ROWS


def test_one_refusal_lists_every_problem_and_ends_in_a_command_that_trains(capsys):
    text = csv_text(
        **{"patient (id)": [f"MRN{n}" for n in range(ROWS)]},
        age=["NA", *AGE[1:]],
        note=["about 40", *AGE[1:]],
        label=["?", *LABEL[1:]],
    )
    Path("my table.csv").write_text(text.replace("label", "died"))
    assert main(["data=table", "data.path=my table.csv", "rounds=1"]) == 2
    message = capsys.readouterr().err
    for part in ["no column 'label'", "in place of a label", "59 different texts"]:
        assert part in message
    assert follow_remedy(message) == 0


def test_filling_equals_scikit_learns_and_uses_the_training_rows_alone(capsys):
    age = np.where(np.arange(ROWS) % 7 == 0, np.nan, AGE)
    gaps = ["?", "", "Infinity", "#N/A", "NA", "-999"]
    cells = [gaps[n % 6] if np.isnan(value) else value for n, value in enumerate(age)]
    save(age=cells, smoker=["#N/A", "NA", *["yes", "no"] * 29])
    line = f"{TABLE} data.test_fraction=0.3 data.missing_values=-999"
    assert "9 in 'age', 1 in 'smoker'" in refused(line, capsys)

    data = data_of(f"{line} data.missing=fill")
    assert "9 in 'age', 2 in 'smoker'" in capsys.readouterr().err
    train, test = (age[data.source_rows[name], None] for name in ("train", "test"))
    imputer = SimpleImputer(strategy="median").fit(train)
    expected = StandardScaler().fit(imputer.transform(train)).transform(imputer.transform(test))
    np.testing.assert_allclose(data.held_out["test"].x[:, 1:3], np.c_[expected, np.isnan(test)])
    assert [feature["value"] for feature in data.preparation.stored()["features"][3:]] == [
        "",
        "no",
        "yes",
    ]
    assert len(data_of(f"{TABLE} data.missing=drop data.missing_values=-999").train) == ROWS - 10


@pytest.mark.parametrize("gap", ["?", "#REF!", "NA"])
def test_a_missing_label_is_no_class_and_is_never_filled(gap, capsys):
    save(label=[gap, *LABEL[1:]])
    assert "row 2, column 'label'" in refused(TABLE, capsys)
    data = data_of(f"{TABLE} data.missing=fill")
    assert (len(data.train), data.labels) == (ROWS - 1, ["ill", "well"])


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d-%b-%Y", "%Y/%m/%d %H:%M"])
def test_dates_are_days(form):
    save(day=[(datetime(1970, 1, 1) + timedelta(int(n) * 9)).strftime(form) for n in AGE])
    np.testing.assert_allclose(unscaled(data_of(TABLE))[:, 1], AGE * 9)


def test_dates_that_read_two_ways_are_asked_about(capsys):
    days = [date(2020 + n % 5, 1 + n % 12, 1 + n % 7) for n in range(ROWS)]
    save(day=[day.strftime("%d/%m/%Y") for day in days])
    assert "data.date_format" in refused(TABLE, capsys)
    data = data_of(f"{TABLE} data.date_format=%d/%m/%Y")
    np.testing.assert_allclose(unscaled(data)[:, 1], [(d - date(1970, 1, 1)).days for d in days])


def test_a_unit_that_all_values_share_is_dropped():
    save(mass=[f"{n} kg" for n in AGE])
    np.testing.assert_allclose(unscaled(data_of(TABLE))[:, 1], AGE)


BY_LABEL = np.argsort(np.argsort(LABEL, kind="stable"))


@pytest.mark.parametrize(
    ("columns", "warning"),
    [
        ({"x": np.where(LABEL == "ill", "ward", "home")}, "gives the label away"),
        ({"x": U + 10 * (LABEL == "ill")}, "gives the label away"),
        ({"x": U**3, "label": U}, "gives the label away"),
        ({"x": ["<56" if n % 3 else 56 + n for n in range(ROWS)]}, "If they are numbers"),
    ],
)
def test_a_doubtful_column_is_warned_about(columns, warning, capsys):
    save(**columns)
    data_of(TABLE)
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    "columns",
    [
        {"PatientID": 1000 + 17 * BY_LABEL},
        {"x": np.arange(ROWS)[::-1]},
        {"id": np.maximum(BY_LABEL, 1)},
    ],
)
def test_a_column_that_may_be_an_id_is_asked_about(columns, capsys):
    save(**columns)
    assert "looks like an id" in refused(TABLE, capsys)


def test_ordered_numbers_with_a_unit_are_no_id():
    save(dose=[f"{n} mg" for n in range(ROWS)])
    np.testing.assert_allclose(unscaled(data_of(TABLE))[:, 1], range(ROWS), atol=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_ordinary_columns_are_kept_without_a_warning(seed, capsys):
    rng = np.random.default_rng(seed)
    save(
        NO=rng.uniform(1, 99, ROWS), pay=rng.integers(9999, size=ROWS), k=rng.choice([*"abc"], ROWS)
    )
    assert data_of(TABLE).train.x.shape == (ROWS, 6) and not capsys.readouterr().err


def test_ids_with_zeros_are_warned_about(capsys):
    Path("t.csv").write_text("site\tpay\tlabel\n001\t6\ta\n1\t3\tb\n")
    data_of(f"{TABLE} data.client=site")
    assert "'001' and '1' count as different" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("written", "names"),
    [
        (["1.1", "1.10", "1.2"], None),
        (["003", "042", "3"], None),
        (["007", "042", "103"], ["007", "042", 103]),
        (["900000000000207008", "900000000000207009", "9000000000002070090000"], None),
        (["1", "1.0", "2"], [1, 2]),
        (["(10,20]", "(20,30]", "[0,10]"], None),
        (["<unknown>", "ill", "well"], None),
    ],
)
def test_classes_keep_their_names(written, names):
    save(label=written * 20)
    task = "multiclass" if written[0] == "1.1" else "auto"
    assert data_of(f"{TABLE} data.task={task}").labels == (names or written)


def test_lists_and_objects_as_labels_have_their_real_meaning_or_are_refused(capsys):
    def save_labels(labels):
        rows = [{"u": n, "label": label} for n, label in enumerate(labels)]
        Path("t.csv").write_text("\n".join(map(json.dumps, rows)))
        pq.write_table(pa.Table.from_pylist(rows), "t.parquet")

    for line in [TABLE, f"{TABLE} data.path=t.parquet"]:
        save_labels([[True, True], [True, False]])
        assert data_of(line).train.y.toarray().tolist() == [[1, 1], [1, 0]]
        save_labels([[0.9, 0.1], [0.2, 0.8]])
        assert "Soft labels" in refused(line, capsys)
        assert data_of(f"{line} data.task=regression").train.y.tolist() == [[0.9, 0.1], [0.2, 0.8]]
        save_labels([{"a": 1, "b": 0}, {"a": 0, "b": 1}])
        assert any(cause in refused(line, capsys) for cause in ("label.a", "objects"))


def test_positive_labels_count_as_one(capsys):
    save(label=np.arange(ROWS) % 5)
    data = data_of(f"{TABLE} data.positive=[1,2,3,4]")
    assert data.train.y.tolist() == [0, 1, 1, 1, 1] * 12 and data.labels == [0, 1]
    assert "0, 1, 2, 3, 4" in refused(f"{TABLE} data.positive=ill", capsys)


@pytest.mark.parametrize("path", ["sites", "sites/*.csv"])
def test_each_file_of_a_folder_is_a_named_client_with_its_own_habits(path, capsys):
    Path("sites").mkdir()
    Path("sites/README.txt").write_text("Three sites, a study")
    Path("sites/north.csv").write_text("u,label\n1.5,a\n2.5,b\n")
    Path("sites/süd.csv").write_text("Label;U\na;10,5\nb;30,5\nb;20,5\n")
    line = f"data=table data.path={path} data.test_fraction=0"
    data = data_of(line)
    np.testing.assert_allclose(unscaled(data)[:, 0], [1.5, 2.5, 10.5, 30.5, 20.5])
    scaled = data_of(f"{line} data.scale=client").train.x[:, 0]
    np.testing.assert_allclose(scaled, [-1, 1, -(1.5**0.5), 1.5**0.5, 0])
    assert cli(f"{line} rounds=0 name=a") == 0
    assert "(north, süd)" in capsys.readouterr().out
    assert json.loads(Path("outputs/a/preparation.json").read_text())["clients"] == ["north", "süd"]


def workbook(path, text, others=()):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the study"])
    for name in ["data", *others]:
        sheet = book.create_sheet(name)
        for n, line in enumerate(text.splitlines()):
            u, label = line.split(",")
            sheet.append([float(u) if n else u, label])
    book.save(path)


def zipped(path, text):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("inner/t.csv", text)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.csv.gz", lambda path, text: path.write_bytes(gzip.compress(text.encode()))),
        ("t.csv.bz2", lambda path, text: path.write_bytes(bz2.compress(text.encode()))),
        ("t.csv.xz", lambda path, text: path.write_bytes(lzma.compress(text.encode()))),
        ("t.zip", zipped),
        ("t.xlsx", workbook),
    ],
)
def test_compressed_files_and_workbooks_equal_the_plain_file(name, write, capsys):
    save()
    write(Path(name), csv_text())
    assert data_of(f"{TABLE} data.path={name}").fingerprints == data_of(TABLE).fingerprints
    Path(name).write_bytes(Path(name).read_bytes()[:40])
    assert "cannot be read" in refused(f"{TABLE} data.path={name}", capsys)


def test_two_likely_sheets_and_a_file_that_unpacks_too_large_are_refused(capsys, monkeypatch):
    workbook("t.xlsx", csv_text(), ["old"])
    message = refused(f"{TABLE} data.path=t.xlsx rounds=0", capsys)
    assert "data.sheet=data" in message and follow_remedy(message) == 0
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    Path("t.gz").write_bytes(gzip.compress(b"1,2\n" * 1000))
    assert "unpacks to over the limit" in refused(f"{TABLE} data.path=t.gz", capsys)


def test_odd_parquet_columns_and_names_with_brackets(capsys):
    ids = pa.array([uuid.UUID(int=2**127 + n % 2).bytes for n in range(ROWS)], pa.binary(16))
    pq.write_table(pa.table({"site": ids, "dose (mg)": U, "v": U, "label": LABEL}), "t.csv")
    assert len(data_of(f"{TABLE} data.client=site").sizes) == 2
    assert main([*TABLE.split(), "data.features=[dose (mg),v]", "rounds=0"]) == 0
    pq.write_table(pa.table([U, U, LABEL], ["age", "age", "label"]), "t.csv")
    assert "several columns are called 'age'" in refused(TABLE, capsys)


def test_libsvm_stays_sparse(capsys):
    x, y = sparse.random(ROWS, 30, 0.2, "csr", random_state=0), np.arange(ROWS) % 2 * 2 - 1
    dump_svmlight_file(x, y, "t.csv", zero_based=False)
    data = data_of(f"data=libsvm data.path=t.csv {WHOLE}")
    np.testing.assert_allclose(data.train.x.toarray(), x.toarray())
    assert data.labels == [-1, 1] and "data=libsvm" in refused(TABLE, capsys)
    Path("t.csv").write_text("1,7 1:1\n7 2:1\n")
    assert data_of(f"data=libsvm data.path=t.csv {WHOLE}").labels == ["7", "1"]


def test_inspect_shows_how_each_column_was_read(capsys):
    save(age=["", *AGE[1:]], key=BY_LABEL / 7, ward=[*"ab"] * 30, note=U)
    assert cli(f"inspect {TABLE} data.missing=fill data.exclude=note") == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    for line in ["age number 1.67%", "ward 2 categories", "note left out in data.exclude"]:
        assert line in lines
    assert "key number gives the label away" in lines


def test_words_stay_whole_in_any_script():
    line = f"data=text data.path=t.csv {WHOLE}"
    rows = [{"text": ["café", "किताब"], "label": 0}, {"text": ["café"], "label": 1}]
    Path("t.csv").write_text("\n".join(map(json.dumps, rows)))
    assert data_of(line).preparation.stored()["vocabulary"] == ["café", "किताब"]
    Path("t.csv").write_text("text,label\n这部电影很难看,a\n这部电影很好看,b\n")
    with pytest.raises(UsageError, match="a script without spaces"):
        data_of(line)


def test_a_control_character_does_not_spoil_a_dump():
    post = '<row PostTypeId="1" Title="a&#x0E;b&#xA;c" Body="" Tags="|x|" OwnerUserId="1"/>'
    Path("Posts.xml").write_text(f"<posts>{post}</posts>")
    data = data_of("data=text data.path=Posts.xml data.test_fraction=0")
    assert data.preparation.stored()["vocabulary"] == ["a", "b", "c"]
