"""Personal models and scores by client, against plain loops and scikit-learn."""

import copy
import csv
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from plain import Loop, assert_equals_a_plain_loop
from sklearn import metrics as sk
from sklearn.utils.class_weight import compute_sample_weight
from support import (
    arrays,
    assert_same_run,
    cli,
    data_of,
    metrics_of,
    record_of,
    refused,
    simulate,
)

from fedrun.engine.machine.spill import DiskStore
from fedrun.engine.setup.needs import ResourceNeeds
from fedrun.tasks.scores import ranking_metrics

NORMED = "model=custom model._target_=toy_parts.normed"
EXACT = "precision=fp64 client.epochs=2 client.batch_size=8"
RNG = np.random.default_rng(0)
NAMES = np.array(["=north", "east", "süd"])
SITE, TEST_SITE = np.repeat([0, 1, 2], [30, 14, 22]), np.repeat([2, 0, 1], [12, 9, 5])
X, TEST_X = RNG.normal(size=(66, 4)) + SITE[:, None], RNG.normal(size=(26, 4)).round()
Y, TEST_Y = (X[:, 0] > 1.5).astype(int), RNG.integers(2, size=26) * (TEST_SITE != 1)


def sites(test_names=NAMES[TEST_SITE]):
    return arrays(X, Y, NAMES[SITE], x_test=TEST_X, y_test=TEST_Y, client_test=test_names)


def by_scikit_learn(outputs, y):
    p, guess = outputs.softmax(1)[:, 1].numpy(), outputs.argmax(1).numpy()
    return {
        "loss": F.cross_entropy(outputs, torch.tensor(y)).item(),
        "accuracy": sk.accuracy_score(y, guess),
        "macro_f1": sk.f1_score(y, guess, average="macro"),
        "balanced_accuracy": sk.balanced_accuracy_score(y, guess),
        "auroc": sk.roc_auc_score(y, p),
        "auprc": sk.average_precision_score(y, p),
    }


@torch.no_grad()
def assert_personal_scores(run, models):
    x = torch.tensor(TEST_X)
    outputs = torch.stack([models[site].eval()(x)[row] for row, site in enumerate(TEST_SITE)])
    for name, value in by_scikit_learn(outputs, TEST_Y).items():
        assert run.metrics[-1][f"personal/{name}"] == pytest.approx(value, abs=1e-9)
    site_scores = by_scikit_learn(outputs[TEST_SITE == 2], TEST_Y[TEST_SITE == 2])
    assert run.metrics[-1]["clients/auroc/süd"] == pytest.approx(site_scores["auroc"])


@pytest.mark.parametrize("batched", ["", "engine.batch_clients=1"])
@pytest.mark.parametrize(("algo", "local"), [("fedper", "4."), ("fedbn", "2."), ("local", "")])
def test_kept_layers_train_and_score_as_in_a_plain_loop(algo, local, batched):
    kind = type("Keeping", (Loop,), {"local": (local,)})
    line = f"{sites()} {NORMED} {EXACT} algo={algo} {batched}"
    run, loop = assert_equals_a_plain_loop(line, kind, rounds=3)
    models = [copy.deepcopy(loop.model) for _ in NAMES]
    for model, previous in zip(models, loop.previous.values(), strict=True):
        kept = {k: v for k, v in previous.state_dict().items() if k.startswith(local)}
        model.load_state_dict(kept, strict=False)
    assert_personal_scores(run, models)
    assert not any(tag.startswith("test/") for tag in run.metrics[-1])


def test_fine_tuning_scores_a_tuned_copy_and_leaves_training_alone():
    line = f"{sites()} {NORMED} {EXACT} eval.finetune_epochs=2"
    run, loop = assert_equals_a_plain_loop(line, rounds=2)
    assert_personal_scores(run, [loop.train(2, client) for client in range(3)])


def test_balanced_classes_weigh_as_in_scikit_learn():
    class Weighted(Loop):
        def backward(self, model, x, y, client):
            labels = Y[client == SITE]
            by_class = dict(zip(labels, compute_sample_weight("balanced", labels), strict=True))
            weights = torch.tensor([by_class[label] for label in y.tolist()])
            (F.cross_entropy(model(x), y, reduction="none") * weights).mean().backward()

    for model in ("lr", "mlp"):
        line = f"{sites()} {EXACT} model={model} client.class_weight=balanced"
        assert_equals_a_plain_loop(line, Weighted)


@pytest.mark.parametrize("seed", range(20))
def test_rankings_equal_scikit_learns_with_ties(seed):
    rng = np.random.default_rng(seed)
    scores, y = rng.normal(size=40).round(seed % 3), np.arange(40) < rng.integers(1, 39)
    expected = {
        "auroc": sk.roc_auc_score(y, scores),
        "auprc": sk.average_precision_score(y, scores),
    }
    assert ranking_metrics(torch.tensor(scores), torch.tensor(y)) == pytest.approx(expected)


def table(folder):
    with Path(folder, "clients.csv").open() as file:
        return {row["client"]: row for row in csv.DictReader(file)}


def test_clients_that_never_train_stand_apart_and_an_undefined_score_is_empty():
    names = np.where(TEST_SITE == 2, "west", NAMES[TEST_SITE])
    assert cli(f"{sites(names)} algo=ditto rounds=2 name=a") == 0
    rows, last = table("outputs/a"), metrics_of("outputs/a")[-1]
    assert list(rows) == ["'=north", "east", "west"] and rows["east"]["auroc"] == ""
    assert (rows["west"]["examples"], rows["west"]["train_examples"]) == ("12", "0")
    assert last["unseen/loss"] == pytest.approx(float(rows["west"]["loss"]))
    pooled = (9 * float(rows["'=north"]["loss"]) + 5 * float(rows["east"]["loss"])) / 14
    assert last["personal/loss"] == pytest.approx(pooled)


def test_personal_models_need_held_out_rows_of_their_own(capsys):
    line = f"{arrays(X, Y, SITE)} data.test_fraction=0.3 data.split_by=client algo=local"
    assert "data.split_by=row" in refused(line, capsys)


@pytest.mark.parametrize("partition", ["shards", "dirichlet partition.alpha=0.1"])
def test_dealt_clients_get_held_out_rows_with_their_own_label_mix(partition):
    data = data_of(f"partition={partition} partition.clients=10")
    owner, y = data.find_owners().of_rows["test"], data.held_out["test"].y
    trained = np.stack([np.bincount(data.targets_of(i), minlength=10) for i in range(10)])
    held = np.stack([np.bincount(y[owner == i], minlength=10) for i in range(10)])
    assert np.abs(held - trained / trained.sum(0) * held.sum(0)).max() < 1


@pytest.mark.slow
def test_two_workers_and_a_resume_give_the_same_personal_scores():
    line = f"{sites()} model=mlp model.width=5 {EXACT} algo=ditto eval.finetune_epochs=1 cohort=2"
    assert cli(f"{line} rounds=4 name=whole") == cli(f"{line} rounds=2 name=parts") == 0
    assert cli("resume outputs/parts rounds=4") == cli(f"{line} rounds=4 workers=2 name=two") == 0
    assert_same_run("outputs/whole", "outputs/parts")
    assert_same_run("outputs/whole", "outputs/two", 1e-12)
    assert table("outputs/whole") == table("outputs/parts")


def test_state_on_disk_changes_nothing_and_its_room_is_used_again(monkeypatch):
    line = "model=mlp model.width=20 algo=ditto cohort=3 client.epochs=1"
    assert cli(f"{line} rounds=4 name=memory") == 0
    monkeypatch.setattr(ResourceNeeds, "spills", lambda *_: True)
    assert cli(f"{line} rounds=2 name=disk") == cli("resume outputs/disk rounds=4") == 0
    assert_same_run("outputs/memory", "outputs/disk")

    spill = DiskStore(0)
    held = spill(torch.ones(5000))
    assert len({spill(torch.zeros(5000)).data_ptr() for _ in range(9)}) == 1 and held.all()


def test_a_checkpoint_writes_only_the_clients_that_have_trained(capsys):
    def files():
        return {path.name: path.stat().st_mtime_ns for path in Path("outputs/a/clients").iterdir()}

    line = "model=mlp model.width=512 algo=ditto client.epochs=1 cohort=1 checkpoint.every=1"
    assert cli(f"{line} rounds=6 name=a") == 0
    # A checkpoint writes the clients of two rounds at most, and shares no file with the other.
    latest, previous = (
        set(torch.load(f"outputs/a/{name}.pt")["client_files"].values())
        for name in ("checkpoint", "checkpoint.previous")
    )
    assert sum(name.startswith("6_") for name in latest) <= 2 < len(latest)
    assert sorted(files()) == sorted([*latest, *previous])
    assert cli("resume outputs/a rounds=7") == 0

    whole = metrics_of("outputs/a")
    Path("outputs/a/clients/7_0.pt").write_bytes(b"torn")
    assert cli("resume outputs/a rounds=8") == 0
    assert "using the one of round 6" in capsys.readouterr().err
    assert metrics_of("outputs/a")[:8] == whole


def test_a_neglected_rare_class_is_warned_about(capsys):
    y = np.arange(200) % 10 == 0
    line = f"{arrays(RNG.normal(size=(200, 2)), y)} data.test_fraction=0.5 rounds=3"
    line += " partition=iid partition.clients=2"
    assert cli(line) == 0 and "class '1' for 0 test rows" in capsys.readouterr().err
    assert cli(f"{line} client.class_weight=balanced") == 0
    assert "flatters" not in capsys.readouterr().err


STOPPING = "data.val_fraction=0.2 client.epochs=1 client.lr=3 cohort=2 stop.metric=val/loss"


def test_patience_stops_where_the_unstopped_curve_says_and_keeps_the_best_model(capsys):
    free = simulate(f"{STOPPING} rounds=30")
    losses = [row["val/loss"] for row in free.metrics]
    end = next(n for n in range(31) if n - np.argmin(losses[: n + 1]) >= 2)
    best = int(np.argmin(losses[: end + 1]))

    line = f"{STOPPING} stop.patience=2 eval.final=true"
    assert cli(f"{line} rounds=30 name=whole") == cli(f"{line} rounds={end - 1} name=parts") == 0
    assert cli("resume outputs/parts rounds=30") == 0
    assert_same_run("outputs/whole", "outputs/parts")
    for folder in ("outputs/whole", "outputs/parts"):
        last = metrics_of(folder)[-1]
        assert (last["round"], record_of(folder)["status"]) == (end, "finished")
        assert last["final/loss"] == last["test/loss"]
        weight = free.experiment.network.layout.views(free.states[best].weights)["weight"]
        assert torch.load(f"{folder}/best.pt")["weight"].equal(weight)
    capsys.readouterr()
    assert cli("resume outputs/whole rounds=50") == cli("report outputs/whole") == 0
    said = capsys.readouterr().out
    assert "already finished" in said and f"stopped early in round {end}" in said


@pytest.mark.slow
def test_a_target_stops_all_workers_and_bad_rules_are_refused(capsys):
    assert cli("data.val_fraction=0.2 stop.target=0.8 workers=2 name=a") == 0
    *earlier, last = (row["val/macro_f1"] for row in metrics_of("outputs/a"))
    assert max(earlier) < 0.8 <= last
    assert "data.val_fraction=0.1" in refused("stop.patience=3", capsys)
    assert "Did you mean test/loss?" in refused("stop.patience=3 stop.metric=test/los", capsys)


def test_report_gives_each_clients_mean_over_seeds(capsys):
    assert cli(f"-m {sites()} algo=local,centralized seed=0,1 rounds=2 name=s") == 0
    said = capsys.readouterr().out
    assert "personal/macro_f1" in said and "test/macro_f1" in said
    assert cli("report outputs/s --by client --metric auroc --format csv --plot p.png") == 0
    rows = {tuple(row[:2]): row for row in csv.reader(capsys.readouterr().out.splitlines())}
    for algo in ("local", "centralized"):
        aucs = [float(table(f"outputs/s/algo={algo},seed={n}")["süd"]["auroc"]) for n in (0, 1)]
        assert float(rows["süd", algo][3]) == pytest.approx(np.mean(aucs))
    assert rows["east", "local"][3:] == ["", "", "0"] and ("'=north", "local") in rows
