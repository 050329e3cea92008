"""From image files to 8-bit pixels."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from fedrun.data.io import files
from fedrun.errors import UsageError
from fedrun.support import console, limits

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_MOST_BYTES = 8e9
_ERRORS = SyntaxError, Image.DecompressionBombError


def bit_depth(paths: Sequence[Path]) -> int:
    """The bits that the 16-bit images use. Scanners store 8 to 14 in them, and do not say so."""
    brightest = 0
    for path in console.track(paths, "checking images", len(paths)):
        with files.reading(path, "an image", *_ERRORS), Image.open(path) as image:
            if image.mode.startswith("I"):
                brightest = max(brightest, int(np.asarray(image).max()))
    return next((bits for bits in (8, 10, 12, 14) if 0 < brightest < 2**bits), 16)


def decode(
    sources: Sequence[Path | IO[bytes]],
    origin: Path,
    size: tuple[int, int] | None = None,
    bits: int = 16,
) -> np.ndarray:
    """[images, height, width, channels], with one channel if every image is grey.

    Each is resized and cropped to the height and width in `size`.
    """
    pixels: np.ndarray = np.empty((0, 0, 0, 3), np.uint8)
    colour = False
    if size:
        _check_size(origin, len(sources), *size)
    for row, source in enumerate(console.track(sources, "reading images", len(sources))):
        name = source if isinstance(source, Path) else origin
        with files.reading(name, "an image", *_ERRORS), Image.open(source) as stored:
            colour |= Image.getmodebase(stored.mode) != "L"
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
    return pixels if colour else pixels[..., :1].copy()


def fitted(images: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Grey or RGB images in another height, width and number of channels, as `decode` fits them."""
    height, width, channels = shape
    fitted_images = np.empty((len(images), *shape), np.uint8)
    for place, pixels in zip(fitted_images, images, strict=True):
        image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        image = ImageOps.fit(image, (width, height)).convert("L" if channels == 1 else "RGB")
        place[:] = np.asarray(image).reshape(shape)
    return fitted_images


def _as_rgb(image: Image.Image, bits: int) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to white.
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise ValueError("it has 32 bits per pixel; save it with 8 or 16")
        image = Image.fromarray(np.minimum(values >> (bits - 8), 255).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    for paper in ("white", "black"):  # White ink shows on black only.
        shown = Image.alpha_composite(Image.new("RGBA", image.size, paper), image.convert("RGBA"))
        if np.asarray(shown).min() < 255 or np.asarray(image.convert("RGBA"))[..., 3].max() == 0:
            break
    return shown.convert("RGB")


def _check_size(origin: Path, count: int, height: int, width: int) -> None:
    size, what = 3 * count * height * width, f"{origin}: {count:,} images of {height}×{width}"
    if size > _MOST_BYTES:
        raise UsageError(
            f"{what} pass the limit of {console.size(_MOST_BYTES)}. Shrink them with "
            "data.image_size=."
        )
    limits.check_fits(2 * size, f"{what} (see data.image_size)")
