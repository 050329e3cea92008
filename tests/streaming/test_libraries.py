"""The data sets and models of torchvision and Hugging Face, and model.weights. All are local."""

import struct
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from scipy.io import savemat
from support import assert_close, assert_same_run, cli, data_of, model_of, refused, simulate
from torch import nn

import fedrun
from fedrun.data.datasets.labels import listed_labels

PIXELS = np.random.default_rng(0).integers(256, size=(24, 8, 8, 3), dtype=np.uint8)
LABELS = np.arange(24) % 3
SHORT = "rounds=1 client.epochs=1 partition.clients=2 client.lr=0.01"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


def test_torchvision_reads_a_data_set_that_takes_train():
    Path("root/KMNIST/raw").mkdir(parents=True)
    for name, rows in {"train": slice(16), "t10k": slice(16, 24)}.items():
        x, y = PIXELS[rows, :, :, 0], LABELS[rows].astype(np.uint8)
        header = struct.pack(">4i", 2051, len(x), 8, 8)
        Path(f"root/KMNIST/raw/{name}-images-idx3-ubyte").write_bytes(header + x.tobytes())
        header = struct.pack(">2i", 2049, len(x))
        Path(f"root/KMNIST/raw/{name}-labels-idx1-ubyte").write_bytes(header + y.tobytes())
    data = data_of("data=torchvision data.source=KMNIST data.path=root")
    assert (data.train.x == PIXELS[:16, :, :, :1]).all() and (data.train.y == LABELS[:16]).all()
    assert (data.held_out["test"].y == LABELS[16:]).all() and data.labels == ["o", "ki", "su"]


def test_torchvision_reads_one_that_takes_split_whole_or_as_needed(monkeypatch, capsys):
    monkeypatch.setattr(torchvision.datasets.SVHN, "_check_integrity", lambda _: True)
    for split in ("train", "test"):
        savemat(f"{split}_32x32.mat", {"X": PIXELS.transpose(1, 2, 3, 0), "y": LABELS[:, None] + 1})
    line = f"data=torchvision data.source=SVHN data.path=. {SHORT} precision=fp64"
    assert (data_of(line).train.x == PIXELS).all() and data_of(line).labels == [1, 2, 3]
    assert cli(f"{line} name=whole") == 0
    monkeypatch.setattr("fedrun.data.readers.libraries._MAX_BYTES_IN_MEMORY", 100)
    assert data_of(line).items and cli(f"{line} name=lazy") == 0
    assert_same_run("outputs/whole", "outputs/lazy", 1e-10)
    assert "Did you mean SVHN" in refused("data=torchvision data.source=svhn", capsys)
    assert "cannot be read from" in refused(
        "data=torchvision data.source=MNIST data.path=.", capsys
    )


def test_an_image_folder_whose_samples_were_filtered_has_their_labels():
    for row, image in enumerate(PIXELS):
        Path(f"images/{LABELS[row]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"images/{LABELS[row]}/{row}.png")
    folder = torchvision.datasets.ImageFolder("images")
    folder.samples = folder.samples[::3]
    assert listed_labels(folder).tolist() == [label for _, label in folder]


def library_data():
    columns = {
        "picture": [Image.fromarray(image) for image in PIXELS],
        "words": ["to be", "or not", "that is"] * 8,
        "kind": LABELS,
        "writer": ["a", "b"] * 12,
    }
    rows = datasets.Dataset.from_dict(columns)
    return rows.cast_column("kind", datasets.ClassLabel(names=["z", "y", "x"]))


@pytest.mark.parametrize("form", ["save_to_disk", "parquet", "name"])
def test_hugging_face_gives_images_class_names_clients_and_splits(form, monkeypatch):
    rows, source = library_data(), "data.path=folder"
    splits = datasets.DatasetDict(train=rows, validation=rows.select(range(6)))
    if form == "save_to_disk":
        splits.save_to_disk("folder")
    elif form == "parquet":
        for name, split in splits.items():
            split.to_parquet(f"folder/{name}.parquet")
    else:
        monkeypatch.setattr(datasets, "load_dataset", lambda name, _: {"some/name": splits}[name])
        source = "data.source=some/name"
    data = data_of(f"data=huggingface {source} data.client=writer data.test_fraction=0")
    assert (data.train.x == PIXELS).all() and (data.train.y == LABELS).all()
    assert (data.labels, data.client_names) == (["z", "y", "x"], ["a", "b"])
    assert len(data.held_out["val"]) == 6


def test_hugging_face_texts_train_and_predict_and_hidden_labels_are_left_out(capsys):
    hidden = library_data().map(lambda _: {"kind": -1})
    datasets.DatasetDict(train=library_data(), test=hidden).save_to_disk("folder")
    line = "data=huggingface data.path=folder data.text=words partition.clients=2 model=lr"
    assert cli(f"{line} rounds=3 name=r") == 0
    assert "The split test has no labels" in capsys.readouterr().err
    Path("new.csv").write_text("words,n\nthat is,1\nto be,2\n")
    assert cli("predict outputs/r new.csv") == 0
    assert [line.split(",")[1] for line in capsys.readouterr().out.split()[1:]] == ["x", "z"]
    assert "Did you mean writer" in refused(f"{line} data.client=writers", capsys)


def test_a_hugging_face_dataset_with_a_transform_is_a_dataset():
    def to_tensors(batch):
        return batch | {"picture": list(map(torchvision.transforms.ToTensor(), batch["picture"]))}

    rows = library_data().remove_columns("words").with_transform(to_tensors)
    data = {"train": rows, "label": "kind", "client": "writer"}
    result = fedrun.run({"data": data, "rounds": 1, "device": "cpu"})
    assert "clients/accuracy/b" in result.metrics[-1]


def test_a_torchvision_model_takes_grey_images_and_its_random_depth_repeats():
    line = f"model=torchvision model.source=efficientnet_b0 data.train_size=8 {SHORT}"
    line += " eval.max_examples=4 client.lr=1e-9"
    torch.manual_seed(1)
    first = simulate(line)
    assert first.model.keys() == torchvision.models.efficientnet_b0().state_dict().keys()
    with torch.random.fork_rng():
        again = simulate(f"{line} eval.train=true")  # A further evaluation must not shift a draw.
    assert_close(first.model, again.model)


@pytest.mark.slow
def test_googlenet_trains_though_it_gives_three_outputs_in_training():
    x = np.random.default_rng(0).random((12, 3, 32, 32), np.float32)
    model = torchvision.models.GoogLeNet(3, init_weights=False)
    settings = {"data": {"x_train": x, "y_train": LABELS[:12]}, "model": model, "rounds": 1}
    result = fedrun.run(settings | {"partition.clients": 2, "client": {"lr": 0.01, "epochs": 1}})
    assert not model_of(result.folder)["fc.weight"].equal(model.fc.weight)


MLP = "model=mlp model.width=4"


@pytest.mark.parametrize("form", ["plain", "safetensors", "wrapped", "parallel"])
def test_a_run_starts_from_the_weights_of_a_file(form):
    saved, name = simulate(f"{MLP} rounds=1 seed=5").model, "w.pt"
    if form == "safetensors":
        save_file(saved, name := "w.safetensors")
    elif form == "parallel":
        torch.save({f"module.{key}": value for key, value in saved.items()}, name)
    else:
        torch.save({"epoch": 3, "state_dict": saved} if form == "wrapped" else saved, name)
    assert_close(simulate(f"{MLP} rounds=0 model.weights={name}").model, saved)


def test_weights_for_other_classes_keep_the_body_and_other_files_are_refused(capsys):
    saved = simulate(f"{MLP} rounds=1 seed=5").model
    torch.save(saved | {"5.weight": torch.ones(7, 4), "5.bias": torch.ones(7)}, "w.pt")
    line = f"{MLP} model.weights=w.pt name=r"
    assert cli(f"{line} rounds=0") == 0 and "5.weight, 5.bias" in capsys.readouterr().err
    assert model_of("outputs/r")["3.weight"].equal(saved["3.weight"])
    torch.save(saved, "w.pt")
    assert "other model.weights" in refused(f"{line} rounds=1", capsys)
    assert "its 1.weight is [4, 64]" in refused("model=mlp model.weights=w.pt", capsys)
    torch.save(nn.Linear(2, 2), "w.pt")
    assert "could run code" in refused("model.weights=w.pt", capsys)
    assert "no such file" in refused("model.weights=absent.pt", capsys)


def test_a_users_argument_called_weights_stays_theirs():
    def model(weights):
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 10, bias=weights == "biased"))

    result = fedrun.run({"model": model, "model.weights": "biased", "rounds": 0})
    assert "1.bias" in model_of(result.folder)


def test_a_column_of_hugging_face_gives_the_groups():
    library_data().save_to_disk("folder")
    line = "data=huggingface data.path=folder data.client=writer data.group=writer"
    data = data_of(line)
    assert not set(data.train.client) & set(data.held_out["test"].client)
