import numpy as np
import pytest
import toys
from scipy.stats import entropy
from support import arrays, data_of, engine_of, first_round, refused

from fedrun.config import values
from fedrun.data.clients.partition import assign_rows
from fedrun.partitions import dirichlet

CONVENTIONS = ["prior", "symmetric", "per_class"]


def sorted_rows(classes, /, coarse=None, seed=0, **config):
    method = values.parse({"partition": {"name": "dirichlet"} | config}).partition
    return assign_rows(method, classes, None, coarse, seed).sort_rows()


def clients_of(classes, /, coarse=None, seed=0, **config):
    indices, offsets = sorted_rows(classes, coarse, seed, **config)
    assert np.array_equal(np.sort(indices), np.arange(len(classes)))
    assert len(offsets) == config["clients"] + 1 and np.diff(offsets).min() > 0
    return np.split(classes[indices], offsets[1:-1])


@pytest.mark.parametrize("seed", range(60))
def test_any_partition_uses_each_row_once_and_leaves_no_client_empty(seed):
    rng = np.random.default_rng(seed)
    classes = rng.geometric(0.3, rng.integers(2, 300)) % 20
    name = ["dirichlet", "dirichlet", "iid", "shards", "pachinko"][seed % 5]
    count = int(rng.integers(1, len(classes) // 2 + 1))
    config = {"alpha": 10 ** rng.uniform(-9, 4), "convention": CONVENTIONS[seed % 3]}
    clients = clients_of(classes, np.arange(20) // 5, seed, name=name, clients=count, **config)
    if name != "shards" and (name, config["convention"]) != ("dirichlet", "per_class"):
        assert np.ptp([len(client) for client in clients]) <= 1


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("alpha", [0.01, 1e-8])
def test_tiny_alpha_at_cifar_scale_with_a_class_that_has_no_rows(convention, alpha):
    classes = np.arange(50_000) % 100 + (np.arange(50_000) % 100 > 40)
    clients = clients_of(classes, clients=500, alpha=alpha, convention=convention)
    assert np.median([len(set(client)) for client in clients]) <= (8 if alpha == 0.01 else 5)


@pytest.mark.parametrize(
    ("convention", "each"), [("prior", 0.2), ("symmetric", 2), ("per_class", 2)]
)
def test_each_convention_has_the_spread_of_its_dirichlet(convention, each):
    classes = np.arange(200_000) % 10
    clients = clients_of(classes, clients=400, alpha=2, convention=convention)
    shares = np.array([np.bincount(client, minlength=10) / len(client) for client in clients])
    assert shares.var() == pytest.approx(0.09 / (10 * each + 1), rel=0.15)


def test_pachinko_concentrates_on_coarse_labels_and_spreads_within_them():
    classes = np.arange(50_000) % 100
    clients = clients_of(classes, np.arange(100) // 5, name="pachinko", clients=500, alpha=0.1)
    coarse, fine = (np.mean([entropy(np.bincount(c // k)) for c in clients]) for k in (5, 1))
    assert 1.1 < coarse < 1.6
    assert 1.3 < fine - coarse < np.log(5)


def test_shards_give_each_client_few_labels():
    clients = clients_of(np.arange(1000) % 10, name="shards", clients=10)
    assert max(len(set(client)) for client in clients) == 2


@pytest.mark.parametrize("alpha", ["0", "-1", "nan", "inf"])
def test_alpha_must_be_positive_and_finite(alpha, capsys):
    assert "partition.alpha" in refused(f"partition.alpha={alpha}", capsys)


def test_more_clients_than_rows_is_refused_with_the_arithmetic(capsys):
    message = refused(f"{arrays(np.ones((20, 2)), np.arange(20) % 2)} partition.clients=21", capsys)
    assert "at least 21 training rows, and there are 20" in message


def test_a_file_sorted_by_label_is_mixed():
    line = arrays(np.ones((1000, 2)), np.arange(1000) // 200)
    data = data_of(f"{line} partition=iid data.test_fraction=0.2 data.val_fraction=0.25")
    assert np.bincount(data.held_out["test"].y).tolist() == [40] * 5
    assert np.bincount(data.held_out["val"].y).tolist() == [40] * 5
    assert all(len(set(data.targets_of(client))) == 5 for client in range(10))
    assert sorted(np.concatenate(list(data.source_rows.values()))) == list(range(1000))


def test_the_batches_that_clients_really_get_are_more_mixed_as_alpha_rises():
    y = np.arange(2000) % 10
    line = (
        f"{arrays(y[:, None] * 1.0, y)} model=custom model._target_=toys.Recording "
        "engine.batch_clients=1"
    )
    found = []
    for alpha in (0.1, 1, 1000):
        with engine_of(f"{line} partition.alpha={alpha} client.epochs=1") as (experiment, engine):
            toys.seen.clear()
            first_round(experiment, engine, range(10))
        found.append(np.mean([entropy(x.long().flatten().bincount()) for _, x in toys.seen]))
    assert found[0] + 0.1 < found[1] < found[2] - 0.5


def test_whole_clients_are_held_out_after_the_size_limits():
    client = np.repeat(np.arange(12), np.arange(1, 13))
    line = arrays(np.c_[client, np.arange(78)], np.arange(78) % 2, client)
    limits = "data.min_client_size=3 data.max_client_size=5"
    data = data_of(f"{line} {limits} data.test_fraction=0.2 data.split_by=client")
    train, test = data.train.x[:, 0], data.held_out["test"].x[:, 0]
    assert len(set(test)) == 2 and not set(train) & set(test)
    assert np.bincount(np.r_[train, test].astype(int)).tolist() == [0, 0, 3, 4] + [5] * 8


def test_the_partition_has_its_own_seed():
    def fingerprints(line):
        return data_of(f"data.train_size=100 {line}").fingerprints

    assert (
        fingerprints("seed=1") == fingerprints("seed=2 partition.seed=1") != fingerprints("seed=2")
    )
    assert np.bincount(data_of("data.train_size=100").train.y).max() <= 11


@pytest.mark.parametrize("seed", range(20))
def test_each_client_gets_exactly_its_number_of_classes(seed):
    rng = np.random.default_rng(seed)
    classes = rng.permutation(np.repeat(np.arange(8), rng.integers(40, 200, 8)))
    each, count = int(rng.integers(1, 9)), int(rng.integers(8, 30))
    clients = clients_of(classes, seed=seed, name="classes", clients=count, classes=each)
    assert {len(set(client)) for client in clients} == {each}


def test_classes_that_cannot_be_shared_out_are_refused(capsys):
    assert "each class needs a client" in refused("partition=classes partition.clients=9", capsys)


def test_the_work_for_many_classes_grows_with_the_rows(monkeypatch):
    """The work must not grow with the number of classes that run out."""
    row_counts = []
    softmax = dirichlet.softmax

    def counting_softmax(logits, mask):
        row_counts.append(len(logits))
        return softmax(logits, mask)

    monkeypatch.setattr(dirichlet, "softmax", counting_softmax)
    clients_of(np.arange(12_000) % 300, clients=3000)
    assert sum(row_counts) < 3 * 12_000


@pytest.mark.slow
def test_a_million_clients_that_drew_nothing_each_get_a_row():
    config = {"convention": "per_class", "clients": 10**6, "alpha": 1e-4}
    offsets = sorted_rows(np.arange(1_200_000) % 2, **config)[1]
    assert len(offsets) == 10**6 + 1 and np.diff(offsets).min() == 1
