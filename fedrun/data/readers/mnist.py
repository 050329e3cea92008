"""Read MNIST and Fashion-MNIST from IDX files."""

import gzip
import re
import zlib
from pathlib import Path

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.augment import ImageInput
from fedrun.data.examples import Examples, Source
from fedrun.data.io import files
from fedrun.data.io.download import Remote, download
from fedrun.errors import UsageError

HOMES = {
    "mnist": "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "fashion_mnist": "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
}
MD5 = {  # each file's checksum in MNIST and in Fashion-MNIST
    "train-images-idx3": ("f68b3c2dcbeaaa9fbdd348bbdeb94873", "8d4fb7e6c68d591d4c3dfef9ec88bf0d"),
    "train-labels-idx1": ("d53e105ee54ea40749a09fcbcd1e9432", "25c81989df183df01b3e8a0aad5dffbe"),
    "t10k-images-idx3": ("9fb629c4189551a2d022fa330f9573f3", "bef4ecab320f06d8554ea6380940ec79"),
    "t10k-labels-idx1": ("ec29112dd5afa0611ce80d1b7f02629c", "bb300cfdad3c16e7a12a480ee83cd310"),
}


def mnist(config: Data) -> Source:
    x, y, x_test, y_test = (_read_idx(_locate(config, stem)) for stem in MD5)
    for images, labels in ((x, y), (x_test, y_test)):
        if images.ndim != 3 or labels.shape != images.shape[:1] or labels.max() > 9:
            raise UsageError(f"{config.path}: the images and labels do not match {config.name}.")
    train = Examples(x[..., None], y.astype(np.int64))
    test = Examples(x_test[..., None], y_test.astype(np.int64))
    remark = "" if len(train) == 60_000 else "a subset of the 60,000 images"
    return Source("multiclass", list(range(10)), train, test, images=ImageInput(), remark=remark)


def _locate(config: Data, stem: str) -> Path:
    name, is_fashion = f"{stem}-ubyte", config.name != "mnist"
    if config.path is None:
        checksum = MD5[stem][1 if is_fashion else 0]
        return download(Remote(f"{HOMES[config.name]}{name}.gz", f"md5:{checksum}"), config.name)
    root = files.existing_data_path(config)
    root = root.parent if root.is_file() else root
    # torchvision and the cache keep both sets below one root, under the same file names.
    wanted, other = ("FashionMNIST", "MNIST") if is_fashion else ("MNIST", "FashionMNIST")
    if (root / wanted).is_dir() or (root / other).is_dir():
        root /= wanted
    elif files.find(root / config.name, "*-ubyte*"):
        root /= config.name
    for spelling in (name, f"{name}.gz", name.replace("-idx", ".idx")):
        if path := files.find(root, spelling):
            below = str(path.parent.relative_to(root)).lower()
            if re.search("fashion|mnist", below) and ("fashion" in below) != is_fashion:
                advice = f"Set data.path to the folder of {config.name}."
                raise UsageError(f"{path} seems to be {other}'s. {advice}")
            return path
    raise UsageError(f"{root} holds neither {name} nor {name}.gz.")


def _read_idx(path: Path) -> np.ndarray:
    with files.reading(path, "an IDX file", zlib.error):
        content = path.read_bytes()
        content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
        if content[:3] != b"\0\0\x08" or len(content) < 8:
            raise ValueError("it does not start like one of unsigned bytes")
        shape = np.frombuffer(content, ">u4", content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape).copy()
