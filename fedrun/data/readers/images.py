"""Image files, one folder per class."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from fedrun.config.schema import Data
from fedrun.data import cache, files
from fedrun.data.augment import ImageInput
from fedrun.data.examples import Examples, Source
from fedrun.errors import UsageError
from fedrun.support import console, limits

_MOST_BYTES = 8e9
_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_SPLITS = (
    dict.fromkeys(["train", "training"], "train")
    | dict.fromkeys(["test", "testing"], "test")
    | dict.fromkeys(["val", "valid", "validation", "dev"], "val")
)


def images(config: Data) -> Source:
    names, splits, warnings = read_folders(files.given_path(config), config.image_size)
    return Source("multiclass", names, **splits, images=ImageInput(), warnings=warnings)


def read_folders(
    root: Path, side: int | None = None
) -> tuple[list[str], dict[str, Any], list[str]]:
    """The class names, the examples of each split, and warnings."""
    if not root.is_dir():
        raise UsageError(f"{root} must be a folder that holds one folder per class.")
    above = {_SPLITS[p.name.lower()]: p for p in _visible(root) if p.name.lower() in _SPLITS}
    listed: dict[str, list[tuple[str, Path]]] = {}
    beside = [path for path in _visible(root) if path not in above.values() and path.is_dir()]
    skipped = [path for folder in beside if "train" in above for path in _files_below(folder)]
    for split, folder in (above if "train" in above else {"train": root}).items():
        for child in _visible(folder):
            for path in _files_below(child):
                if child.is_dir() and path.suffix.lower() in _SUFFIXES:
                    listed.setdefault(split, []).append((child.name, path))
                else:
                    skipped.append(path)
    names = sorted({name for items in listed.values() for name, _ in items})
    if "train" not in listed or len(names) < 2:
        raise UsageError(f"{root} must hold CLASS/image files for two classes or more.")

    for name in set(names) - {name for name, _ in listed["train"]}:
        raise UsageError(f"{root}: the class {name} has no training images. Rename or remove it.")

    paths = [path for split in sorted(listed) for _, path in listed[split]]
    key = [cache.content(paths), side]
    pixels = cache.cached("images", key, lambda: {"x": decode(paths, root, side)})["x"]
    splits, number, start = {}, {name: i for i, name in enumerate(names)}, 0
    for split in sorted(listed):
        y = np.array([number[name] for name, _ in listed[split]])
        splits[split], start = Examples(pixels[start : start + len(y)], y), start + len(y)
    warning = f"Skipped {len(skipped):,} files that are not images in a class's folder, such as "
    return names, splits, [warning + f"{path}." for path in skipped[:1]]


def decode(
    sources: Sequence[Path | IO[bytes]], origin: Path, side: int | None = None
) -> np.ndarray:
    """[images, height, width, channels], with one channel if every image is grey."""
    pixels: np.ndarray = np.empty((0, 0, 0, 3), np.uint8)
    colour = False
    if side:
        _check_size(origin, len(sources), side, side)
    for row, source in enumerate(console.track(sources, "reading images", len(sources))):
        name = source if isinstance(source, Path) else origin
        with files.reading(name, "an image", SyntaxError), Image.open(source) as stored:
            colour |= Image.getmodebase(stored.mode) != "L"
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):  # Pillow would clip these to white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            elif image.mode in ("I", "F"):
                raise ValueError("it has 32 bits per pixel; save it with 8 or 16")
            image = image.convert("RGB")
            array = np.asarray(ImageOps.fit(image, (side, side)) if side else image)
        if row == 0:
            _check_size(origin, len(sources), *array.shape[:2])
            pixels = np.empty((len(sources), *array.shape), np.uint8)
        if array.shape != pixels.shape[1:]:
            raise UsageError(
                f"{name} is {array.shape[0]}×{array.shape[1]}, and earlier images are "
                f"{pixels.shape[1]}×{pixels.shape[2]}. Resize all with data.image_size=."
            )
        pixels[row] = array
    return pixels if colour else pixels[..., :1].copy()


def _check_size(origin: Path, count: int, height: int, width: int) -> None:
    size, what = 3 * count * height * width, f"{origin}: {count:,} images of {height}×{width}"
    if size > _MOST_BYTES:
        raise UsageError(
            f"{what} pass the limit of {console.size(_MOST_BYTES)}. Shrink them with "
            "data.image_size=."
        )
    limits.check_fits(2 * size, f"{what} (see data.image_size)")


def _visible(folder: Path) -> list[Path]:
    return sorted((p for p in folder.iterdir() if not files.is_hidden(p)), key=lambda p: p.name)


def _files_below(path: Path) -> list[Path]:
    return [f for child in _visible(path) for f in _files_below(child)] if path.is_dir() else [path]
