"""Small, ordinary data of each kind, as users save it, each with a pooled scikit-learn model."""

import csv
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits, load_wine
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def write_csv(name, header, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return Path(name).resolve()


def write_arrays(name, x, y, client=None):
    np.savez(name, x_train=x, y_train=y, **({} if client is None else {"client_train": client}))
    return f"data=arrays data.path={Path(name).resolve()}"


def classifier():
    return make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))


def raw_features():
    """Columns of sizes from 0.1 to 1,000."""
    x, y = load_wine(return_X_y=True)
    return write_arrays("wine.npz", x, y) + " partition.clients=5", x, y, classifier()


def correlated_features():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(250, 1)) + 0.3 * rng.normal(size=(250, 60))
    y = x @ rng.normal(0.02, 0.05, 60) + 0.1 * rng.normal(size=250)
    rows = np.c_[np.arange(250) % 5, x, y].tolist()
    path = write_csv("spectra.csv", ["site", *(f"x{n}" for n in range(60)), "label"], rows)
    return f"data=table data.path={path} data.client=site", x, y, Ridge()


def large_targets():
    rng = np.random.default_rng(0)
    x = rng.normal([120, 3, 1980], [40, 1, 20], (200, 3))
    y = 2e5 + (x - x.mean(0)) @ [1500, 9000, 800] + 8000 * rng.normal(size=200)
    rows = np.c_[np.arange(200) % 4, x, y].tolist()
    path = write_csv("houses.csv", ["town", "area", "rooms", "built", "label"], rows)
    return f"data=table data.path={path} data.client=town", x, y, Ridge()


def _texts(topics):
    """Each row's words are mostly common ones, and some belong to its topics."""
    rng, words = np.random.default_rng(1), 100 + 10 * topics.shape[1]
    common = 1 / np.arange(1, 101)
    counts = np.zeros((len(topics), words), int)
    for row, has_topic in zip(counts, topics, strict=True):
        row[:100] = rng.multinomial(8, common / common.sum())
        for topic in np.flatnonzero(has_topic):
            np.add.at(row, 100 + 10 * topic + rng.integers(10, size=2), 1)
    texts = [" ".join(f"w{word}" for word in np.repeat(np.arange(words), row)) for row in counts]
    return texts, counts


def single_label_text():
    y = np.random.default_rng(0).integers(4, size=300)
    texts, x = _texts(np.eye(4)[y])
    path = write_csv("posts.csv", ["text", "label"], zip(texts, y, strict=True))
    return f"data=text data.path={path}", x, y, LogisticRegression(max_iter=1000)


def tags():
    rng = np.random.default_rng(0)
    y = np.eye(12, dtype=int)[rng.integers(12, size=(1200, 2))].max(1)
    texts, x = _texts(y)
    labels = ["|" + "|".join(f"t{tag}" for tag in np.flatnonzero(row)) + "|" for row in y]
    path = write_csv("tagged.csv", ["text", "label"], zip(texts, labels, strict=True))
    return (
        f"data=text data.path={path} partition=iid partition.clients=4",
        x,
        y,
        OneVsRestClassifier(LogisticRegression(C=10)),
    )


def images():
    """Dark ink on white paper, as scans are."""
    x, y = load_digits(return_X_y=True)
    pixels = (255 - 15 * x[:500]).astype(np.uint8)
    return (
        write_arrays("scans.npz", pixels.reshape(-1, 8, 8), y[:500]),
        pixels,
        y[:500],
        classifier(),
    )


def uneven_clients():
    """From 1 to 100 rows, each client around a centre of its own."""
    rng = np.random.default_rng(0)
    client = np.repeat(np.arange(14), [100, 80, 60, 30, 20, 10, 6, 4, 3, 2, 2, 1, 1, 1])
    x = rng.normal(size=(len(client), 8)) + 0.5 * rng.normal(size=(14, 8))[client]
    y = (x @ rng.normal(size=(8, 3)) + 0.3 * rng.normal(size=(len(client), 3))).argmax(1)
    return write_arrays("uneven.npz", x, y, client), x, y, classifier()


KINDS = [
    raw_features,
    correlated_features,
    large_targets,
    single_label_text,
    tags,
    images,
    uneven_clients,
]
