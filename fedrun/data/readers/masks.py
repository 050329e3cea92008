"""Read images with their masks, for segmentation."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedrun.config.schema import Data
from fedrun.data.examples import FileFormat, Source
from fedrun.data.io import files, pixels
from fedrun.data.prepare import labels
from fedrun.data.readers import image_layout
from fedrun.data.readers.image_folders import Picture, list_pictures
from fedrun.data.rows_by_split import divide_by_split, number_splits
from fedrun.errors import UsageError
from fedrun.support import console

_MAX_CLASSES = 255


def read_with_masks(root: Path, config: Data) -> Source:
    """Read the images below `root`. A file is an image if data.mask names another file for it."""
    if not (config.mask and config.task == "segmentation" and root.is_dir()):
        raise UsageError(
            "task=segmentation and data.mask go together, on a folder of images. The pattern "
            "names each image's mask, as in data.mask='{stem}_mask.png'."
        )
    pairs, warnings = _pair_up(list_pictures(root, config), root, config.mask)
    paths = [picture.path for picture in pairs]
    parsed = pixels.decode_cached(paths, root, config.image_size)
    y, values = read_masks([*zip(paths, pairs.values(), strict=True)], parsed["x"].shape[1:3])
    keys = image_layout.find_keys(_names_by_level(list(pairs), config), paths, root, config)
    return Source(
        "segmentation",
        values,
        **divide_by_split(parsed["x"], y, number_splits(x.split for x in pairs), **keys),
        file_format=FileFormat(bits=parsed["bits"]),
        warnings=warnings + parsed["warnings"],
    )


def _names_by_level(pictures: list[Picture], config: Data) -> dict[str, list[str]]:
    """Return each image's "client" and "group", as far as its folders give them."""
    if config.layout:
        levels = image_layout.parse_layout(config)
        if shallow := [picture for picture in pictures if len(picture.folders) < len(levels)]:
            raise UsageError(f"{shallow[0].path} has fewer folders than data.layout has levels.")
        return {name: [x.folders[level] for x in pictures] for level, name in enumerate(levels)}
    if len({picture.folders for picture in pictures if picture.split == "train"}) < 2:
        return {}
    # A folder is usually one patient or one video, so it is a client, and is held out whole.
    folders = ["/".join(picture.folders) or "." for picture in pictures]
    groups = [f"{x.split}/{name}" for x, name in zip(pictures, folders, strict=True)]
    return {"client": folders, "group": groups}


def _pair_up(
    pictures: list[Picture], root: Path, pattern: str
) -> tuple[dict[Picture, Path], list[str]]:
    """Return each image's mask, and a warning if some files belong to no pair."""
    if "{stem}" not in pattern and "{name}" not in pattern:
        raise UsageError(f"data.mask={pattern} needs {{stem}}, as in '{{stem}}_mask.png'.")
    masks = {picture: mask_of(picture.path, pattern) for picture in pictures}
    pairs = {x: mask for x, mask in masks.items() if mask.is_file() and mask != x.path.resolve()}
    are_masks = set(pairs.values())
    unpaired = [x.path for x in pictures if x not in pairs and x.path.resolve() not in are_masks]
    if not any(picture.split == "train" for picture in pairs):
        example = f", such as {mask_of(unpaired[0], pattern)}" if unpaired else ""
        raise UsageError(f"No training image below {root} has a mask by data.mask{example}.")
    warning = f"Skipped {len(unpaired):,} images that have no mask, such as "
    return pairs, [warning + f"{path}." for path in unpaired[:1]]


def mask_of(image: Path, pattern: str) -> Path:
    name = pattern.replace("{stem}", image.stem).replace("{name}", image.name)
    return (image.parent / name).resolve()


def read_masks(pairs: list[tuple[Path, Path]], size: tuple[int, ...]) -> tuple[np.ndarray, list]:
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
