"""Decodes image files into arrays of 8-bit pixels."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from fedrun.data.io import cache, files
from fedrun.errors import UsageError
from fedrun.support import console, limits

ImageFile = Path | IO[bytes]
SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_MAX_BYTES = 8e9
_PILLOW_ERRORS = SyntaxError, Image.DecompressionBombError


def decode_cached(paths: list[Path], origin: Path, side: int | None) -> dict[str, Any]:
    """Return the images as "x", the "bits" that 16-bit images use, and "warnings"."""

    def read() -> dict[str, Any]:
        bits = bit_depth(paths, origin)
        x = decode(paths, origin, (side, side) if side else None, bits)
        return {"x": x, "bits": bits}

    parsed = cache.cached("images", [cache.hash_files(paths), side], read, paths)
    note = f"{origin}: its 16-bit images use {parsed['bits']} bits, and are scaled by that range."
    return parsed | {"warnings": [note] if parsed["bits"] < 16 else []}


def bit_depth(sources: Sequence[ImageFile], origin: Path) -> int:
    """Return how many bits the 16-bit images use. Scanners often use 8 to 14 without saying so."""
    brightest = 0
    for source in console.track(sources, "checking images", len(sources)):
        name = source if isinstance(source, Path) else origin
        with files.reading(name, "an image", *_PILLOW_ERRORS), Image.open(source) as image:
            if image.mode.startswith("I"):
                brightest = max(brightest, int(np.asarray(image).max()))
    return next((bits for bits in (8, 10, 12, 14) if 0 < brightest < 2**bits), 16)


def decode(
    sources: Sequence[ImageFile], origin: Path, size: tuple[int, int] | None = None, bits: int = 16
) -> np.ndarray:
    """Decode images into [images, height, width, channels], with one channel if all are grey.

    If `size` gives a height and a width, each image is resized and cropped to them.
    """
    pixels: np.ndarray = np.empty((0, 0, 0, 3), np.uint8)
    has_colour = False
    if size:
        _check_size(origin, len(sources), *size)
    for row, source in enumerate(console.track(sources, "reading images", len(sources))):
        name = source if isinstance(source, Path) else origin
        with files.reading(name, "an image", *_PILLOW_ERRORS), Image.open(source) as stored:
            has_colour |= Image.getmodebase(stored.mode) != "L"
            image = _as_rgb(ImageOps.exif_transpose(stored), bits)
            array = np.asarray(ImageOps.fit(image, size[::-1]) if size else image)
        if row == 0:
            _check_size(origin, len(sources), *array.shape[:2])
            pixels = np.empty((len(sources), *array.shape), np.uint8)
        if array.shape != pixels.shape[1:]:
            raise UsageError(
                f"{name} is {array.shape[0]}×{array.shape[1]}, and earlier images are "
                f"{pixels.shape[1]}×{pixels.shape[2]}. Resize all with data.image_size=.",
                {"data.image_size": min(*array.shape[:2], *pixels.shape[1:3], 64)},
            )
        pixels[row] = array
    return pixels if has_colour else pixels[..., :1].copy()


def to_array(image: Image.Image, side: int | None, channels: int) -> np.ndarray:
    """Convert an image that a library has opened to [height, width, channels]."""
    if image.mode not in ("L", "RGB") or image.has_transparency_data:
        image = _as_rgb(image, bits=16)
    image = (ImageOps.fit(image, (side, side)) if side else image).convert(
        "RGB" if channels == 3 else "L"
    )
    return np.asarray(image).reshape(image.height, image.width, channels)


def resize(images: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Resize, crop and convert grey or RGB images to `shape`, which is height, width, channels."""
    height, width, channels = shape
    resized = np.empty((len(images), *shape), np.uint8)
    for row, pixels in enumerate(images):
        image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        image = ImageOps.fit(image, (width, height)).convert("L" if channels == 1 else "RGB")
        resized[row] = np.asarray(image).reshape(shape)
    return resized


def _as_rgb(image: Image.Image, bits: int) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to white.
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise ValueError("it has 32 bits per pixel; save it with 8 or 16")
        image = Image.fromarray(np.minimum(values >> (bits - 8), 255).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    flattened = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.asarray(flattened).min() == 255 and np.asarray(image)[..., 3].any():  # It is white ink.
        flattened = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
    return flattened.convert("RGB")


def _check_size(origin: Path, count: int, height: int, width: int) -> None:
    size = 3 * count * height * width
    images = f"{origin}: {count:,} images of {height}×{width}"
    if size > _MAX_BYTES:
        limit = console.size(_MAX_BYTES)
        raise UsageError(f"{images} pass the limit of {limit}. Shrink them with data.image_size=.")
    limits.check_fits(2 * size, f"{images} (see data.image_size)")
