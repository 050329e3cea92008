"""Datasets, models and losses as users write them."""

import random
from collections import namedtuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, TensorDataset

SIZES = {"north": 23, "south": 9, "east": 16}


class Patients(Dataset):
    """Each item is ({image, age}, (class, quantity))."""

    def __init__(self, count, seed):
        generator = torch.Generator().manual_seed(seed)
        self.y = torch.arange(count) % 3
        self.image = torch.randn(count, 5, generator=generator) + self.y[:, None]
        self.age = torch.rand(count, 1, generator=generator)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        inputs = {"image": self.image[index], "age": self.age[index]}
        return inputs, (self.y[index], 2 * self.age[index])


class Jittered(Patients):
    """It draws from every kind of generator that a transform might use."""

    def __init__(self, count, seed):
        super().__init__(count, seed)
        self.unseeded = [np.random.default_rng(), np.random.RandomState(), random.Random()]

    def __getitem__(self, index):
        inputs, targets = super().__getitem__(index)
        shift = np.random.rand() + random.random() + sum(rng.random() for rng in self.unseeded)
        return inputs | {"image": inputs["image"] + 0.1 * (torch.randn(5) + shift)}, targets


def patients(kind=Patients):
    return {
        "train": {name: kind(size, seed) for seed, (name, size) in enumerate(SIZES.items())},
        "test": {"south": kind(7, 10), "north": kind(12, 11)},
    }


def jittered():
    return patients(Jittered)


class TwoHeads(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(dropout))
        self.quantity, self.classes = nn.Linear(8, 1), nn.Linear(8, 3)

    def forward(self, age, image):
        hidden = self.body(torch.cat([image, age], 1))
        quantity = self.quantity(hidden)
        return self.classes(hidden), quantity


def two_losses(outputs, targets, weight=0.5):
    """The last term couples the batch's rows, and `vmap` could not run the branch."""
    loss = F.cross_entropy(outputs[0], targets[0]) + weight * F.mse_loss(outputs[1], targets[1])
    return loss + 0.1 * outputs[1].mean() ** 2 if loss > 0 else loss


def accuracy(outputs, targets):
    return {"hits": (outputs[0].argmax(1) == targets[0]).double().mean().item()}


class Plain(Dataset):
    """Hides its rows, so that fedrun must read them item by item."""

    def __init__(self, *columns):
        self.columns, self.reads = columns, 0

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, index):
        self.reads += 1
        return tuple(column[index] for column in self.columns)


def blob_arrays(classes=3):
    rng = np.random.default_rng(0)
    y = np.arange(90) % classes
    x = rng.normal(size=(90, 4)) + y[:, None]
    return {"x_train": x[:60], "y_train": y[:60], "x_test": x[60:], "y_test": y[60:]}


def blobs(classes=3, kind=Plain):
    arrays = {name: torch.tensor(values) for name, values in blob_arrays(classes).items()}
    return {split: kind(arrays[f"x_{split}"], arrays[f"y_{split}"]) for split in ("train", "test")}


def tensor_blobs():
    return blobs(kind=TensorDataset)


def mask_arrays():
    rng = np.random.default_rng(0)
    y = np.zeros((40, 9, 10), np.int64)
    for row, (top, left) in enumerate(rng.integers(6, size=(40, 2))):
        y[row, top : top + 3, left : left + 3] = 1 + row % 2
    return {"x_train": (y + 0.2 * rng.normal(size=y.shape))[:, None], "y_train": y}


def survival_arrays(count=120):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, 3))
    time = np.ceil(10 * rng.exponential(np.exp(-x @ [1.0, -1.0, 0.0])))  # Many times are tied.
    return {"x_train": x, "y_train": np.c_[time, rng.random(count) < 0.7]}


def as_dataset(arrays):
    return Plain(torch.tensor(arrays["x_train"]), torch.tensor(arrays["y_train"]))


Outputs = namedtuple("Outputs", ["logits", "hidden"])


class WithLogits(nn.Linear):
    def forward(self, x):
        return Outputs(super().forward(x), x)


class Bag(nn.Module):
    """Classifies padded sequences of ids."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 4, padding_idx=0), nn.Linear(4, 2)

    def forward(self, ids, lengths):
        return self.head(self.embedding(ids).sum(1) / lengths[:, None])


def pad(items):
    ids, labels = zip(*items, strict=True)
    lengths = torch.tensor([len(row) for row in ids])
    return (nn.utils.rnn.pad_sequence(ids, batch_first=True), lengths), torch.tensor(labels)


def sequences(lengths=lambda row: 1 + row % 5):
    def client(count):
        return [(torch.arange(lengths(row)) + 1 + row % 2, row % 2) for row in range(count)]

    train = {name: client(size) for name, size in SIZES.items()}
    return {"train": train, "test": client(10), "collate": pad}


def weighted():
    return nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))
