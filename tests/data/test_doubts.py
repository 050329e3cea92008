"""What could give a wrong number is put right where that is certain, and else refused."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import data_of, refused

WHOLE = "data.test_fraction=0 partition.clients=1"
TABLE = f"data=table data.path=t.csv {WHOLE}"


def numbers(content, settings=""):
    Path("t.csv").write_text(content)
    data = data_of(f"{TABLE} {settings}")
    return (data.train.x * data.preparation.stored()["std"] + data.preparation.stored()["mean"])[
        :, 0
    ].tolist()


def column(*cells):
    return "x,label\n" + "".join(f"{cell},{n % 2}\n" for n, cell in enumerate(cells))


@pytest.mark.parametrize(
    ("cells", "expected", "verbatim"),
    [
        (["45%", "0.3", "0", "80%"], [0.45, 0.3, 0, 0.8], [45, 0.3, 0, 80]),
        (["45%", "30", "0", "80%"], [45, 30, 0, 80], [45, 30, 0, 80]),
        (["0.5%", "0.3", "0.8%"], [0.5, 0.3, 0.8], [0.5, 0.3, 0.8]),
        (["$3", "4", "€0"], [3, 4, 0], [3, 4, 0]),
    ],
)
def test_mixed_signs_are_brought_to_one_unit(cells, expected, verbatim):
    assert numbers(column(*cells)) == pytest.approx(expected)
    assert numbers(column(*cells), "data.verbatim=true") == pytest.approx(verbatim)


def test_a_target_is_brought_to_one_unit_too():
    Path("t.csv").write_text("x,label\n1,45%\n5,0.3\n2,80%\n")
    assert data_of(TABLE).train.y[:, 0].tolist() == [0.45, 0.3, 0.8]


@pytest.mark.parametrize(
    ("content", "cause", "verbatim"),
    [
        (column("$3", "€4", "5"), "mixes numbers with $ and €", [3, 4, 5]),
        (column("45%", "1", "80%"), "fractions or percentages", [45, 1, 80]),
        (column("45%", "3", "80%"), "fractions or percentages", [45, 3, 80]),
        ("x\tlabel\n6.026\ta\n3.426\tb\n", "data.decimal=point", [6.026, 3.426]),
        ("x,label\n1,a\n5,b\n40,Total\n", "may be a row of totals", [1, 5, 40]),
        ("x,label\n1,yes\n5,Yes\n2,no\n", "may be one class", [1, 5, 2]),
        ('x,label\n1,"[0,10]"\n5,"[10,20]"\n', "data.task=multilabel", [1, 5]),
    ],
)
def test_a_doubt_is_refused_unless_the_file_is_taken_verbatim(content, cause, verbatim, capsys):
    Path("t.csv").write_text(content)
    assert cause in refused(TABLE, capsys)
    assert numbers(content, "data.verbatim=true") == pytest.approx(verbatim)


@pytest.mark.parametrize(
    "ending", ["9,Total,1\n", "9,Total,1\n3.0,Mean,0.3\n", "77,Grand total:,\n"]
)
def test_rows_of_totals_are_left_out(ending):
    assert numbers(f"x,ward,label\n1,a,0\n5,b,1\n3,a,0\n{ending}") == pytest.approx([1, 5, 3])


def test_a_text_that_reads_average_is_an_example():
    Path("t.csv").write_text("text,label\ngood,1\nbad,0\nAverage,0\n")
    assert len(data_of(f"data=text data.path=t.csv {WHOLE}").train) == 3


def test_a_misspelt_positive_label_is_refused_and_an_absent_grade_is_not(capsys):
    Path("t.csv").write_text("x,label,grade\n1,benign,0\n5,malignant,1\n2,suspect,2\n")
    message = refused(f"{TABLE} data.positive=[suspect,malignent]", capsys)
    assert "Did you mean malignant?" in message
    graded = data_of(f"{TABLE} data.label=grade data.positive=[1,2,3]")
    assert graded.train.y.tolist() == [0, 1, 1]


def test_an_image_is_listed_once(capsys):
    for shade in (1, 2):
        Image.fromarray(np.full((2, 2), shade, np.uint8)).save(f"{shade}.png")
    line = f"data=images data.path=t.csv {WHOLE}"
    Path("t.csv").write_text("name,label\n1.png,a\n./1.png,a\n2.png,b\n")
    train = data_of(line).train
    assert (train.x[:, 0, 0, 0].tolist(), train.y.tolist()) == ([1, 2], [0, 1])
    Path("t.csv").write_text("name,label\n1.png,a\n2.png,b\n1.png,b\n")
    assert "row 4, column 'name' holds '1.png'" in refused(line, capsys)
    assert len(data_of(f"{line} data.verbatim=true").train) == 3


@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "expected"),
    [
        (0o644, 0o755, (0o775, 0o664)),
        (0o640, 0o755, (0o700, 0o600)),
        (0o644, 0o700, (0o700, 0o600)),
    ],
)
def test_a_cached_copy_is_no_more_open_than_its_source(file_mode, folder_mode, expected):
    path = Path("home/t.csv")
    path.parent.mkdir()
    path.write_text(column(1, 5, 2))
    path.chmod(file_mode)
    path.parent.chmod(folder_mode)
    before = os.umask(0o002)
    try:
        data_of(f"{TABLE} data.path={path}")
    finally:
        os.umask(before)
    [copy] = Path("cache/prepared").glob("*/x.npy")
    assert (copy.parent.stat().st_mode & 0o777, copy.stat().st_mode & 0o777) == expected
