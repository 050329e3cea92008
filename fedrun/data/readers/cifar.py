"""Read CIFAR-10 and CIFAR-100 (Krizhevsky, 2009) from the original files, Parquet or folders."""

import hashlib
import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.augment import ImageInput
from fedrun.data.examples import Examples, Source
from fedrun.data.io import cache, files
from fedrun.data.io.download import Remote, download
from fedrun.data.io.pixels import decode
from fedrun.data.readers.images import read_folders
from fedrun.errors import UsageError

_HOME = "https://www.cs.toronto.edu/~kriz/"
ARCHIVES = {
    10: Remote(_HOME + "cifar-10-python.tar.gz", "md5:c58f30108f718f92721af3b95e74349a"),
    100: Remote(_HOME + "cifar-100-python.tar.gz", "md5:eb9058c3a382ffc7106e4002c42a8d85"),
}
# The batches are pickles, so only these exact files are ever opened.
BATCHES = {
    10: {
        "data_batch_1": "c99cafc152244af753f735de768cd75f",
        "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
        "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
        "data_batch_4": "634d18415352ddfa80567beed471001a",
        "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
        "test_batch": "40351d587109b95175f43aff81a1287e",
    },
    100: {"train": "16019d7e3df5f24257cddd939b257f8d", "test": "f0ef6b0ae62326f3e7ffdfab6717acfc"},
}
_NAMES = {
    10: "airplane automobile bird cat deer dog frog horse ship truck",
    100: """apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus
    butterfly camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab
    crocodile cup dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard
    lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain mouse mushroom
    oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine
    possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper snail snake
    spider squirrel streetcar sunflower sweet_pepper table tank telephone television tiger tractor
    train trout tulip turtle wardrobe whale willow_tree wolf woman worm""",
}
# The coarse label of each class of CIFAR-100.
_COARSE = """4 1 14 8 0 6 7 7 18 3 3 14 9 18 7 11 3 9 7 11 6 11 5 10 7 6 13 15 3 15 0 11 1 10 12 14
    16 9 11 5 5 19 8 8 15 13 14 17 18 10 16 4 17 4 2 0 17 4 18 17 10 3 2 12 12 16 12 1 9 19 2 10 0 1
    16 12 9 13 15 13 16 19 2 4 6 19 5 5 8 19 18 1 2 15 6 0 17 8 14 13"""


def cifar10(config: Data) -> Source:
    return to_source(config, 10, _read_splits(config, 10))


def cifar100(config: Data) -> Source:
    return to_source(config, 100, _read_splits(config, 100))


def to_source(config: Data, classes: int, splits: dict[str, Examples]) -> Source:
    for name in ("train", "test"):
        if name not in splits:
            raise UsageError(f"{config.path} has no {name} split of CIFAR-{classes}.")
        x, y = splits[name].x, splits[name].y
        if x.shape[1:] != (32, 32, 3) or y.min() < 0 or y.max() >= classes:
            raise UsageError(
                f"{config.path} is not CIFAR-{classes}: its {name} images have the shape "
                f"{list(x.shape[1:])} and labels from {y.min()} to {y.max()}."
            )
    if classes == 10:
        mean, std = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
        images = ImageInput(32, padding=4, augment=config.augment, mean=mean, std=std)
    else:
        images = ImageInput(24, augment=config.augment, per_image=True)
    names, train, test = _NAMES[classes].split(), splits["train"], splits["test"]
    coarse = np.array(_COARSE.split(), int) if classes == 100 else None
    is_whole = (len(train), len(test)) == (50_000, 10_000)
    remark = "" if is_whole else "a subset of the 50,000 and 10,000 images"
    return Source("multiclass", names, train, test, images=images, coarse=coarse, remark=remark)


def _read_splits(config: Data, classes: int) -> dict[str, Examples]:
    remote = ARCHIVES[classes]
    if config.path is None:
        return _from_batches([download(remote, config.name)], classes)
    root = files.existing_data_path(config)
    if root.is_file() and root.suffix != ".parquet":
        return _from_batches([root], classes)
    root = root.parent if root.is_file() else root
    if files.find(root, "train*.parquet"):
        return _from_parquet(root, classes)
    if (root / "train").is_dir():
        return _from_folders(root, classes)
    loose = list(filter(None, (files.find(root, name) for name in BATCHES[classes])))
    if len(loose) == len(BATCHES[classes]):
        return _from_batches(loose, classes)
    if archive := files.find(root, remote.name):
        return _from_batches([archive], classes)
    raise UsageError(
        f"{root} does not hold CIFAR-{classes}. Give {remote.name}, torchvision's folder, "
        "train*.parquet and test*.parquet, or train/CLASS/ and test/CLASS/ folders."
    )


def _by_split(arrays: dict[str, Any]) -> dict[str, Examples]:
    return {name: Examples(arrays[f"x_{name}"], arrays[f"y_{name}"]) for name in ("train", "test")}


def _from_batches(paths: list[Path], classes: int) -> dict[str, Examples]:
    """Read the original pickles. `paths` holds either the archive or all its unpacked batches."""
    checksums = BATCHES[classes]

    def parse() -> dict[str, Any]:
        stored = {path.name: path.read_bytes() for path in paths} if len(paths) > 1 else {}
        if not stored:
            files.for_each_member(paths[0], [*checksums], lambda n, f: stored.update({n: f.read()}))
        parts: dict[str, list[Any]] = {}
        for name, checksum in checksums.items():
            if hashlib.md5(stored[name], usedforsecurity=False).hexdigest() != checksum:
                raise UsageError(
                    f"{name} in {paths[0].parent} is not the original file, and an unknown pickle "
                    "can run code. Download it again, or save your data for data=arrays."
                )
            batch = pickle.loads(stored[name], encoding="latin1")
            split = "test" if "test" in name else "train"
            x = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            parts.setdefault(f"x_{split}", []).append(np.ascontiguousarray(x))
            parts.setdefault(f"y_{split}", []).append(batch.get("labels") or batch["fine_labels"])
        return {name: np.concatenate(values) for name, values in parts.items()}

    return _by_split(cache.cached(f"cifar{classes}", cache.hash_files(paths), parse, paths))


def _from_parquet(root: Path, classes: int) -> dict[str, Examples]:
    import pyarrow.parquet as pq

    folder = (files.find(root, "train*.parquet") or root).parent
    listed = {name: sorted(folder.glob(f"{name}*.parquet")) for name in ("train", "test")}
    if not listed["test"]:
        raise UsageError(f"{folder} has train*.parquet but no test*.parquet.")
    label = "label" if classes == 10 else "fine_label"

    def parse() -> dict[str, Any]:
        arrays = {}
        for split, paths in listed.items():
            form = f"CIFAR-{classes} with the columns img and {label}"
            with files.reading(paths[0], form, KeyError, TypeError):
                table = pq.read_table(paths)
                arrays[f"y_{split}"] = np.array(table[label].to_pylist(), np.int64)
                encoded = [io.BytesIO(image["bytes"]) for image in table["img"].to_pylist()]
            arrays[f"x_{split}"] = decode(encoded, paths[0])
        return arrays

    key = {split: cache.hash_files(paths) for split, paths in listed.items()}
    return _by_split(cache.cached(f"cifar{classes}", key, parse, listed["train"] + listed["test"]))


def _from_folders(root: Path, classes: int) -> dict[str, Examples]:
    source = read_folders(root, Data(name="images", options={"layout": "class"}))
    names, known = source.labels or [], _NAMES[classes].split()
    if unknown := min(set(names) - set(known), default=None):
        raise UsageError(f"{root}: {unknown} is not a class of CIFAR-{classes}. Try data=images.")
    number = np.array([known.index(name) for name in names])
    return {name: Examples(rows.x, number[rows.y]) for name, rows in source.splits.items()}
