"""Splits that files' names, a column or a setting give."""

from pathlib import Path

import numpy as np
import pytest
from support import data_of, offered, refused, write_table


def folder_of(*names):
    """File number n has 10 + n rows, and its labels lie between 100 n and 100 (n + 1)."""
    for number, name in enumerate(names):
        rows = np.arange(10 + number)
        write_table(f"d/{name}", u=rows * 0.37 % 1, label=100 * number + rows + 0.5)
    return "data=table data.path=d partition.clients=2"


def files_by_split(line):
    splits = data_of(line).loaded_splits
    return {name: sorted({int(y // 100) for y in rows.y[:, 0]}) for name, rows in splits.items()}


@pytest.mark.parametrize(
    ("names", "train", "test", "clients"),
    [
        ("train.csv test.csv", [0], [1], None),
        ("Training.csv KDDTest+.txt", [0], [1], None),
        ("train.csv test.csv sample_submission.csv", [0], [1], None),
        (
            "train-00000-of-00002.csv train-00001-of-00002.csv test-00000-of-00001.csv",
            [0, 1],
            [2],
            None,
        ),
        ("a.csv b.csv a_test.csv b_test.csv", [0, 1], [2, 3], ["a", "b"]),
        ("a-train.csv b-train.csv a-test.csv", [0, 1], [2], ["a", "b"]),
        ("train_a.csv train_b.csv test_a.csv test_b.csv", [0, 1], [2, 3], ["a", "b"]),
        ("train/a.csv train/b.csv test/a.csv test/b.csv all.csv", [0, 1], [2, 3], ["a", "b"]),
        ("a/train.csv b/train.csv a/test.csv b/test.csv", [0, 1], [2, 3], ["a", "b"]),
        ("train_0.csv train_1.csv global_test.csv", [0, 1], [2], ["train_0", "train_1"]),
        ("train_1.csv train_2.csv test_1.csv", [0, 1], [2], ["1", "2"]),
        ("trainset.csv testset.csv", [0], [1], None),
        ("train_val.csv test.csv", [0], [1], None),
        ("iris_train.csv iris_test.csv iris.csv", [0], [1], None),
        ("anna.csv dev.csv", [0, 1], [0, 1], ["anna", "dev"]),
        ("latest.csv contest.csv", [0, 1], [0, 1], ["contest", "latest"]),
        ("blood_test_a.csv blood_test_b.csv", [0, 1], [0, 1], ["blood_test_a", "blood_test_b"]),
    ],
)
def test_names_give_the_splits_and_the_clients(names, train, test, clients):
    line = folder_of(*names.split())
    assert files_by_split(line) == {"train": train, "test": test}
    assert data_of(line).client_names == clients


def test_each_client_is_scored_on_its_own_test_file():
    data = data_of(folder_of("a.csv", "b.csv", "b_test.csv", "a_test.csv"))
    owners = data.find_owners()
    assert owners.names == ["a", "b"]
    assert owners.of_rows["test"].tolist() == [int(y < 300) for y in data.held_out["test"].y[:, 0]]


@pytest.mark.parametrize("seed", range(3))
def test_texts_train_on_the_training_file_under_every_seed(seed):
    write_table("d/train.csv", text=["good fun", "bad sad"] * 100, label=[1, 0] * 100)
    write_table("d/test.csv", text=["secret fun", "secret sad"] * 20, label=[1, 0] * 20)
    data = data_of(f"data=text data.path=d seed={seed}")
    assert (len(data.train), len(data.held_out["test"])) == (200, 40)
    assert "secret" not in data.preparation.stored()["vocabulary"]


def test_a_name_that_may_be_a_split_is_asked_about(capsys):
    line = folder_of("a.csv", "b.csv", "test_2024.csv")
    assert files_by_split(offered(line, capsys)[1]) == {"train": [0, 1], "test": [2]}
    assert files_by_split(f"{line} data.split=false")["train"] == [0, 1, 2]


def test_a_given_file_never_trains_even_if_it_lies_in_the_folder():
    line = f"{folder_of('a.csv', 'b.csv', 'c.csv', 'e.csv')} data.test_path=d/c.csv"
    expected = {"train": [0, 1], "test": [2], "val": [3]}
    assert files_by_split(f"{line} data.val_path=d/e*") == expected


def test_one_file_cannot_be_two_splits(capsys):
    line = folder_of("a.csv", "b.csv").replace("path=d", "path=d/a.csv")
    assert "none is left" in refused(f"{line} data.test_path=d/a.csv", capsys)
    assert "same file" in refused(f"{line} data.test_path=d/b.csv data.val_path=d/b.csv", capsys)


def test_a_test_file_without_labels_is_left_out():
    line = folder_of("train.csv")
    write_table("d/test.csv", u=[0.5, 0.7])
    assert files_by_split(line) == {"train": [0], "test": [0]}


def test_a_test_files_labels_may_be_spelled_as_in_uci_adult():
    write_table("d/train.csv", u=np.arange(20) / 7, label=["<=50K", ">50K"] * 10)
    write_table("d/test.csv", u=[0.5, 0.7], label=[">50K.", "<=50K."])
    data = data_of("data=table data.path=d")
    assert (data.labels, data.held_out["test"].y.tolist()) == (["<=50K", ">50K"], [1, 0])


def test_a_column_of_splits_is_asked_about_and_followed(capsys):
    part = ["train", "Train ", "TRAINING"] * 10 + ["valid", "dev", "Test"]
    label = np.arange(33) + np.array([0.5] * 30 + [100, 100, 200])
    line = write_table("t.csv", fold=part, u=np.arange(33) * 0.37 % 1, label=label)
    answered = offered(line, capsys)[1]
    assert files_by_split(answered) == {"train": [0], "val": [1], "test": [2]}
    assert data_of(answered).input_shape == (1,)


@pytest.mark.parametrize("cell", ["", "restval", "1"])
def test_a_cell_that_names_no_split_is_refused(cell, capsys):
    line = write_table("t.csv", fold=["train", cell, "test"], u=[0.1, 0.5, 0.2], label=[0, 1, 0])
    assert "row 3, column 'fold'" in refused(f"{line} data.split=fold", capsys)


def test_given_splits_of_libsvm_and_arrays():
    Path("svm").mkdir()
    Path("svm/a9a").write_text("1 1:0.5\n0 2:0.5\n" * 10)
    Path("svm/a9a.t").write_text("1 3:0.5\n" * 3)
    np.savez("a.npz", x_train=np.eye(20), y_train=np.arange(20) % 2)
    np.savez("b.npz", X=np.eye(20)[:3], y=[0, 1, 1])
    for line in ("libsvm data.path=svm", "arrays data.path=a.npz data.test_path=b.npz"):
        data = data_of(f"data={line}")
        assert (len(data.train), len(data.held_out["test"])) == (20, 3)


def test_several_held_out_names_that_match_no_client_are_asked_about(capsys):
    line = folder_of("blood_test.csv", "urine_test.csv", "xray.csv")
    assert files_by_split(offered(line, capsys)[1])["train"] == [0, 1, 2]


@pytest.mark.parametrize("other", ["restval", ""])
def test_a_column_of_splits_is_noticed_among_other_values(other, capsys):
    line = write_table(
        "t.csv", fold=[other] * 30 + ["train", "test"], u=np.arange(32) / 7, label=[0, 1] * 16
    )
    assert "says which rows are for training" in refused(f"{line} data.missing=fill", capsys)


@pytest.mark.parametrize("more", ["", "data.split=fold", "data.split=fold data.exclude=patient"])
@pytest.mark.parametrize("shared", [5, 20])
def test_a_given_split_that_shares_patients_with_training_is_asked_about(more, shared, capsys):
    patient, visit = np.divmod(np.arange(80), 4)
    fold = np.where((visit == 3) & (patient < shared), "test", "train")
    line = write_table(
        "t.csv", patient=patient, fold=fold, u=np.arange(80) * 0.37 % 1, label=visit % 2
    )
    message, answered = offered(f"{line} {more}", capsys)
    assert ("say nothing about new ids" in message) == (shared == 20)
    data = data_of(answered)
    assert (len(data.train), len(data.held_out["test"]), data.input_shape) == (60, shared, (1,))


def test_a_test_file_with_other_names_for_all_classes_is_refused(capsys):
    write_table("d/train.csv", u=np.arange(20) / 7, label=["No", "Yes"] * 10)
    write_table("d/test.csv", u=[0.5, 0.7], label=[0, 1])
    assert "write the labels in one way" in refused("data=table data.path=d", capsys)


def test_arrays_cannot_be_tested_on_the_training_file(capsys):
    np.savez("a.npz", x_train=np.eye(20), y_train=np.arange(20) % 2)
    assert "is data.path" in refused("data=arrays data.path=a.npz data.test_path=a.npz", capsys)
