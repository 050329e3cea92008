"""TensorFlow Federated's HDF5 files, which hold /examples/CLIENT/FEATURE."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from fedrun.config.schema import Data
from fedrun.data.augment import ImageInput
from fedrun.data.clients.split import clients_within_limits
from fedrun.data.examples import Examples, LazyExamples, Matrix, Source, offsets_of
from fedrun.data.io import cache, files
from fedrun.data.io.download import Remote
from fedrun.data.prepare.labels import count_matrix, shares
from fedrun.data.readers import cifar
from fedrun.data.readers.text import text
from fedrun.support import console

HOME = "https://storage.googleapis.com/tff-datasets-public/"
SHA256 = {
    "fed_cifar100": "e8575e22c038ecef1ce6c7d492d7abee7da13b1e1ba9b70a7fc18531ba7590de",
    "fed_emnist": "fe1ed5a502cea3a952eb105920bff8cffb32836b5173cb18a57a32c3606f3ea0",
    "shakespeare": "0285be9906cb5f268092eee4edeeacfc2af4574f2941f7cc2f08a321d7f5c707",
    "stackoverflow": "99eca2f8b8327a09e5fc123979df2d237acbc5e52322f6d86bf523ee47b961a2",
    "stackoverflow.word_count": "1dc00256d6e527c54b9756d968118378ae14e6692c0b3b6cad470cdd3f0c519c",
    "stackoverflow.tag_count": "6fe281cec490d9384a290d560072438e7e2b377bbb823876ce7bd6f82696772d",
}
_FORM = "TensorFlow Federated's HDF5"


def fed_cifar100(config: Data) -> Source:
    splits, names = _images(config, "fed_cifar100", "image", lambda x: x)
    names["test"] = [f"test {name}" for name in names["test"]]  # other clients, numbered anew
    return replace(cifar.as_source(config, 100, splits), client_names=names)


def femnist(config: Data) -> Source:
    # The pixels are 8-bit values divided by 255, so bytes hold them in a quarter of the memory.
    splits, names = _images(config, "fed_emnist", "pixels", lambda x: (x[..., None] * 255).round())
    return Source("multiclass", list(range(62)), **splits, images=ImageInput(), client_names=names)


def shakespeare(config: Data) -> Source:
    """Also from a table of roles and their speeches."""
    given = Path(config.path or "")
    if given.is_file() and not {".h5", ".tar"} & set(given.suffixes):
        return text(config.having(text=config.text or "text", client=config.client or "role"))

    texts: list[str] = []
    splits: dict[str, Any] = {}
    names = {}
    paths = _unpacked(config, "shakespeare", ["shakespeare_train.h5", "shakespeare_test.h5"])
    for split, path in zip(("train", "test"), paths, strict=True):
        with files.reading(path, _FORM, KeyError), h5py.File(path, locking=False) as file:
            names[split] = sorted(file["examples"])
            speeches = [file["examples"][role]["snippets"].asstr()[()] for role in names[split]]
        owner = np.repeat(np.arange(len(speeches)), [*map(len, speeches)])
        places = len(texts) + np.arange(len(owner))[:, None]
        splits[split] = Examples(places, np.empty((len(owner), 0)), owner)
        texts += [speech for own in speeches for speech in own]
    return Source("next_token", None, **splits, texts=texts, client_names=names)


def stackoverflow(config: Data) -> Source:
    names = [f"stackoverflow_{part}.h5" for part in ("train", "test", "held_out")]
    paths = _unpacked(config, "stackoverflow", names if config.val_fraction else names[:2], names)
    [word_file], [tag_file] = (
        _unpacked(config, name, [name])
        for name in ("stackoverflow.word_count", "stackoverflow.tag_count")
    )
    with files.reading(word_file, "words and counts", IndexError), word_file.open("rb") as lines:
        words = [line.split()[0].decode() for line in islice(lines, config.max_words)]
    with files.reading(tag_file, "a JSON object of tag counts", TypeError, AttributeError):
        counts = json.loads(tag_file.read_bytes())
        tags = sorted(counts.keys(), key=lambda tag: -counts[tag])[: config.max_tags]
    train, test, *val = (_questions(path, config, words, tags) for path in paths)
    return Source(
        "multilabel",
        tags,
        train,
        test,
        val[0] if val else None,
        identity=cache.content([*paths[:2], word_file, tag_file]),
        preparation={"vocabulary": words, "token_pattern": r"\S+", "lower_case": False},
    )


def _unpacked(
    config: Data, archive: str, members: list[str], spare: Sequence[str] = ()
) -> list[Path]:
    remote = Remote(f"{HOME}{archive}.tar.bz2", f"sha256:{SHA256[archive]}")
    return files.unpacked(config, remote, members, spare)


def _images(
    config: Data, archive: str, feature: str, to_bytes: Callable[[np.ndarray], np.ndarray]
) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """The examples and the clients' names, by split."""

    def read(path: Path) -> dict[str, Any]:
        def parse() -> dict[str, Any]:
            x, y = [], []
            with files.reading(path, _FORM, KeyError), h5py.File(path, locking=False) as file:
                clients = sorted(file["examples"])
                for client in console.track(clients, f"reading {path.name}", len(clients)):
                    x.append(to_bytes(file["examples"][client][feature][()]).astype(np.uint8))
                    y.append(file["examples"][client]["label"][()].astype(np.int64))
                owner = np.repeat(np.arange(len(y)), [len(labels) for labels in y])
                return {
                    "x": np.concatenate(x),
                    "y": np.concatenate(y),
                    "client": owner,
                    "names": clients,
                }

        return cache.cached(archive, cache.content([path]), parse, [path])

    train, test = _unpacked(config, archive, [f"{archive}_train.h5", f"{archive}_test.h5"])
    found = {"train": read(train), "test": read(test)}
    names = {split: own.pop("names") for split, own in found.items()}
    return {split: Examples(**own) for split, own in found.items()}, names


def _questions(path: Path, config: Data, words: list[str], tags: list[str]) -> LazyExamples:
    """Only the clients' names and sizes are read now. A client is encoded when it is drawn."""
    with files.reading(path, _FORM, KeyError):
        group = h5py.File(path, locking=False)["examples"]

        def index() -> dict[str, Any]:
            ids = sorted(group)
            listing = console.track(ids, f"indexing {path.name}", len(ids))
            return {
                "ids": np.array(ids),
                "sizes": np.array([len(group[i]["tags"]) for i in listing]),
            }

        found = cache.cached("stackoverflow", cache.content([path]), index, [path])
    is_train = path.stem.endswith("train")
    sizes = clients_within_limits(config, found["sizes"]) if is_train else found["sizes"]
    ids, sizes = found["ids"][sizes > 0], sizes[sizes > 0]
    word_column = {word.encode(): column for column, word in enumerate(words)}
    tag_column = {tag.encode(): column for column, tag in enumerate(tags)}

    def read(client: int, rows: np.ndarray) -> tuple[Matrix, Matrix]:
        with files.reading(path, _FORM, KeyError):
            own = group[str(ids[client])]
            first, last = rows.min(), rows.max()
            body, title, tagged = (
                own[name][first : last + 1][rows - first] for name in ("tokens", "title", "tags")
            )
        tokens = [a.split() + b.split() for a, b in zip(body, title, strict=True)]
        x = shares(count_matrix(tokens, word_column), [len(row) for row in tokens])
        return x, count_matrix([[*set(row.split(b"|"))] for row in tagged], tag_column)

    return LazyExamples(offsets_of(sizes), read)
