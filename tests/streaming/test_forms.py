"""The forms in which users have their data, models and losses, and what is said about mistakes."""

import csv
import io
import os
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toy_datasets as toys
from sklearn import metrics
from support import assert_close, assert_same_run, cli, model_of, refused
from torch import nn
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)

import fedrun
from fedrun.support.tags import lower_is_better

ARRAYS = {name: torch.tensor(values) for name, values in toys.blob_arrays().items()}
X, Y = ARRAYS["x_train"], ARRAYS["y_train"]
SMALL = {"rounds": 2, "device": "cpu", "client.epochs": 1, "client.lr": 0.05, "precision": "fp64"}


def run(data, model=None, **more):
    return fedrun.run(SMALL | {"data": data, "model": model or nn.Linear(4, 3)} | more)


def predictions(result, capsys, **arrays):
    np.savez("new.npz", **arrays)
    capsys.readouterr()
    assert cli(f"predict {result.folder} new.npz") == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


@pytest.mark.parametrize("task", ["auto", nn.BCEWithLogitsLoss()])
@pytest.mark.parametrize("labels", [lambda y: y, lambda y: y.float()[:, None]])
def test_one_logit_is_a_binary_classifier(task, labels, capsys):
    y = Y % 2
    data = {"train": toys.Plain(X, labels(y)), "test": toys.Plain(X, labels(y))}
    result = run(data, nn.Linear(4, 1), task=task)
    logits, last = result.model()(X).detach()[:, 0], result.metrics[-1]
    assert last["test/loss"] == pytest.approx(metrics.log_loss(y, logits.sigmoid()))
    assert last["test/auroc"] == pytest.approx(metrics.roc_auc_score(y, logits))
    assert last["test/macro_f1"] == pytest.approx(metrics.f1_score(y, logits > 0, average="macro"))
    rows = predictions(result, capsys, x=X)
    assert [float(row["p_1"]) for row in rows] == pytest.approx(logits.sigmoid().tolist())


def test_one_probability_is_a_binary_classifier_too_but_not_under_a_loss_of_the_users():
    model, data = (
        nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()),
        toys.Plain(X, (Y % 2).double()[:, None]),
    )
    undone, as_given = run(data, model, name="a"), run(data, model, task=nn.BCELoss(), name="b")
    assert_close(model_of(undone.folder), model_of(as_given.folder), 1e-10)
    assert "test/accuracy" in undone.metrics[-1] and "test/accuracy" not in as_given.metrics[-1]


@pytest.mark.parametrize("task", ["auto", nn.CrossEntropyLoss()])
def test_logits_are_taken_from_the_outputs_and_may_know_more_classes(task, capsys):
    result = run(toys.blobs(), toys.WithLogits(4, 5), task=task)
    logits = result.model()(ARRAYS["x_test"]).logits
    expected = F.cross_entropy(logits, ARRAYS["y_test"]).item()
    assert result.metrics[-1]["test/loss"] == pytest.approx(expected)
    rows = predictions(result, capsys, x=ARRAYS["x_test"])
    assert [int(row["prediction"]) for row in rows] == logits.argmax(1).tolist()


@pytest.mark.parametrize(("task", "factor"), [("auto", 2), (nn.MSELoss(), 1)])
def test_inputs_alone_are_their_own_targets(task, factor):
    images = X.view(-1, 2, 2)
    result = run({"train": TensorDataset(images), "test": list(images)}, nn.Linear(2, 2), task=task)
    error = F.mse_loss(result.model()(images), images).item()
    assert result.metrics[-1]["test/loss"] == pytest.approx(factor * error)


@pytest.mark.parametrize(
    ("targets", "tag"), [(X[:, :3], "test/rmse"), ((X[:, :3] > 0).float(), "test/recall_at_5")]
)
def test_quantities_and_tags_need_no_task(targets, tag):
    model = nn.Linear(4, 3)
    as_arrays = run({"x_train": X.numpy(), "y_train": targets.numpy()}, model, name="arrays")
    assert_same_run(run(toys.Plain(X, targets), model).folder, as_arrays.folder, 1e-10)
    assert tag in as_arrays.metrics[-1]


def test_a_plain_loss_gets_the_targets_of_arrays_as_they_are():
    seen = set()

    def loss(outputs, targets):
        seen.update(targets.tolist())
        return (outputs[:, 0] - targets) ** 2

    # The set is shared, since a function is not copied.
    run({"x_train": X.numpy(), "y_train": 3 * Y.numpy() - 2}, nn.Linear(4, 1), task=loss)
    assert seen == {-2, 1, 4}


def test_dict_items_name_their_label_their_client_and_their_inputs():
    def item(row):
        return {"x": X[row], "grade": Y[row], "site": "ab"[row // 30], "path": Path("ignored")}

    data = {"train": [*map(item, range(60))], "test": [*map(item, range(60))]}
    halves = {"a": toys.Plain(X[:30], Y[:30]), "b": toys.Plain(X[30:], Y[30:])}
    model = nn.Linear(4, 3)
    named = run(data | {"label": "grade", "client": "site", "features": ["x"]}, model, name="a")
    assert_same_run(named.folder, run({"train": halves, "test": halves}, model, name="b").folder)


def test_a_model_with_one_argument_gets_the_dict_and_predict_takes_its_keys(capsys):
    class Whole(toys.TwoHeads):
        def forward(self, batch):
            return super().forward(**batch)

    result = run(toys.patients(), Whole(), task=toys.two_losses)
    x = {"image": torch.randn(3, 5).double(), "age": torch.rand(3, 1).double()}
    rows, expected = predictions(result, capsys, **x), result.model()(x)
    assert [float(row["output_1_3"]) for row in rows] == pytest.approx(expected[0][:, 2].tolist())
    assert [float(row["output_2"]) for row in rows] == pytest.approx(expected[1][:, 0].tolist())
    np.savez("new.npz", image=x["image"])
    assert "age: float32[1, 1]" in refused(f"predict {result.folder} new.npz", capsys)


def test_further_splits_are_scored_and_the_servers_is_not(capsys):
    data = toys.blobs()
    model, server = nn.Linear(4, 3), toys.Plain(X, Y)
    result = run(data | {"drift": data["test"], "val": data["train"], "server": server}, model)
    last = result.metrics[-1]
    assert last["drift/accuracy"] == last["test/accuracy"] != last["val/accuracy"]
    assert not lower_is_better("drift/accuracy", {}) and "server/loss" not in last
    without = run(data | {"val": data["train"]}, model, name="without").metrics[-1]
    assert without["test/loss"] == last["test/loss"]  # FedAvg does not train on the server's rows.
    personal = run(data | {"other": data["test"]}, model, algo="local", name="local").metrics[-1]
    assert "personal/other/loss" in personal


def test_a_sweep_takes_datasets_that_differ_in_one_unsampled_item():
    changed = X.clone()
    changed[1] += 5
    data = [{"train": toys.Plain(x, Y), "test": toys.Plain(X, Y)} for x in (X, changed)]
    a, b = fedrun.sweep(SMALL | {"data": data})
    assert a.metrics[-1]["test/loss"] != b.metrics[-1]["test/loss"]


@pytest.mark.parametrize(
    "changed", [(X + 1, Y), (X[:-1], Y[:-1]), (X, Y.index_fill(0, torch.tensor(1), 0))]
)
def test_other_items_labels_or_lengths_do_not_resume(changed):
    model = nn.Linear(4, 3)
    run(toys.Plain(X, Y), model, name="a")
    with pytest.raises(fedrun.UsageError, match="other data"):
        run(toys.Plain(*changed), model, name="a", rounds=3)


def test_listed_labels_equal_those_that_are_read():
    whole, rows = TensorDataset(X, Y), [*range(59, 0, -2)]
    listed = ConcatDataset([Subset(whole, rows), whole])
    model = nn.Linear(4, 3)
    assert_same_run(
        run(listed, model).folder,
        run(toys.Plain(*zip(*listed, strict=True)), model, name="b").folder,
    )


def test_it_is_said_when_transforms_cannot_be_seeded_or_reach_held_out_rows(capsys):
    class Wild(toys.Plain):
        def __getitem__(self, index):
            return X[index] + os.urandom(1)[0] / 255, Y[index]

    run(Wild(X))
    said = " ".join(capsys.readouterr().err.split())
    assert "cannot be repeated exactly" in said and "scored with its random transforms" in said


class Stream(IterableDataset):
    def __iter__(self):
        return iter(())


class Failing(toys.Plain):
    def __getitem__(self, index):
        return X[index + 100 * (index == 41)], X[index, :3]


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, outputs, targets):
        if self.training:
            self.centre += outputs.detach().mean(0)
        return F.cross_entropy(outputs - self.centre, targets)


MODEL = nn.Linear(4, 3)
RAGGED = [(torch.zeros(4 + (row == 59)), row % 3) for row in range(60)]
MISTAKES = [
    ({"data": DataLoader(toys.Plain(X, Y))}, r"Give its \.dataset"),
    ({"data": Stream()}, "__len__ and __getitem__"),
    ({"data": {"north": toys.Plain(X, Y)}}, "needs a split 'train'"),
    ({"data": toys.blobs() | {"time": toys.Plain(X, Y)}}, "uses the name 'time'"),
    ({"data": {"train": (X, Y)}}, "TensorDataset"),
    ({"data": toys.Plain(X, X, Y)}, "item 0 of train: it has 3 parts"),
    ({"data": {"train": {"a": RAGGED}}}, r"item 59 of train\['a'\] is \(float32\[5\], int\)"),
    ({"data": Failing(X)}, r"item 41 of train fails in .*test_forms.py, line \d+: IndexError"),
    (
        {"data": Failing(X), "task": nn.MSELoss(), "engine.loaders": 1, "data.test_fraction": 0},
        "item 41 of train fails",
    ),
    ({"data": toys.Plain(X, Y - 1)}, "item 0 of train has the label -1"),
    ({"data": {"train": [{"x": X[0], "y": 0}], "label": "z"}}, "data.label=z is not among"),
    ({"data": toys.patients()}, "Give yours as `task`"),
    ({"data": toys.patients(), "task": toys.two_losses}, r"\{image: float64\[3, 5\], age"),
    ({"model": nn.Linear(4, 2)}, r"gives \[3, 2\], and the labels need \[3, 3\]"),
    ({"model": nn.LSTM(4, 3)}, "For outputs of any structure"),
    (
        {"data": toys.Plain(X, X[:, 0]), "model": nn.Linear(4, 1), "task": nn.MSELoss()},
        r"outputs float64\[7, 1\] and the targets float64\[7\]",
    ),
    ({"task": nn.CrossEntropyLoss(reduction="sum")}, "client.reduction=sum"),
    ({"task": lambda z, y: F.cross_entropy(z, y, reduction="sum")}, "so it is a sum"),
    (
        {"task": lambda z, y: F.cross_entropy(z, y) + MODEL.kl, "model": MODEL},
        "refers to the model",
    ),
    ({"task": lambda z, y: F.cross_entropy(z * MODEL.bias, y)}, "not in the model that"),
    ({"task": Centred()}, "changes its own tensors"),
    ({"task": nn.Bilinear(3, 1, 1)}, "has parameters"),
    ({"task": lambda outputs, y: outputs.sum(0)}, r"it gives float64\[3\] for 7 rows"),
    ({"task": lambda outputs, y: outputs.detach().mean()}, "has no gradient"),
    ({"task": nn.CrossEntropyLoss(), "client.class_weight": "balanced"}, "a loss for each row"),
    ({"task.metrics": lambda outputs, y: 0.5}, "must return a dict"),
    ({"data.unit_norm": True}, "need all rows in memory"),
]


@pytest.mark.parametrize(
    ("settings", "message"), MISTAKES, ids=[str(n) for n in range(len(MISTAKES))]
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(fedrun.UsageError, match=message):
        fedrun.run(SMALL | {"data": toys.blobs(), "model": nn.Linear(4, 3)} | settings)


def test_items_of_different_shapes_train_one_by_one():
    items = [(torch.randn(2 + row % 3, 4), torch.randn(2 + row % 3, 3)) for row in range(20)]
    result = run({"train": items, "test": items}, task=nn.MSELoss(), **{"client.batch_size": 1})
    losses = [F.mse_loss(result.model()(x.double()), y.double()).item() for x, y in items]
    assert result.metrics[-1]["test/loss"] == pytest.approx(np.mean(losses))


def test_a_run_that_diverges_on_nan_names_the_item(capsys):
    x = X.clone()
    x[41, 2] = torch.nan
    assert run({"train": toys.Plain(x, Y), "test": toys.blobs()["test"]}).status == "diverged"
    assert "NaN or infinity, in item 41 of train" in capsys.readouterr().err


def test_a_task_of_the_users_may_take_trees_and_write_its_own_predictions(capsys):
    class Both(fedrun.Task):
        def loss(self, outputs, targets):
            return toys.two_losses(outputs, targets)

        def predict(self, model, inputs, data):
            return {"twice": 2 * model(inputs)[1]}

    model = toys.TwoHeads()
    result = run(toys.patients(), model, task=Both(), name="a")
    assert_same_run(result.folder, run(toys.patients(), model, task=toys.two_losses).folder)
    assert list(predictions(result, capsys, image=np.ones((1, 5)), age=np.ones((1, 1)))[0]) == [
        "twice"
    ]


def test_metrics_beside_a_built_in_task_get_class_numbers():
    def hits(outputs, targets):
        return {"hits": outputs.argmax(1) == targets}

    last = fedrun.run(SMALL | {"task.metrics": hits}).metrics[-1]
    assert last["test/hits"] == last["test/accuracy"]


def test_a_mean_over_several_clients_is_not_passed_off_as_each_clients():
    halves = {"a": toys.Plain(X[:30], Y[:30]), "b": toys.Plain(3 * X[30:], Y[30:])}
    data = {"train": halves, "test": halves}
    mean = run(data, MODEL, task=nn.CrossEntropyLoss(), name="mean").metrics[-1]
    rows = run(data, MODEL, task=nn.CrossEntropyLoss(reduction="none")).metrics[-1]
    worst = max(mean["clients/loss/a"], mean["clients/loss/b"])
    assert rows["test/client_worst_tenth_loss"] == pytest.approx(worst)
    assert "test/client_worst_tenth_loss" not in mean and "test/client_mean_accuracy" in mean


def test_a_single_input_goes_to_the_argument_of_its_name_or_stays_in_its_dict(capsys):
    class Either(nn.Linear):
        def forward(self, image=None, audio=None):
            return super().forward(audio)

    class Looking(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["audio"])

    items = [{"audio": x, "label": y} for x, y in zip(X, Y, strict=True)]
    for model in (Either(4, 3), Looking(4, 3)):
        result = run({"train": items}, model, name=type(model).__name__)
        assert len(predictions(result, capsys, x=X)) == 60


def test_a_batch_object_that_the_model_changes_is_scored_afresh():
    class Changing(nn.Linear):
        def forward(self, graph):
            graph.x = graph.x.double() + 1
            return super().forward(graph.x)

    def collate(items):
        x, y = default_collate(items)
        return SimpleNamespace(x=x), y

    result = run(toys.blobs() | {"collate": collate}, Changing(4, 3))
    logits = result.model()(SimpleNamespace(x=ARRAYS["x_test"]))
    expected = F.cross_entropy(logits, ARRAYS["y_test"]).item()
    assert result.metrics[-1]["test/loss"] == pytest.approx(expected)


def test_a_collate_may_be_for_training_alone_and_is_fingerprinted(capsys):
    def mixing(strength):
        def collate(items):
            x, y = default_collate(items)
            return x.lerp(x.roll(1, 0), strength * torch.rand(()).item()), y

        return collate

    run(toys.blobs() | {"collate": mixing(0.5)}, MODEL, name="everywhere")
    assert "test is scored with a random transform" in capsys.readouterr().err
    result = run(toys.blobs() | {"collate": {"train": mixing(0.5)}}, MODEL, name="a")
    expected = F.cross_entropy(result.model()(ARRAYS["x_test"]), ARRAYS["y_test"]).item()
    assert result.metrics[-1]["test/loss"] == pytest.approx(expected)
    with pytest.raises(fedrun.UsageError, match="other data"):
        run(toys.blobs() | {"collate": {"train": mixing(0.1)}}, MODEL, name="a")


def test_a_collate_may_make_several_rows_of_an_item():
    def two_views(items):
        x, y = default_collate(items)
        return torch.cat([x, -x]), torch.cat([y, y])

    data = toys.blobs() | {"collate": two_views}
    result = run(data, MODEL, task=nn.CrossEntropyLoss(reduction="none"))
    x, y = two_views(list(data["test"]))
    expected = F.cross_entropy(result.model()(x), y).item()
    assert result.metrics[-1]["test/loss"] == pytest.approx(expected)


def test_outputs_that_do_not_begin_with_the_rows_are_not_predicted(capsys):
    class RowsLast(nn.Linear):
        def forward(self, x):
            return super().forward(x).T

    result = run(toys.blobs(), RowsLast(4, 3), task=lambda z, y: F.cross_entropy(z.T, y))
    np.save("x.npy", X[:3])
    assert "for 2 rows" in refused(f"predict {result.folder} x.npy", capsys)


class Rows:
    """A lazy x_train, as a class with __getitem__."""

    def __init__(self, x):
        self.x, self.reads = x, 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.reads += 1
        return self.x[index]


@pytest.mark.parametrize("form", ["memmap", "h5py", "class"])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_lazy_x_train_is_read_as_needed_with_the_same_result(form, dtype, monkeypatch, capsys):
    monkeypatch.setattr("fedrun.data.readers.arrays._MAX_BYTES_READ_WHOLE", 100)
    x = (np.random.default_rng(0).random((60, 5, 5)) * (255 if dtype is np.uint8 else 1)).astype(
        dtype
    )
    np.save("x.npy", x)
    with h5py.File("x.h5", "w") as file:
        lazy = {
            "memmap": np.load("x.npy", "r"),
            "h5py": file.create_dataset("x", data=x),
            "class": Rows(x),
        }
        settings = SMALL | {"model": "mlp", "model.width": 4}
        result = fedrun.run(settings | {"data": {"x_train": lazy[form], "y_train": Y.numpy()}})
    assert "engine.loaders" in capsys.readouterr().out
    whole = fedrun.run(settings | {"data": {"x_train": x, "y_train": Y.numpy()}, "name": "whole"})
    assert_same_run(result.folder, whole.folder, 1e-10)
    assert len(predictions(result, capsys, x=x)) == 60
