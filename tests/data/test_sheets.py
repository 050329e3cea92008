"""Tables and text as people save them."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import data_of, refused

from fedrun.data.io import files

HEADER = ["site", "age", "dose", "städte", "outcome"]
TABLE = "data=table data.path=file data.label=outcome data.client=site data.test_fraction=0"
TEXT = "data=text data.path=file data.test_fraction=0 partition=iid partition.clients=1"


def sample(seed=0):
    rng = np.random.default_rng(seed)
    towns, outcomes = ["Köln", "Åre, Sweden", 'the "old" town'], ["ill", "well"]
    return [
        [
            f"s{n % 3}",
            int(rng.integers(9, 3000)),
            round(rng.normal(0, 900), 2),
            towns[n % 3],
            outcomes[n % 2],
        ]
        for n in range(12)
    ]


def written(rows, header=HEADER, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def spelled(rows, spell):
    return [
        [spell(cell) if isinstance(cell, int | float) else cell for cell in row] for row in rows
    ]


def parquet(rows):
    file = io.BytesIO()
    pq.write_table(
        pa.Table.from_pylist([dict(zip(HEADER, row, strict=True)) for row in rows]), file
    )
    return file.getvalue()


def save(content):
    Path("file").write_bytes(content if isinstance(content, bytes) else content.encode())


GERMAN = str.maketrans(".,", ",.")
VARIANTS = {
    "plain": written,
    "tabs": lambda rows: written(rows, delimiter="\t"),
    "decimal commas": lambda rows: written(
        spelled(rows, lambda n: f"{n:,}".translate(GERMAN)), delimiter=";"
    ),
    "thousands": lambda rows: written(spelled(rows, "{:,}".format)),
    "currency": lambda rows: written(spelled(rows, "${}".format)),
    "byte-order mark": lambda rows: written(rows, lineterminator="\r\n").encode("utf-8-sig"),
    "windows": lambda rows: written(rows).encode("cp1252"),
    "utf-16": lambda rows: written(rows, delimiter="\t").encode("utf-16"),
    "utf-16 without a mark": lambda rows: written(rows).encode("utf-16-le"),
    "spaces": lambda rows: written(rows, delimiter=" "),
    "rupees": lambda rows: written(spelled(rows, "₹ {}".format)),
    "R's row names": lambda rows: written([[n + 1, *row] for n, row in enumerate(rows)]),
    "joined with marks": lambda rows: f"\ufeff{written(rows[:5])}\ufeff{written(rows[5:])}",
    "json columns": lambda rows: json.dumps(
        dict(zip(HEADER, zip(*rows, strict=True), strict=True))
    ),
    "title": lambda rows: "Trial 7, as exported\nby the lab,,,,\n\n" + written(rows),
    "empty rows": lambda rows: written([[], *rows[:4], [""] * 5, *rows[4:], []]),
    "header": lambda rows: written(rows, [f" {name.upper()} " for name in HEADER]),
    "index": lambda rows: written([[n, *row] for n, row in enumerate(rows)], ["", *HEADER]),
    "id": lambda rows: written([[n + 1, *row] for n, row in enumerate(rows)], ["ID", *HEADER]),
    "trailing separator": lambda rows: written(rows).replace("\n", ",\n"),
    "joined files": lambda rows: written(rows[:5]) + written(rows[5:]),
    "parquet": parquet,
    "json lines": lambda rows: "\n\n".join(
        json.dumps(dict(zip(HEADER, r, strict=True))) for r in rows
    ),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_ordinary_variant_gives_the_same_table(variant, seed):
    rows = sample(seed)
    save(VARIANTS[variant](rows))
    before = Path("file").read_bytes()
    data = data_of(TABLE)
    numbers = np.array([row[1:3] for row in rows])
    expected = np.c_[(numbers - numbers.mean(0)) / numbers.std(0), np.eye(3)[[0, 2, 1] * 4]]
    np.testing.assert_allclose(data.train.x, expected)
    assert (data.labels, data.train.y.tolist(), data.sizes.tolist()) == (
        ["ill", "well"],
        [0, 1] * 6,
        [4] * 3,
    )
    assert data.preparation.stored()["features"][2]["value"] == "Köln"
    assert Path("file").read_bytes() == before


def test_scaling_comes_from_the_training_rows_and_is_saved():
    save(written(sample()))
    data = data_of(f"{TABLE} data.test_fraction=0.25 data.features=[age] data.label=dose")
    ages = np.array([row[1] for row in sample()])
    train, test = ages[data.source_rows["train"]], ages[data.source_rows["test"]]
    assert data.task == "regression" and data.preparation.stored()["mean"] == pytest.approx(
        [train.mean()]
    )
    np.testing.assert_allclose(data.held_out["test"].x[:, 0], (test - train.mean()) / train.std())


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (2, "NaN", "file, row 6, column 'dose' holds 'NaN'"),
        (1, "", "file, row 6, column 'age' is empty"),
        (4, "", "file, row 6, column 'outcome' is empty"),
        (3, "", "file, row 6, column 'städte' is empty"),
        (1, "about 40", "row 6, column 'age' holds 'about 40' among numbers"),
        (slice(3, 4), ["a", "b"], "row 6 has 6 values"),
    ],
)
def test_a_bad_cell_is_refused_by_file_row_and_column(column, value, message, capsys):
    rows = sample()
    rows[4][column] = value
    save(written(rows))
    assert message in refused(TABLE, capsys)


def test_an_ambiguous_number_is_asked_about(capsys):
    save("x;label\n1,234;a\n5,678;b\n")
    line = "data=table data.path=file data.test_fraction=0 partition.clients=1"
    assert "data.decimal" in refused(line, capsys)
    assert data_of(f"{line} data.decimal=comma").preparation.stored()["mean"] == pytest.approx(
        [3.456]
    )
    assert data_of(f"{line} data.decimal=point").preparation.stored()["mean"] == pytest.approx(
        [3456]
    )


def test_wrong_and_explosive_columns_and_large_files_get_a_clear_message(capsys, monkeypatch):
    save(written([[f"p{n}", n, n % 2] for n in range(3000)], ["patient", "price", "ill"]))
    line = "data=table data.path=file"
    assert "one of: patient, price, ill" in refused(f"{line} data.label=sick", capsys)
    assert "'patient' has 3,000 different texts" in refused(f"{line} data.label=ill", capsys)
    assert "data.task=regression" in refused(f"{line} data.label=price", capsys)
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    assert "the limit is 1 kB" in refused(line, capsys)


def test_rows_without_a_client_are_dropped_and_counted_also_from_the_cache(capsys):
    rows = sample()
    rows[0][0] = rows[1][0] = ""
    save(written(rows))
    for _ in range(2):
        assert len(data_of(TABLE).train) == 10
        assert "dropped 2 rows" in capsys.readouterr().err


@pytest.mark.parametrize(
    "spell",
    [
        "|".join,
        lambda t: f"|{'|'.join(t)}|",
        lambda t: f"<{'><'.join(t)}>",
        json.dumps,
        repr,
        lambda t: str(np.array(t)),
    ],
)
def test_text_is_a_bag_of_the_most_frequent_words_and_tags(spell):
    rows = [("The cat, the DOG", ["b", "a"]), ("the dog\nbarks", ["b"]), ("birds", ["c", "b", "a"])]
    save(written([(text, spell(tags)) for text, tags in rows], ["text", "label"]))
    data = data_of(f"{TEXT} data.max_words=2 data.max_tags=2")
    assert (data.preparation.stored()["vocabulary"], data.labels) == (["the", "dog"], ["b", "a"])
    np.testing.assert_allclose(data.train.x.toarray(), [[2 / 4, 1 / 4], [1 / 3, 1 / 3], [0, 0]])
    assert data.train.y.toarray().tolist() == [[1, 1], [1, 0], [1, 1]]


def test_the_vocabulary_knows_nothing_of_the_held_out_clients():
    save(written([(f"common word{n}", n % 2, n) for n in range(10)], ["text", "label", "user"]))
    data = data_of("data=text data.path=file data.client=user")
    [held_out] = data.source_rows["test"]
    assert data.task == "multiclass" and len(data.sizes) == 9
    assert f"word{held_out}" not in data.preparation.stored()["vocabulary"]
    assert data.held_out["test"].x.sum() == 0.5


def test_a_stray_quote_does_not_swallow_rows(capsys):
    save('text\tlabel\nfine\ta\n"open quote\tb\nnext\ta\nclosed"\tb\n')
    assert "a quote opens in row 3" in refused(TEXT, capsys)


def test_posts_xml_gives_the_questions_and_their_owners():
    body = "&lt;p&gt;hot &amp;amp; tea&lt;/p&gt;"
    question = f'<row PostTypeId="1" Title="Tea" Body="{body}" Tags="|x|" {{}}/>'
    rows = [
        question.format('OwnerUserId="4"'),
        question.format(""),
        '<row PostTypeId="2" Body="no"/>',
    ]
    Path("Posts.xml").write_text(f"<posts>{''.join(rows)}</posts>")
    data = data_of("data=text data.path=Posts.xml data.test_fraction=0")
    assert (len(data.train), data.preparation.stored()["vocabulary"], data.labels) == (
        1,
        ["tea", "hot"],
        ["x"],
    )


def test_an_unclosed_quote_is_refused(capsys):
    save('label,text\npos,fine\nneg,"Great film\npos,next\n\n')
    assert "a quote opens in row 3" in refused(TEXT, capsys)


def test_another_alphabet_is_shown_as_it_was_read_and_can_be_named(capsys):
    save("label,text\na,привет\nb,человек\n".encode("cp1251"))
    data_of(TEXT)
    assert "ïðèâåò" in capsys.readouterr().err
    data = data_of(f"{TEXT} data.encoding=cp1251")
    assert data.preparation.stored()["vocabulary"] == ["привет", "человек"]
    assert "data.encoding" in refused(f"{TEXT} data.encoding=utf-8", capsys)
    assert "unknown encoding" in refused(f"{TEXT} data.encoding=latin-99", capsys)


@pytest.mark.parametrize("spell", [json.dumps, lambda row: str(np.array(row, float))])
def test_lists_of_0_and_1_mark_tags_by_their_place(spell):
    rows = [[1, 0, 1], [1, 1, 0], [1, 1, 0]]
    save(written([("word", spell(row)) for row in rows], ["text", "label"]))
    assert data_of(TEXT).train.y.toarray().tolist() == rows


def test_tags_may_be_joined_by_commas_once_the_task_is_named():
    save(written([("word", "b, a"), ("word", "b")], ["text", "label"]))
    assert data_of(f"{TEXT} data.task=multilabel").labels == ["b", "a"]


@pytest.mark.parametrize(("other", "rows"), [("17", 2), ("EU", 4)])
def test_na_is_a_missing_id_among_numbers_and_a_name_among_names(other, rows):
    save(
        written([(1, n % 4 // 2, [other, "NA"][n % 2]) for n in range(4)], ["x", "outcome", "site"])
    )
    assert len(data_of(TABLE).train) == rows


def test_a_column_that_counts_the_rows_is_left_out_or_asked_about(capsys):
    save(
        written(
            [(n, n, n, n // 6, 0) for n in range(12)],
            ["Unnamed: 0.1", "sample_id", "X", "outcome", "site"],
        )
    )
    message = refused(TABLE, capsys)
    assert "'X' looks like an id" in message and "data.exclude=[X]" in message


def test_one_letter_in_two_encodings_is_one_label_and_other_lookalikes_are_asked_about(capsys):
    save(
        written(
            [("踞咙晨厨 Köln", label) for label in ["é", "e\u0301", "ill", "ILL."]],
            ["text", "label"],
        )
    )
    assert "'ILL.' and 'ill', which may be one class" in refused(TEXT, capsys)
    data = data_of(f"{TEXT} data.verbatim=true")
    assert data.labels == ["ILL.", "ill", "é"] and data.preparation.stored()["vocabulary"] == [
        "köln",
        "踞咙晨厨",
    ]
    assert "'ILL.' and 'ill' count as different" in capsys.readouterr().err
