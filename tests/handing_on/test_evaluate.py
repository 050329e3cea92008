"""`fedrun evaluate`, against scikit-learn and against a run's own scores."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn import metrics
from support import TESTS, arrays, cli, metrics_of, png, refused, slow, speeches, write_table
from torch import nn
from torch.utils.data import TensorDataset

import fedrun
from fedrun.engine.scoring.tally import Scored, Tally
from fedrun.evaluation import bootstrap
from fedrun.evaluation.totals import BlockTotals
from fedrun.evaluation.two_classes import TwoClasses
from fedrun.tasks.multiclass import Multiclass

QUICK = "rounds=2 partition.clients=2 name=r"


def printed(line, capsys):
    capsys.readouterr()
    assert cli(line) == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def evaluated(file, capsys, more=""):
    rows = printed(f"evaluate outputs/r {file} --format csv --resamples 100 {more}", capsys)
    assert list(rows[0]) == ["metric", "value", "low", "high"]
    return {row.pop("metric"): {k: float(v or "nan") for k, v in row.items()} for row in rows}


def patients(path, seed, classes=("no", "yes"), count=90, **more):
    rng = np.random.default_rng(seed)
    y = rng.integers(len(classes), size=count)
    columns = {"x": y + rng.normal(size=count), "kind": rng.choice(["a", "b"], count)}
    return write_table(path, **columns, label=np.array(classes)[y], **more), y


def test_two_classes_match_scikit_learn(capsys):
    assert cli(f"{patients('train.csv', 0)[0]} {QUICK}") == 0
    y = patients("new.csv", 1, ("NO", "YES"))[1]
    p = np.array([float(row["p_yes"]) for row in printed("predict outputs/r new.csv", capsys)])
    false_rate, true_rate, thresholds = metrics.roc_curve(y, p, drop_intermediate=False)
    at = np.argmax(true_rate >= 0.8)
    expected = {
        "loss": metrics.log_loss(y, p),
        "accuracy": metrics.accuracy_score(y, p > 0.5),
        "macro_f1": metrics.f1_score(y, p > 0.5, average="macro"),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, p > 0.5),
        "auroc": metrics.roc_auc_score(y, p),
        "auprc": metrics.average_precision_score(y, p),
        "brier": 2 * metrics.brier_score_loss(y, p),
        "sensitivity": metrics.recall_score(y, p > 0.5),
        "specificity": metrics.recall_score(y, p > 0.5, pos_label=0),
        "precision": metrics.precision_score(y, p > 0.5),
        "mean_probability": p.mean(),
        "threshold": thresholds[at],
        "sensitivity_at_threshold": true_rate[at],
        "specificity_at_threshold": 1 - false_rate[at],
    }
    found = evaluated("new.csv", capsys, "--sensitivity 0.8")
    assert {name: found[name]["value"] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert all(x["low"] <= x["value"] <= x["high"] > x["low"] for x in found.values())
    assert (p[y == 1] >= found["threshold"]["value"]).mean() >= 0.8

    rows = printed("evaluate outputs/r new.csv --format csv --resamples 100 --by kind", capsys)
    kinds = np.array([row["kind"] for row in csv.DictReader(Path("new.csv").read_text().split())])
    by_kind = {row["kind"]: float(row["value"]) for row in rows if row["metric"] == "auroc"}
    chosen = {"(all)": kinds != "", "a": kinds == "a", "b": kinds == "b"}
    assert by_kind == pytest.approx(
        {k: metrics.roc_auc_score(y[x], p[x]) for k, x in chosen.items()}
    )
    [row] = (x for x in rows if (x["kind"], x["metric"]) == ("a", "sensitivity_at_threshold"))
    threshold = thresholds[np.argmax(true_rate >= 0.9)]
    assert float(row["value"]) == pytest.approx((p >= threshold)[(y == 1) & chosen["a"]].mean())
    rounded = evaluated("new.csv", capsys, "--sensitivity 0.8 --digits 1")["threshold"]["value"]
    assert rounded == np.floor(10 * thresholds[at]) / 10


def test_a_quantity_is_read_in_the_unit_of_the_training_labels(capsys):
    x = np.linspace(1, 2, 40)
    for name, labels in {"a": [f"{30 * v:.1f}%" for v in x], "b": (0.3 * x).round(3)}.items():
        write_table(f"{name}.csv", x=x, label=labels)
    assert cli(f"data=table data.path=a.csv {QUICK}") == 0
    assert evaluated("b.csv", capsys)["rmse"] == pytest.approx(evaluated("a.csv", capsys)["rmse"])


def test_only_the_arrays_of_the_scored_split_count(capsys):
    assert cli(f"{saved_arrays(np.arange(30) % 2)[0]} {QUICK}") == 0
    x, y = np.ones((8, 4)), np.arange(8) % 2
    np.savez("new.npz", x_test=x, y_test=y, patient=np.arange(8), patient_test=np.arange(8) // 4)
    assert cli("evaluate outputs/r new.npz data.group=patient --resamples 100") == 0
    assert "of the 2 groups" in capsys.readouterr().out
    files = {
        "no labels": {"x": x, "y_test": y},
        "no rows": {"x": x[:0], "y": y[:0]},
        "the shape []": {"x": x, "y": 1},
        "gives NaN": {"x": x * 1e300, "y": y},
    }
    for cause, saved in files.items():
        np.savez("new.npz", **saved)
        assert cause in refused("evaluate outputs/r new.npz", capsys)


@pytest.mark.parametrize("run", ["format1_table/run", "format2/private"])
def test_a_run_of_an_earlier_release_is_scored_as_it_predicts(run, capsys):
    shutil.copytree(TESTS / "runs" / run, "outputs/r")
    file = (TESTS / "runs" / run).parent / "t.csv"
    rows = printed(f"predict outputs/r {file}", capsys)
    label = fedrun.load("outputs/r").settings["data.label"] or "label"
    expected = np.mean([row["prediction"] == row[label] for row in rows])
    assert evaluated(file, capsys)["accuracy"]["value"] == pytest.approx(expected)


def test_copies_within_a_group_do_not_narrow_the_interval(capsys):
    data, _ = patients("train.csv", 0, patient=np.arange(90) // 3)
    assert cli(f"{data} data.group=patient {QUICK}") == 0
    patients("once.csv", 1, count=40, patient=np.arange(40))
    header, *lines = Path("once.csv").read_text().splitlines()
    Path("copied.csv").write_text("\n".join([header, *lines * 9]))
    once, copied = (evaluated(file, capsys)["loss"] for file in ("once.csv", "copied.csv"))
    assert copied == pytest.approx(once)
    by_row = evaluated("copied.csv", capsys, "data.group=false")["loss"]
    assert by_row["high"] - by_row["low"] < (once["high"] - once["low"]) / 2
    patients("no_ids.csv", 1)
    assert "data.group=false" in refused("evaluate outputs/r no_ids.csv", capsys)


def split_tables(label, **more):
    rng = np.random.default_rng(0)
    for name in ("a", "b"):
        x = rng.normal(size=60)
        columns = {key: make(rng, x) for key, make in (more | {"label": label}).items()}
        write_table(f"{name}.csv", x=x, **columns)
    return "data=table data.path=a.csv data.test_path=b.csv", "b.csv"


def classes(_rng, x):
    return np.digitize(x, [-0.5, 0.5])


def images(has_masks=False):
    rng = np.random.default_rng(0)
    for split, number in np.ndindex(2, 12):
        folder = Path("pictures", ["train", "test"][split], "" if has_masks else "ab"[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(8, 8), dtype=np.uint8)
        (folder / f"{number}.png").write_bytes(png(pixels))
        if has_masks:
            (folder / f"{number}_mask.png").write_bytes(png((pixels > 99) * np.uint8(255)))
    more = "data.mask={stem}_mask.png model=unet model.depth=1" if has_masks else "model=lr"
    return f"data=images data.path=pictures {more}", "pictures/test"


def saved_arrays(y, more=""):
    x = np.random.default_rng(0).integers(1, 9, size=(30, 4)) * (1 if more else 100.0)
    return f"{arrays(x[:20], y[:20], x_test=x[20:], y_test=y[20:])} {more}", "data.npz"


def libsvm():
    lines = [f"{n % 2 * 2 - 1} 1:{n % 2} 2:{n % 5}" for n in range(20)]
    Path("a").write_text("\n".join(lines))
    Path("b").write_text("\n".join(lines[5:]))
    return "data=libsvm data.path=a data.test_path=b", "b"


def texts(more):
    Path("b.csv").write_text(speeches().read_text().replace("to", "be"))
    return f"data=text data.path=speeches.csv data.test_path=b.csv {more}", "b.csv"


def with_settings(case, more):
    return f"{case[0]} {more}", case[1]


CASES = {
    "classes": lambda: split_tables(classes),
    "positive": lambda: with_settings(split_tables(classes), "data.positive=[1,2]"),
    "scaled targets": lambda: split_tables(lambda rng, x: 500 + 90 * x + rng.normal(size=60)),
    "tags": lambda: split_tables(lambda rng, x: ["a|b" if value > 0 else "c" for value in x]),
    "survival": lambda: with_settings(
        split_tables(lambda _, x: np.exp(-x), event=lambda rng, _: rng.integers(2, size=60)),
        "data.event=event",
    ),
    "forecast": lambda: with_settings(
        split_tables(lambda _, x: x.cumsum(), t=lambda rng, x: rng.permutation(60) + -999 * x[0]),
        "data.time=t data.window=3 data.horizon=2",
    ),
    "own loss": lambda: with_settings(
        split_tables(classes), "task=custom task._target_=torch.nn.CrossEntropyLoss"
    ),
    "images": images,
    "masks": lambda: images(has_masks=True),
    "arrays": lambda: saved_arrays(np.arange(30) % 3 + 5),
    "one-hot": lambda: saved_arrays(np.eye(3)[np.arange(30) % 3]),
    "token ids": lambda: saved_arrays(np.arange(30) % 8 + 1, "task=next_token model=lstm"),
    "libsvm": libsvm,
    "words": lambda: texts(""),
    "next token": lambda: texts("task=next_token model=lstm data.max_length=6"),
}
SLOW = ("positive", "one-hot", "token ids", "words", "libsvm")


@pytest.mark.parametrize("case", [slow(name) if name in SLOW else name for name in CASES])
def test_the_test_split_as_a_file_gets_the_runs_own_scores(case, capsys):
    line, file = CASES[case]()
    assert cli(f"{line} partition=iid {QUICK} client.epochs=1") == 0
    last = metrics_of("outputs/r")[-1]
    expected = {tag[5:]: x for tag, x in last.items() if tag[:5] == "test/" and "client" not in tag}
    found = evaluated(file, capsys)
    if case == "survival":  # Cox's loss depends on the rows that share a batch.
        assert "loss" not in found
        del expected["loss"]
    assert {name: found[name]["value"] for name in expected} == pytest.approx(expected, 1e-4, 1e-6)


def test_each_row_is_scored_by_its_clients_own_model(capsys):
    for name, seed in {"a": 0, "b": 1}.items():
        patients(f"{name}.csv", seed, site=["north", "south", "south"] * 30)
    line = "data=table data.path=a.csv data.test_path=b.csv data.client=site data.scale=client"
    assert cli(f"{line} algo=local rounds=2 name=r") == 0
    expected = metrics_of("outputs/r")[-1]["personal/loss"]
    assert evaluated("b.csv", capsys)["loss"]["value"] == pytest.approx(expected)


def test_a_model_that_was_an_object_is_scored_from_python():
    x, y = torch.randn(40, 3), torch.arange(40) % 2
    data = {"train": TensorDataset(x[:20], y[:20]), "test": TensorDataset(x[20:], y[20:])}
    parts = {"data": data, "model": nn.Linear(3, 1), "task": nn.BCEWithLogitsLoss()}
    result = fedrun.run(parts | {"rounds": 1, "partition.clients": 2})
    np.savez("new.npz", x=x[20:], y=y[20:])
    found = fedrun.evaluate(result, "new.npz", resamples=100)
    for name in ("loss", "auroc"):
        assert found[name].value == pytest.approx(result.metrics[-1][f"test/{name}"])
    assert found["loss"].high - found["loss"].low > 0.01
    assert fedrun.evaluate(result, data["test"], resamples=100) == found


@pytest.mark.parametrize("key", ["label", "grade"])
def test_a_dataset_of_dicts_is_scored_by_its_groups(key):
    items = [{"image": torch.randn(3), key: n % 2, "patient": f"p{n // 4}"} for n in range(40)]
    data = {"data": {"train": items[:20], "test": items[20:]}, "data.group": "patient"}
    data |= {"data.label": key} if key == "grade" else {}
    result = fedrun.run(data | {"rounds": 1, "partition.clients": 2})
    found = fedrun.evaluate(result, items[20:], resamples=100)["loss"]
    assert found.value == pytest.approx(result.metrics[-1]["test/loss"])
    assert fedrun.evaluate(result, items[20:] * 3, resamples=100)["loss"] == pytest.approx(found)


def test_bad_files_get_a_message_and_text_stays_text(capsys):
    assert cli(f"{patients('train.csv', 0)[0]} {QUICK}") == 0
    patients("other.csv", 1, ("no", "maybe"))
    assert "'maybe'" in refused("evaluate outputs/r other.csv", capsys)
    write_table("unlabelled.csv", x=[1, 2], kind=["a", "b"])
    assert "data.label" in refused("evaluate outputs/r unlabelled.csv", capsys)
    assert "--sensitivity" in refused("evaluate outputs/r train.csv --sensitivity 90", capsys)
    patients("new.csv", 1, ("no", "yes", "?"), note=["=1+1", "<b>"] * 45)
    for form, text in {"csv": "'=1+1,", "html": "&lt;b&gt;", "latex": r"\textless{}b"}.items():
        assert cli(f"evaluate outputs/r new.csv --by note --format {form} --resamples 100") == 0
        output = capsys.readouterr()
        assert text in output.out and "rows have no label" in output.err
    assert cli("evaluate outputs/r train.csv --resamples 100") == 0
    assert "too good" in capsys.readouterr().err


def simulated_rows(rng, groups, size, temperature):
    """Rows of one group share a part of their logit, and most of the noise of their labels."""
    logits = 1.5 * (rng.normal(size=(groups, 1)) + rng.normal(size=(groups, size))).ravel() / 2**0.5
    own, shared = rng.random(groups * size), rng.random(groups).repeat(size)
    y = np.where(rng.random(groups * size) < 0.7, shared, own) < expit(logits)
    outputs = torch.tensor(np.c_[0 * logits, logits * temperature])
    return outputs, torch.eye(2).double()[y * 1], np.arange(groups).repeat(size)


def estimates(outputs, targets, blocks, resamples, rng):
    def tally(rows):
        tallied = Tally(Multiclass())
        tallied.add(Scored(outputs[rows], targets[rows], rows.sum(), None, {}))
        return tallied

    totals = BlockTotals((block, tally(blocks == block)) for block in range(blocks.max() + 1))
    two_classes = TwoClasses(totals.of_all_rows()[1], sensitivity=0.9)
    return bootstrap.estimate(totals, Multiclass(), two_classes, resamples, rng)


def coverage(groups, size, temperature, repeats, resamples):
    rng = np.random.default_rng(0)
    *population, ids = simulated_rows(rng, 2_000_000 // size, size, temperature)
    truth = estimates(*population, 0 * ids, 0, rng)
    names = [name for name in truth if name != "sensitivity_at_threshold"]  # Its truth varies.
    hits = []
    for _ in range(repeats):
        *rows, ids = simulated_rows(rng, groups, size, temperature)
        found = estimates(*rows, bootstrap.deal_into_blocks(ids, rng), resamples, rng)
        hits.append([found[name].low <= truth[name].value <= found[name].high for name in names])
    return dict(zip(names, np.mean(hits, 0).tolist(), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "size", "temperature"), [(200, 1, 1), (60, 8, 2)])
def test_the_intervals_cover_the_truth_95_times_in_100(groups, size, temperature):
    found = coverage(groups, size, temperature, repeats=400, resamples=400)
    print(found)
    # The standard error of 400 repeats is 0.011. The interval of the ECE errs on the safe side.
    assert found.pop("ece") > 0.92
    assert all(0.915 < share < 0.985 for share in found.values()), found
