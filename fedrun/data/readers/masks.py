"""Read images with their masks, for segmentation."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedrun.config.schema import Data
from fedrun.data.examples import Examples, FileFormat, Source, number_clients
from fedrun.data.io import files, pixels
from fedrun.data.prepare import labels
from fedrun.errors import UsageError
from fedrun.support import console

_MAX_CLASSES = 255


def read_with_masks(listed: dict[str, list[Path]], root: Path, config: Data) -> Source:
    """Read each split's files. A file is an image if data.mask names another file for it."""
    pairs, warnings = _pair_up(listed, root, config.mask)
    images = [image for of_split in pairs.values() for image in of_split]
    bits = pixels.bit_depth(images)
    side = config.image_size
    x = pixels.decode(images, root, (side, side) if side else None, bits)
    all_pairs = [pair for of_split in pairs.values() for pair in of_split.items()]
    y, values = _read_masks(all_pairs, x.shape[1:3])

    splits, start = {}, 0
    for split, of_split in pairs.items():
        rows = slice(start, start := start + len(of_split))
        folders = [image.parent.relative_to(root).as_posix() for image in of_split]
        # A folder is usually one patient or one video, so it is a client, and is held out whole.
        owners = number_clients(np.array(folders)) if len(set(folders)) > 1 else ()
        splits[split] = Examples(x[rows], y[rows], *owners)
    source = Source("segmentation", values, splits["train"], file_format=FileFormat(bits=bits))
    has_folders = splits["train"].client is not None
    return replace(source.with_splits(splits), warnings=warnings, holds_out_clients=has_folders)


def mask_of(image: Path, pattern: str) -> Path:
    name = pattern.replace("{stem}", image.stem).replace("{name}", image.name)
    return (image.parent / name).resolve()


def _pair_up(
    listed: dict[str, list[Path]], root: Path, pattern: str
) -> tuple[dict[str, dict[Path, Path]], list[str]]:
    """Return each image's mask by split, and a warning if some files belong to no pair."""
    if "{stem}" not in pattern and "{name}" not in pattern:
        raise UsageError(f"data.mask={pattern} needs {{stem}}, as in '{{stem}}_mask.png'.")
    pairs, unpaired = {}, []
    for split, paths in listed.items():
        masks = {path: mask_of(path, pattern) for path in paths}
        found = {
            path: mask for path, mask in masks.items() if mask.is_file() and mask != path.resolve()
        }
        are_masks = set(found.values())
        unpaired += [
            path for path in paths if path not in found and path.resolve() not in are_masks
        ]
        if found:
            pairs[split] = found
    if "train" not in pairs:
        example = f", such as {mask_of(unpaired[0], pattern)}" if unpaired else ""
        raise UsageError(f"No training image below {root} has a mask by data.mask{example}.")
    warning = f"Skipped {len(unpaired):,} images that have no mask, such as "
    return pairs, [warning + f"{path}." for path in unpaired[:1]]


def _read_masks(pairs: list[tuple[Path, Path]], size: tuple[int, ...]) -> tuple[np.ndarray, list]:
    """Return the class numbers, [images, height, width], and their values in the files."""
    classes = np.empty((len(pairs), *size), np.uint8)
    numbers: dict[int, int] = {}  # in the order of their first appearance
    for row, (image_path, path) in enumerate(console.track(pairs, "reading masks", len(pairs))):
        with (
            files.reading(path, "a mask"),
            Image.open(path) as stored,
            Image.open(image_path) as image,
        ):
            if stored.format == "JPEG":
                raise ValueError("JPEG blurs a mask's values; save it as PNG")
            mask, expected = ImageOps.exif_transpose(stored), ImageOps.exif_transpose(image).size
            if mask.size != expected:
                raise ValueError(f"its size is {mask.size}, and its image's is {expected}")
            values = _values(ImageOps.fit(mask, (size[1], size[0]), Image.Resampling.NEAREST))
        distinct, inverse = np.unique(values, return_inverse=True)
        known = [numbers.setdefault(value, len(numbers)) for value in distinct.tolist()]
        if len(numbers) > _MAX_CLASSES:
            raise UsageError(
                f"With {path}, the masks have over {_MAX_CLASSES} different values, too many to "
                "be classes. Save each class as one value, without smoothing its edges."
            )
        classes[row] = np.array(known)[inverse].reshape(size)
    names, in_order = labels.number_mask_values(list(numbers), "The masks")
    return in_order[classes], names


def _values(mask: Image.Image) -> np.ndarray:
    """Return a number for each pixel: its grey level, its index in a palette, or 0x1RRGGBB."""
    if mask.mode in ("P", "L") or mask.mode.startswith("I"):
        return np.asarray(mask)
    red, green, blue = np.asarray(mask.convert("RGB")).astype(np.int64).transpose(2, 0, 1)
    return np.where((red == green) & (green == blue), red, 2**24 + (red << 16 | green << 8 | blue))
