"""Data that is laid out as people publish it."""

import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
from support import cli, data_of, offered, png, refused, write_table


def images_at(*patterns, count=5):
    """Write images whose shade is their pattern's number, from 1. `{}` counts the copies."""
    for number, pattern in enumerate(patterns, 1):
        for copy in range(count):
            path = Path("d", pattern.format(copy))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(png(np.full((4, 4), number, np.uint8)))
    return "data=images data.path=d partition.clients=2"


def described(data, split):
    """Return the set of (shade, class, client) among a split's images."""
    rows = data.loaded_splits[split]
    clients = (
        [None] * len(rows) if rows.client is None else np.array(rows.client_names)[rows.client]
    )
    return set(zip(rows.x[:, 0, 0, 0], np.array(data.labels)[rows.y], clients, strict=True))


def test_domains_above_classes_are_asked_about_and_become_clients(capsys):
    line = images_at("lab/cat/{}.png", "lab/dog/{}.png", "shop/cat/{}.png", "shop/dog/{}.png")
    data = data_of(offered(line, capsys)[1])
    expected = {(1, "cat", "lab"), (2, "dog", "lab"), (3, "cat", "shop"), (4, "dog", "shop")}
    assert described(data, "train") == expected
    assert data_of(f"{line} data.layout=class").labels == ["lab", "shop"]
    assert "must name each level" in refused(f"{line} data.layout=domain/class", capsys)


@pytest.mark.parametrize("by", ["folder", "name"])
def test_a_patients_images_stay_on_one_side(by, capsys):
    separator = "/" if by == "folder" else "-"
    line = images_at(*(f"{'ab'[n % 2]}/p{n}{separator}{{}}.png" for n in range(10)))
    line = offered(line, capsys)[1] if by == "folder" else rf"{line} data.group_pattern='p\d+'"
    data = data_of(line)
    train, test = ({row[0] for row in described(data, split)} for split in ("train", "test"))
    assert (len(train), len(test), len(train | test)) == (8, 2, 10)


@pytest.mark.parametrize("order", ["{split}/{site}", "{site}/{split}"])
def test_splits_are_found_above_or_below_the_clients(order):
    folders = [order.format(split=a, site=b) for a in ("train", "test") for b in ("n", "s")]
    line = images_at(*(f"{folder}/{label}/{{}}.png" for folder in folders for label in "ab"))
    data = data_of(f"{line} data.layout=client/class")
    assert described(data, "test") == {(5, "a", "n"), (6, "b", "n"), (7, "a", "s"), (8, "b", "s")}
    assert len(data.train) == 20


@pytest.mark.parametrize("mask", ["{}_mask.png", "../masks/{}.png"])
def test_masks_are_not_taken_for_images_and_patients_are_held_out_whole(mask, capsys):
    folders = [f"{site}_{patient}/images" for site in "ns" for patient in range(5)]
    line = images_at(*(f"{folder}/{{}}.png" for folder in folders))
    for folder, copy in ((folder, copy) for folder in folders for copy in range(5)):
        path = Path("d", folder, mask.format(copy))
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(png(np.eye(4, dtype=np.uint8)))
    data = data_of(f"{offered(line, capsys)[1]} data.client_pattern='^(.)_'")
    assert (data.task, data.client_names, data.sizes.tolist()) == (
        "segmentation",
        [*"ns"],
        [20] * 2,
    )
    assert not np.isin(data.held_out["test"].x, data.train.x).any()


def test_tiny_imagenet():
    line = images_at(
        "train/a/images/{}.png",
        "train/b/images/{}.png",
        "val/images/b{}.png",
        "val/images/a{}.png",
        "test/images/{}.png",
    )
    rows = [f"{label}{n}.png\t{label}\t0\t7\n" for label in "ab" for n in range(5)]
    Path("d/val/val_annotations.txt").write_text("".join(rows))
    listed = {(3, "b", None), (4, "a", None)}
    assert described(data_of(line), "val") == listed
    assert {row[0] for row in described(data_of(line), "test")} == {1, 2}
    data = data_of(f"{line} data.test_path=d/val")
    assert described(data, "test") == listed and "val" not in data.held_out


def test_tables_of_labels_for_each_split():
    line = images_at("train/{}.png", "test/{}.png", count=4)
    for split in ("train", "test"):
        write_table(f"d/{split}.csv", file=[f"{n}.png" for n in range(4)], label=[*"abab"])
    assert described(data_of(line), "test") == {(2, "a", None), (2, "b", None)}


def test_parquet_files_of_images_need_no_extra(capsys):
    features = {"info": {"features": {"label": {"names": ["cat", "dog"]}}}}
    Path("d/data").mkdir(parents=True)
    for split, shade in {"train": 1, "test": 3}.items():
        images = [{"bytes": png(np.full((4, 4), shade + n % 2, np.uint8))} for n in range(8)]
        table = pa.table({"image": images, "site": [*"nnnnssss"], "label": [0, 1] * 4})
        table = table.replace_schema_metadata({"huggingface": json.dumps(features)})
        pq.write_table(table, f"d/data/{split}-00000-of-00001.parquet")
    line = "data=images data.path=d data.client=site"
    expected = {(3, "cat", "n"), (4, "dog", "n"), (3, "cat", "s"), (4, "dog", "s")}
    assert described(data_of(line), "test") == expected
    assert "data=images" in offered("data=table data.path=d/data", capsys)[1]
    assert cli(f"{line} model=lr rounds=1 name=run") == 0
    assert cli("predict outputs/run d/data/test-00000-of-00001.parquet --output p.csv") == 0
    assert pd.read_csv("p.csv")["site"].tolist() == [*"nnnnssss"]


X, Y, SUBJECT = (
    np.random.default_rng(0).normal(size=(30, 3)),
    np.arange(30) % 2,
    np.arange(30) // 10,
)


@pytest.mark.parametrize("form", ["{name}_{split}.npy", "{split}_{name}.npy", "{split}/{name}.npy"])
def test_a_folder_of_arrays(form):
    for split, rows in {"train": slice(20), "test": slice(20, 30)}.items():
        for name, array in {"X": X, "y": Y}.items():
            path = Path("d", form.format(name=name, split=split))
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(path, array[rows])
    data = data_of("data=arrays data.path=d")
    assert np.array_equal(data.train.x, X[:20]) and np.array_equal(data.held_out["test"].y, Y[20:])


@pytest.mark.parametrize("kind", ["table", "arrays"])
def test_side_files_are_read_through_the_setting_that_the_refusal_names(kind, capsys):
    for split, rows in {"train": slice(20), "test": slice(20, 30)}.items():
        Path("d", split).mkdir(parents=True)
        for name, array in {"X": X, "y": Y, "subject": SUBJECT}.items():
            np.savetxt(f"d/{split}/{name}_{split}.txt", array[rows])
    message, answered = offered(f"data={kind} data.path=d", capsys)
    data = data_of(answered)
    assert "data.client=subject" in message and data.client_names == ["0", "1"]
    assert np.array_equal(data.held_out["test"].x, X[20:])


def leaf_file(x, y):
    Path("leaf.json").write_text(json.dumps({"user_data": {"u": {"x": x, "y": y}}}))
    return "data=leaf data.path=leaf.json data.test_fraction=0"


def test_of_leafs_records_only_the_text_is_read(capsys):
    rows = [
        [str(1000 + n), "Mon Feb 05", "NO_QUERY", "u", "red lamp", "training"] for n in range(6)
    ]
    for width in (5, 6):
        stored = data_of(leaf_file([row[:width] for row in rows], [0, 1] * 3)).preparation.stored()
        assert stored["vocabulary"] == ["lamp", "red"]
    message, answered = offered(leaf_file([[row[0], row[4]] for row in rows], [0, 1] * 3), capsys)
    assert "others will be left out" in message
    assert data_of(answered).preparation.stored()["vocabulary"] == ["lamp", "red"]


def test_leafs_reddit_posts_are_joined_from_their_chunks():
    chunks = [["<BOS>", "a", "b"], ["c", "<EOS>", "<PAD>"]]
    targets = {"score": 1, "target_tokens": [["a", "b", "c"], ["<EOS>", "<PAD>", "<PAD>"]]}
    data = data_of(f"{leaf_file([chunks], [targets])} model=lstm")
    write_table("t.csv", text=["a b c"])
    plain = "data=text data.path=t.csv data.task=next_token data.tokenizer=words model=lstm"
    expected = data_of(f"{plain} data.test_fraction=0 partition.clients=1")
    assert np.array_equal(data.train.y, expected.train.y) and data.task == "next_token"


def test_arff_keeps_its_nominal_attributes_and_missing_cells():
    header = (
        "% note\n@relation r\n@attribute 'a b' real\n@attribute k {1,2}\n@attribute label {n,y}\n"
    )
    Path("t.arff").write_text(header + "@data\n" + "0.5,1,n\n?,2,y\n1.5,2,y\n", newline="\r\n")
    line = "data=table data.path=t.arff data.missing=fill data.scale=none data.test_fraction=0"
    data = data_of(f"{line} partition.clients=1")
    assert data.train.x.tolist() == [[0.5, 0, 1, 0], [1, 1, 0, 1], [1.5, 0, 0, 1]]
    assert data.labels == ["n", "y"]


def test_columns_with_one_name_lose_nothing(capsys):
    line = "data=table data.path=t.csv data.scale=none data.test_fraction=0 partition.clients=1"
    Path("t.csv").write_text(" u, v, u, v, label\n0.5,1.5,0.5,2.5,a\n0.7,3.5,0.7,4.5,b\n")
    assert data_of(line).train.x.tolist() == [[0.5, 1.5, 2.5], [0.7, 3.5, 4.5]]
    Path("t.csv").write_text("u,label,label\n0.5,a,x\n0.7,b,y\n")
    assert "several columns are called 'label'" in refused(line, capsys)


@pytest.mark.parametrize(
    ("form", "setting"),
    [
        ("{}::{}::{}\n", "data.separator"),
        ("{},{},{};\n", "data.row_end"),
        ("{},{},{};;\r\n", "row_end"),
    ],
)
def test_unusual_separators_are_read_through_one_offered_command(form, setting, capsys):
    rows = [(["sit", "run"][y], *x[:2].round(3)) for x, y in zip(X, Y, strict=True)]
    Path("t.dat").write_text("".join(form.format(*row) for row in rows), newline="")
    line = "data=table data.path=t.dat data.scale=none data.test_fraction=0"
    message, answered = offered(line, capsys)
    assert setting in message and "label is guessed to be 'c1'" in message
    assert np.array_equal(data_of(answered).train.x, X[:, :2].round(3))


def test_an_offered_command_says_which_columns_it_leaves_out(capsys):
    line = write_table("t.csv", u=["x", *X[1:, 0]], v=X[:, 1], label=Y)
    assert "leaves out 'u'" in offered(line, capsys)[0]


@pytest.mark.parametrize(("name", "format"), [("it's.dta", "Stata"), ("t.mat", "MATLAB")])
def test_another_programs_file_is_named_with_a_line_that_converts_it(name, format, capsys):
    if format == "Stata":
        pd.DataFrame({"u": X[:, 0], "label": Y}).to_stata(name, write_index=False)
    else:
        scipy.io.savemat(name, {"X": X[:, :1], "y": Y})
    kind = "table" if format == "Stata" else "arrays"
    message = refused(f"data={kind} data.path=.", capsys)
    assert format in message
    exec(shlex.split(message.splitlines()[-1])[2])
    [converted] = Path().glob(f"{name}.*")
    converted = converted.rename(f"new{converted.suffix}")
    data = data_of(f"data={kind} data.path={converted} data.scale=none data.test_fraction=0")
    assert np.array_equal(data.train.x, X[:, :1])


def test_an_spss_file_is_named(capsys):
    Path("t.sav").write_bytes(b"$FL2\x00\x01")
    assert "SPSS" in refused("data=table data.path=t.sav", capsys)


@pytest.mark.parametrize("form", ["kfold/{site}/{label}", "{site}/images/{label}"])
def test_a_level_that_means_nothing_does_not_shift_the_offered_layout(form, capsys):
    folders = [form.format(site=site, label=label) for site in "ns" for label in "ab"]
    data = data_of(offered(images_at(*(f"{x}/{{}}.png" for x in folders)), capsys)[1])
    assert (data.labels, data.client_names) == (["a", "b"], ["n", "s"])


@pytest.mark.parametrize(
    ("folders", "layout"),
    [
        ("n/test n/train s", "client/class"),
        ("test n s", "client/class"),
        ("test_set train", "class"),
    ],
)
def test_test_images_are_found_in_an_uneven_tree(folders, layout):
    patterns = [f"{folder}/{label}/{{}}.png" for folder in folders.split() for label in "ab"]
    data = data_of(f"{images_at(*patterns, 'n/sample.png')} data.layout={layout}")
    assert data.labels == ["a", "b"]
    assert {row[:2] for row in described(data, "test")} == {(1, "a"), (2, "b")}
    assert data.train.x.min() == 3


def test_a_pattern_is_searched_below_a_given_folder_too():
    names = ["tr/a/n-p1", "tr/b/n-p2", "tr/a/n-p3", "tr/b/n-p4", "held-out-set/a/n-p1"]
    images_at(*(f"{name}-{{}}.png" for name in names))
    line = r"data=images data.path=d/tr data.test_path=d/held-out-set data.group_pattern='-(\w+)-'"
    assert set(data_of(line).train.x.ravel()) == {2, 3, 4}


@pytest.mark.parametrize("header", [True, ["u", "v", "w"]])
def test_side_files_with_headers_are_refused_with_the_cause(header, capsys):
    Path("d").mkdir()
    pd.DataFrame(X).to_csv("d/X_train.csv", index=False, header=header)
    pd.DataFrame(Y).to_csv("d/y_train.csv", index=False)
    for kind in ("table", "arrays"):
        assert "without a header" in refused(f"data={kind} data.path=d", capsys)


def test_texts_that_end_in_a_semicolon_are_asked_nothing():
    write_table("t.csv", repo=["a", "b"] * 10, label=[0, 1] * 10, text=["x = 1;", "f(y);"] * 10)
    assert len(data_of("data=text data.path=t.csv").train) == 18
