"""The partitions `file`, `quantity` and `custom`, NIID-Bench's cap, and label noise."""

import json
from pathlib import Path

import numpy as np
import pytest
from data.test_partition import clients_of
from scipy.stats import ks_2samp
from support import (
    arrays,
    assert_same_run,
    cli,
    data_of,
    model_of,
    offered,
    refused,
    settings_of,
    small_cifar,
    write_table,
)

import fedrun


def capped_counts(labels, clients, alpha, rng):
    """NIID-Bench's rule, written plainly. Return the counts as [classes, clients]."""
    while True:
        table = np.zeros((labels.max() + 1, clients), int)
        for label, rows in enumerate(np.bincount(labels)):
            shares = rng.dirichlet([alpha] * clients) * (table.sum(0) < len(labels) / clients)
            cuts = (np.cumsum(shares / shares.sum()) * rows).astype(int)[:-1]
            table[label] = np.diff([0, *cuts, rows])
        if table.sum(0).min() >= 10:
            return table


def test_capped_clients_are_distributed_as_niid_benchs():
    labels, rng = np.arange(1000) % 10, np.random.default_rng(0)
    config = {"clients": 10, "alpha": 0.2, "convention": "per_class"}
    expected = np.concatenate([capped_counts(labels, 10, 0.2, rng).sum(0) for _ in range(150)])
    sizes = {True: [], False: []}
    for seed, capped in ((seed, capped) for seed in range(150) for capped in sizes):
        clients = clients_of(labels, seed=seed, capped=capped, **config)
        sizes[capped] += map(len, clients)
        if capped:  # No client gets a class once it has its tenth of the rows.
            assert all(len(x) >= 10 and (x < x.max()).sum() < 100 for x in clients)
    assert (
        ks_2samp(sizes[True], expected).pvalue
        > 0.05
        > 1e-4
        > ks_2samp(sizes[False], expected).pvalue
    )


def test_the_preset_of_niid_bench_is_capped_and_the_cap_needs_unequal_clients(capsys):
    partition = settings_of("experiment=niid_bench").partition
    assert (partition.convention, partition.capped) == ("per_class", True)
    assert "capped" in data_of(offered("partition.capped=true", capsys)[1]).partition_remark


def test_quantity_skews_the_sizes_as_a_dirichlet_does_and_not_the_labels():
    clients = clients_of(np.arange(400_000) % 2, name="quantity", clients=1000, alpha=2)
    sizes = np.array([len(client) for client in clients])
    assert sizes.var() / sizes.mean() ** 2 == pytest.approx(1 / 2, rel=0.15)
    assert max(abs(client.mean() - 0.5) for client in clients if len(client) > 500) < 0.1


def from_file(clients, encoding="utf-8"):
    Path("p.json").write_text(json.dumps(clients), encoding=encoding)
    return "partition=file partition.path=p.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_a_benchmark_its_clients_and_keeps_its_augmentation(encoding):
    clients = {"north": [*range(0, 40, 2)], "south": [*range(1, 30, 2)]}
    data = data_of(f"{small_cifar()} {from_file(clients, encoding)} data.val_fraction=0.25")
    assert data.client_names == ["north", "south"] and data.is_augmented
    val, train = (data.source_rows[name] for name in ("val", "train"))
    for number, listed in enumerate(clients.values()):
        assert train[data.rows_of([number])].tolist() == sorted(set(listed) - set(val))


def test_the_test_rows_come_from_those_that_the_file_does_not_list():
    clients = {str(n): [*range(100 * n, 100 * n + n + 1)] for n in range(12)}
    line = from_file(dict(sorted(clients.items())))
    data = data_of(line)
    assert data.sizes.tolist() == [*range(1, 13)] and len(data.held_out["test"]) == 359
    assert cli(f"{line} algo=centralized rounds=1 name=run") == 0
    assert len(np.load("outputs/run/partition.npz")["indices"]) == 78


def test_a_runs_partition_repeats_that_run_under_another_seed_of_the_data(capsys):
    common = "rounds=2 data.val_fraction=0.1"
    assert cli(f"{common} name=a partition.seed=5 data.train_size=300") == 0
    again = "partition=file partition.path=outputs/a/partition.npz"
    assert cli(f"{common} name=b {again}") == 0
    assert_same_run("outputs/a", "outputs/b")
    assert "its run read 1,797 rows" in refused(f"{small_cifar()} {again}", capsys)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a": [0, 1], "b": [0, 1]}', "lists row 0 2 times"),
        ('{"a": [1797]}', "numbered from 0 to 1,796"),
        ('{"a": [-1]}', "has row -1"),
        ('{"a": [0.5]}', "list of row numbers"),
        ('{"a": [true, false]}', "list of row numbers"),
        ('{"a": {"train": [0]}}', "list of row numbers"),
        ('{"a": [0], "a": [1]}', "'a' twice"),
        ("{}", "no client a row"),
        ("a: [0]", "cannot be read"),
    ],
)
def test_a_file_that_is_no_partition_is_refused(text, cause, capsys):
    Path("p.json").write_text(text)
    assert cause in refused("partition=file partition.path=p.json", capsys)


def test_a_run_is_not_resumed_once_its_partition_file_has_changed(capsys):
    assert cli(f"{from_file([[0, 1], [2, 3]])} rounds=1 name=run") == 0
    from_file([[0, 2], [1, 3]])
    assert "partition fingerprint" in refused("resume outputs/run rounds=2", capsys)


def test_a_users_partition_may_return_any_of_the_three_forms_and_resumes():
    def by_row(labels):
        return labels % 3

    def as_list(labels, clients):
        return [np.flatnonzero(labels % clients == n).tolist() for n in range(clients)]

    def as_dict(labels):
        return {name: set(np.flatnonzero(labels % 3 == n)) for n, name in enumerate("xyz")}

    for code in (by_row, as_list, as_dict):
        for rounds in (2,) if code is by_row else (1, 2):
            settings = {"partition": code, "partition.clients": 3, "name": code.__name__}
            fedrun.run(settings | {"rounds": rounds})
        assert_same_run("outputs/by_row", f"outputs/{code.__name__}")
    assert fedrun.load("outputs/as_dict").model("z") is not None


def test_a_users_partition_is_seeded_and_checked():
    def at_random(labels):
        return np.random.randint(4, size=len(labels))

    runs = [fedrun.run({"partition": at_random, "rounds": 1}).folder for _ in range(2)]
    assert all(map(np.array_equal, *(model_of(run).values() for run in runs)))
    with pytest.raises(fedrun.UsageError, match="for each of the 1,438 rows"):
        fedrun.run({"partition": lambda labels: labels[1:]})


def test_the_example_partition_gives_each_client_a_stretch_of_labels():
    data = data_of("partition=custom partition._target_=by_label.stretches partition.clients=5")
    labels = [data.targets_of(client) for client in range(5)]
    assert all(labels[n].max() <= labels[n + 1].min() for n in range(4))


def test_label_noise_draws_its_share_of_the_training_labels_and_nothing_else(capsys):
    line = f"{arrays(np.arange(20_000.0) % 97, np.arange(20_000) % 4)} data.test_fraction=0.2"
    clean, noisy = data_of(line), data_of(f"{line} data.label_noise=0.4")
    assert np.mean(clean.train.y != noisy.train.y) == pytest.approx(0.4 * 3 / 4, abs=0.01)
    assert np.array_equal(clean.held_out["test"].y, noisy.held_out["test"].y)
    assert np.array_equal(clean.indices, noisy.indices)
    assert np.array_equal(noisy.train.y, data_of(f"{line} data.label_noise=0.4").train.y)
    assert "one class per row" in refused("data=least_squares data.label_noise=0.1", capsys)


def test_a_file_of_row_numbers_is_refused_for_data_that_has_lost_rows(capsys):
    line = write_table("t.csv", u=["", *np.arange(19) / 7], label=[0, 1] * 10)
    assert "would mean other rows" in refused(
        f"{line} data.missing=drop {from_file([[0, 1]])}", capsys
    )
