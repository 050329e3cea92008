"""Arrays, images, LEAF, IDX and TensorFlow Federated's files."""

import gzip
import json
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from support import arrays, cli, data_of, png, refused, simulate, small_cifar
from torchvision.transforms import functional as vision

from fedrun.config.schema import Data
from fedrun.data.augment import ImageInput
from fedrun.data.readers.mnist import mnist
from fedrun.errors import UsageError

RNG = np.random.default_rng(0)
TWO = np.arange(20) % 2


@pytest.mark.parametrize(
    ("y", "labels"),
    [
        (TWO.astype(np.uint8), [0, 1]),
        (TWO + 1.0, [1, 2]),
        (np.array(["cat", "dog"])[TWO], ["cat", "dog"]),
        (np.array([b"cat", b"dog"])[TWO], ["cat", "dog"]),
        (2 * TWO - 1, [-1, 1]),
        (4 * TWO + 3, [3, 7]),
        (TWO[:, None], [0, 1]),
        (TWO.astype(bool), [0, 1]),
        (np.eye(2)[TWO], [0, 1]),
    ],
)
def test_labels_in_any_form_train_alike_and_their_map_is_saved(y, labels):
    x = np.eye(2)[TWO]
    assert cli(f"{arrays(x, y, x_test=x, y_test=y)} partition=iid rounds=2 name=run") == 0
    assert json.loads(Path("outputs/run/preparation.json").read_text())["labels"] == labels
    assert (
        json.loads(Path("outputs/run/metrics.jsonl").read_text().splitlines()[-1])["test/accuracy"]
        == 1
    )


@pytest.mark.parametrize("shape", [(9, 9), (9, 9, 1), (1, 9, 9)])
@pytest.mark.slow
def test_grey_byte_images_are_scaled_and_go_into_a_resnet(shape):
    x = np.full((20, *shape), 51, np.uint8)
    run = simulate(f"{arrays(x, TWO)} model=resnet18 rounds=1 client.epochs=1 partition.clients=1")
    data = run.experiment.data
    assert data.input_shape == (1, 9, 9)
    assert data.images(torch.tensor(data.train.x), torch.float64).unique().item() == 0.2


def test_faults_in_arrays_are_named(capsys):
    x = np.ones((20, 3))
    x[7, 2] = np.nan
    assert "data.npz: x_train, row 7, column 2" in refused(arrays(x, TWO), capsys)
    assert "y_train, row 7" in refused(arrays(np.ones((20, 3)), x[:, 2]), capsys)
    assert "20 rows" in refused(arrays(np.ones((20, 3)), TWO[:5]), capsys)
    assert "has no y_test" in refused(arrays(np.ones((20, 3)), TWO, x_test=x), capsys)
    assert "plain arrays" in refused(arrays(np.array([{}] * 20), TWO), capsys)
    assert "Did you mean data.npz?" in refused("data=arrays data.path=date.npz", capsys)


def test_crops_and_flips_equal_torchvisions():
    image = torch.tensor(RNG.integers(256, size=(1, 32, 32, 3), dtype=np.uint8))
    transform = ImageInput(32, padding=4, augment=True, mean=(0.5, 0.4, 0.3), std=(0.2, 0.3, 0.4))
    found = transform(image.expand(162, -1, -1, -1), torch.float32, torch.arange(162))
    padded = vision.pad(image[0].permute(2, 0, 1), [4]) / 255
    crops = [vision.crop(padded, top, left, 32, 32) for left in range(9) for top in range(9)]
    expected = torch.stack([one for crop in crops for one in (crop, vision.hflip(crop))])
    torch.testing.assert_close(found, vision.normalize(expected, transform.mean, transform.std))

    centre = vision.center_crop(image.permute(0, 3, 1, 2), [24]).double()
    found = ImageInput(24, per_image=True)(image, torch.float64)
    torch.testing.assert_close(found, (centre - centre.mean()) / centre.std(correction=0))


def write_images(root, names, side=8):
    for number, name in enumerate(names):
        Path(root, name).mkdir(parents=True)
        for copy in range(5):
            Path(root, name, f"{copy}.PNG").write_bytes(
                png(np.full((side, side, 3), number + 1, np.uint8))
            )


def test_image_folders_pass_over_hidden_files_and_name_odd_ones(capsys):
    write_images("pics/train", ["b", "a", ".ipynb_checkpoints"])
    write_images("pics/test", ["b"])
    for junk in (".DS_Store", "._0.PNG", "Thumbs.db"):
        Path("pics/train/a", junk).write_text("junk")
    data = data_of("data=images data.path=pics")
    assert data.labels == ["a", "b"] and not capsys.readouterr().err
    assert data.train.x[:, 0, 0, 0].tolist() == [2] * 5 + [1] * 5
    assert data.held_out["test"].y.tolist() == [1] * 5

    Path("pics/train/a/large.png").write_bytes(png(np.full((12, 9), 30_000, np.uint16)))
    assert "large.png is 12×9" in refused("data=images data.path=pics", capsys)
    assert (
        data_of(
            "data=images data.path=pics/train data.image_size=6 partition.clients=2"
        ).train.x.max()
        <= 117
    )
    Path("pics/train/a/large.png").write_text("junk")
    assert "large.png cannot be read" in refused("data=images data.path=pics", capsys)


def test_cifar_as_folders_or_parquet_keeps_the_class_numbers():
    for split in ("train", "test"):
        write_images(f"pngs/{split}", ["truck", "cat"], 32)
    data = data_of("data=cifar10 data.path=pngs")
    assert (set(data.train.y), data.outputs) == ({3, 9}, 10)
    assert "subset" in data.remark
    assert data_of(small_cifar()).train.y.tolist() == [n % 10 for n in range(40)]


@pytest.mark.parametrize("zipped", [True, False])
def test_idx_files_in_torchvisions_folder(zipped, capsys):
    x = RNG.integers(256, size=(20, 28, 28), dtype=np.uint8)
    Path("root/MNIST/raw").mkdir(parents=True)
    for split in ("train", "t10k"):
        for kind, array in {"images-idx3": x, "labels-idx1": TWO.astype(np.uint8)}.items():
            content = (
                bytes([0, 0, 8, array.ndim])
                + np.array(array.shape, ">u4").tobytes()
                + array.tobytes()
            )
            suffix = ".gz" if zipped else ""
            path = Path(f"root/MNIST/raw/{split}-{kind}-ubyte{suffix}")
            path.write_bytes(gzip.compress(content) if zipped else content)
    np.testing.assert_array_equal(
        data_of("data=mnist data.path=root partition.clients=2").train.x[..., 0], x
    )
    assert "FashionMNIST" in refused("data=fashion_mnist data.path=root", capsys)
    path.write_bytes(path.read_bytes()[:-9])
    assert path.name in refused("data=mnist data.path=root", capsys)


def test_mnist_and_fashion_mnist_below_one_root_are_not_mixed_up():
    def write(name, label):
        Path("root", name).mkdir(parents=True)
        for split in ("train", "t10k"):
            for kind, shape in {"images-idx3": [1, 1, 1], "labels-idx1": [1]}.items():
                header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
                Path("root", name, f"{split}-{kind}-ubyte").write_bytes(header + bytes([label]))

    def label(name):
        return mnist(Data(name=name, path="root")).train.y.item()

    write("fashion_mnist", 1)
    with pytest.raises(UsageError, match="seems to be FashionMNIST's"):
        label("mnist")
    write("mnist", 2)
    assert (label("fashion_mnist"), label("mnist")) == (1, 2)


def test_leaf_with_wrong_counts_and_float_labels():
    users = {
        "b": {"x": [[1, 2], [3, 4]], "y": [5.0, 1.0]},
        "a": {"x": [[5, 6]], "y": [5.0]},
        "c": {"x": [], "y": []},
    }
    for split in ("train", "test"):
        Path("leaf", split).mkdir(parents=True)
        content = {"users": list(users), "num_samples": [9, 9, 9], "user_data": users}
        Path("leaf", split, "all.json").write_text(json.dumps(content))
    data = data_of("data=leaf data.path=leaf")
    assert (data.labels, data.sizes.tolist(), len(data.held_out["test"])) == ([1, 5], [1, 2], 3)
    assert data.examples_of([0]).x.tolist() == [[5, 6]]


def write_h5(path, clients):
    with h5py.File(path, "w") as file:
        for client, features in clients.items():
            for name, values in features.items():
                file[f"examples/{client}/{name}"] = values


def test_federated_cifar_from_an_archive_that_cannot_write_outside_its_folder():
    image = RNG.integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    write_h5(
        "one.h5",
        {"2": {"image": image[:1], "label": [7]}, "10": {"image": image[1:], "label": [8, 9]}},
    )
    Path("in").mkdir()
    with tarfile.open("in/fed_cifar100.tar.bz2", "w:bz2") as archive:
        for name in ("../../../fed_cifar100_train.h5", "fed_cifar100_test.h5"):
            archive.add("one.h5", name)
    run = simulate("data=fed_cifar100 data.path=in/fed_cifar100.tar.bz2 model=lr rounds=1")
    data = run.experiment.data
    assert data.targets_of(0).tolist() == [8, 9]  # "10" sorts before "2"
    np.testing.assert_array_equal(data.examples_of([1]).x, image[:1])
    assert (
        not list(Path().glob("fed_cifar100*")) and "test/client_median_accuracy" in run.metrics[1]
    )


def test_femnist():
    pixels = (np.arange(2 * 784).reshape(2, 28, 28) % 256 / 255).astype(np.float32)
    for split in ("train", "test"):
        write_h5(f"fed_emnist_{split}.h5", {"f0": {"pixels": pixels, "label": np.int32([61, 0])}})
    data = data_of("data=femnist data.path=.")
    assert data.outputs == 62
    np.testing.assert_allclose(data.images(torch.tensor(data.train.x), torch.float32)[:, 0], pixels)


def test_stack_overflow_is_encoded_when_a_client_is_drawn():
    first = {
        "tokens": [b"the the cat", b"a", b"cut"],
        "title": [b"rare", b"", b""],
        "tags": [b"c|py", b"go", b"c"],
    }
    second = {"tokens": [b"cat"], "title": [b"a"], "tags": [b"py"]}
    for split in ("train", "held_out", "test"):
        write_h5(f"stackoverflow_{split}.h5", {"01": first, "02": second})
    Path("stackoverflow.word_count").write_text("the 9\na 8\ncat 7\nrare 1\n")
    Path("stackoverflow.tag_count").write_text('{"go": 1, "c": 5, "py": 7}')
    limits = "data.max_words=3 data.max_tags=2 data.max_client_size=2 data.val_fraction=0.1"
    run = simulate(f"data=stackoverflow data.path=. {limits} rounds=2 eval.final=true")
    data = run.experiment.data
    rows = data.examples_of([1, 0])
    assert rows.x.toarray().tolist() == [[0, 0.5, 0.5], [0.5, 0, 0.25], [0, 1, 0]]
    assert (data.labels, rows.y.toarray().tolist()) == (["py", "c"], [[1, 0], [1, 1], [0, 0]])
    assert data.indices is None and {"val/loss", "final/loss"} <= set(run.metrics[2])


def test_synthetic_tags_has_stack_overflows_shape_and_can_be_learnt(capsys):
    data = data_of("data=synthetic_tags")
    assert (len(data.sizes), data.input_shape, data.outputs) == (342_477, (10_000,), 500)
    assert data.remark == "synthetic" and (data.sizes.min(), data.sizes.max()) == (1, 1000)
    rows = np.arange(*data.offsets[7:9])
    assert (data.train.take(rows[1:3]).x != data.train.take(rows).x[1:3]).nnz == 0
    small = (
        "data=synthetic_tags data.clients=50 data.max_words=500 data.max_tags=20 "
        "data.max_client_size=50"
    )
    assert (
        simulate(f"{small} rounds=15 eval.every=15 client.lr=2").metrics[-1]["test/macro_f1"] > 0.4
    )
    assert "client by client" in refused(f"{small} partition=iid", capsys)


def test_image_splits_under_other_names_and_a_class_that_is_never_trained(capsys):
    write_images("pics/Training", ["a", "b"])
    write_images("pics/testing", ["a"])
    assert len(data_of("data=images data.path=pics").held_out["test"]) == 5
    write_images("pics/testing", ["B"])
    assert "class B has no training images" in refused("data=images data.path=pics", capsys)


def test_a_given_validation_split_is_not_replaced_in_silence(capsys):
    for split in ("train", "val"):
        write_images(f"pics/{split}", ["a", "b"])
    data_of("data=images data.path=pics data.val_fraction=0.2 partition.clients=2")
    assert "in place of the given one" in capsys.readouterr().err
