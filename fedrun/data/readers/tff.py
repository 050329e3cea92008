"""Read TensorFlow Federated's HDF5 files, which hold /examples/CLIENT/FEATURE."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from fedrun.config.schema import Data
from fedrun.data.augment import ImageInput
from fedrun.data.clients.limits import limit_client_sizes
from fedrun.data.examples import Examples, LazyExamples, Matrix, Source, offsets_of
from fedrun.data.io import cache, files
from fedrun.data.io.download import Remote
from fedrun.data.prepare.labels import count_matrix, positions, shares
from fedrun.data.prepare.words import BagOfWords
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
    train, test = _read_images(config, "fed_cifar100", "image")
    # The test clients are other clients than the training clients, but have the same ids.
    test = replace(test, client_names=[f"test {name}" for name in test.client_names or []])
    return cifar.to_source(config, 100, {"train": train, "test": test})


def femnist(config: Data) -> Source:
    train, test = _read_images(config, "fed_emnist", "pixels")
    return Source("multiclass", list(range(62)), train, test, images=ImageInput())


def shakespeare(config: Data) -> Source:
    """Read the HDF5 files, or else a table of roles and their speeches."""
    path = Path(config.path or "")
    if path.is_file() and not {".h5", ".tar"} & set(path.suffixes):
        return text(config.with_options(text=config.text or "text", client=config.client or "role"))

    texts: list[str] = []
    splits: dict[str, Any] = {}
    paths = _unpack(config, "shakespeare", ["shakespeare_train.h5", "shakespeare_test.h5"])
    for split, path in zip(("train", "test"), paths, strict=True):
        with files.reading(path, _FORM, KeyError), h5py.File(path, locking=False) as file:
            roles = sorted(file["examples"])
            speeches = [file["examples"][role]["snippets"].asstr()[()] for role in roles]
        owner = np.repeat(np.arange(len(speeches)), [*map(len, speeches)])
        text_indices = len(texts) + np.arange(len(owner))[:, None]
        splits[split] = Examples(text_indices, np.empty((len(owner), 0)), owner, roles)
        texts += [speech for of_role in speeches for speech in of_role]
    return Source("next_token", None, **splits, texts=texts)


def stackoverflow(config: Data) -> Source:
    names = [f"stackoverflow_{part}.h5" for part in ("train", "test", "held_out")]
    paths = _unpack(config, "stackoverflow", names if config.val_fraction else names[:2], names)
    [word_file] = _unpack(config, "stackoverflow.word_count", ["stackoverflow.word_count"])
    [tag_file] = _unpack(config, "stackoverflow.tag_count", ["stackoverflow.tag_count"])
    with files.reading(word_file, "words and counts", IndexError), word_file.open("rb") as lines:
        words = [line.split()[0].decode() for line in islice(lines, config.max_words)]
    with files.reading(tag_file, "a JSON object of tag counts", TypeError, AttributeError):
        counts = json.loads(tag_file.read_bytes())
        tags = sorted(counts.keys(), key=lambda tag: -counts[tag])[: config.max_tags]
    splits: list[Any] = [_open_questions(path, config, words, tags) for path in paths]
    identity = cache.hash_files([*paths[:2], word_file, tag_file])
    bag = BagOfWords(r"\S+", lower_case=False, vocabulary=words)
    return replace(Source("multilabel", tags, *splits), identity=identity, applied_steps=[bag])


def _unpack(config: Data, archive: str, names: list[str], spare: Sequence[str] = ()) -> list[Path]:
    remote = Remote(f"{HOME}{archive}.tar.bz2", f"sha256:{SHA256[archive]}")
    return files.unpack_archive(config, remote, names, spare)


def _read_images(config: Data, archive: str, feature: str) -> Iterator[Examples]:
    for path in _unpack(config, archive, [f"{archive}_train.h5", f"{archive}_test.h5"]):
        parse = partial(_parse_images, path, feature)
        parsed = cache.cached(archive, cache.hash_files([path]), parse, [path])
        yield Examples(parsed["x"], parsed["y"], parsed["client"], parsed["names"])


def _parse_images(path: Path, feature: str) -> dict[str, Any]:
    x, y = [], []
    with files.reading(path, _FORM, KeyError), h5py.File(path, locking=False) as file:
        clients = sorted(file["examples"])
        for client in console.track(clients, f"reading {path.name}", len(clients)):
            images = file["examples"][client][feature][()]
            if feature == "pixels":  # These are bytes divided by 255; bytes need less memory.
                images = (images[..., None] * 255).round()
            x.append(images.astype(np.uint8))
            y.append(file["examples"][client]["label"][()].astype(np.int64))
        owner = np.repeat(np.arange(len(y)), [len(labels) for labels in y])
        return {"x": np.concatenate(x), "y": np.concatenate(y), "client": owner, "names": clients}


def _open_questions(path: Path, config: Data, words: list[str], tags: list[str]) -> LazyExamples:
    """Read the clients' names and sizes. A client's questions are read when it is sampled."""
    with files.reading(path, _FORM, KeyError):
        group = h5py.File(path, locking=False)["examples"]

        def index() -> dict[str, Any]:
            ids = sorted(group)
            listing = console.track(ids, f"indexing {path.name}", len(ids))
            sizes = [len(group[client]["tags"]) for client in listing]
            return {"ids": np.array(ids), "sizes": np.array(sizes)}

        indexed = cache.cached("stackoverflow", cache.hash_files([path]), index, [path])
    is_train = path.stem.endswith("train")
    sizes = limit_client_sizes(config, indexed["sizes"]) if is_train else indexed["sizes"]
    ids, sizes = indexed["ids"][sizes > 0], sizes[sizes > 0]
    word_column = positions(map(str.encode, words))
    tag_column = positions(map(str.encode, tags))

    def read(client: int, rows: np.ndarray) -> tuple[Matrix, Matrix]:
        """Compute the features of `BagOfWords` from the stored bytes, without decoding them."""
        with files.reading(path, _FORM, KeyError):
            stored, first = group[str(ids[client])], rows.min()
            span = slice(first, rows.max() + 1)
            fields = [stored[name][span][rows - first] for name in ("tokens", "title", "tags")]
        body, title, tagged = fields
        tokens = [a.split() + b.split() for a, b in zip(body, title, strict=True)]
        x = shares(count_matrix(tokens, word_column), [len(row) for row in tokens])
        return x, count_matrix([[*set(row.split(b"|"))] for row in tagged], tag_column)

    return LazyExamples(offsets_of(sizes), read)
