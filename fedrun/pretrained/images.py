"""Bring images into the form that a pretrained model was trained on, and export that step."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedrun.config.schema import Settings
from fedrun.data.augment import ImageInput, to_uint8_images
from fedrun.data.examples import Examples, Source
from fedrun.data.io import files, image_processors
from fedrun.errors import UsageError
from fedrun.support import hub


def as_images(source: Source) -> Source:
    splits = source.splits
    for name, rows in splits.items():
        is_array = isinstance(rows, Examples) and not (source.steps or source.is_streamed)
        x = to_uint8_images(rows.x) if is_array else None
        if x is None:
            raise UsageError(
                "model=pretrained needs texts or images, which it prepares in its own way. Give "
                "text as strings, and images as uint8 or as floats in [0, 1] with channels first. "
                "For a Dataset, build the model with timm or transformers, and pass it as `model`."
            )
        splits[name] = replace(rows, x=x)
    return replace(source, **splits, identity=source.fingerprint)


def image_input(name: str, source: Source, settings: Settings) -> ImageInput:
    """Return the transformation of images that the model expects.

    The library's processor takes one image at a time on the CPU. It is therefore used only where
    batched resizing and scaling would give another result.
    """
    folder, side = hub.folder_of(name), settings.data.image_size
    with files.reading(folder, "a model for images", KeyError, TypeError, AttributeError):
        images = _resize_and_scale(folder, side)
    if settings.model.processor:
        shape = source.train.take(np.arange(1)).x.shape[1:]
        if not _equals_processor(_resize_and_scale(folder, None), name, shape):
            processor = image_processors.processor_settings(name, side)
            images = ImageInput(processor=json.dumps(processor))
    if source.images and source.images.augment:
        return replace(images, augment=True, crop=source.images.crop, padding=source.images.padding)
    return images


def export_processor(config: Any, folder: Path, source: str, side: int | None) -> None:
    processor = image_processors.processor_settings(source, side)
    if "pretrained_cfg" in processor:  # timm keeps it in the model's configuration.
        config.pretrained_cfg = processor["pretrained_cfg"]
        config.label_names = list(config.id2label.values())  # Else the source's names are saved.
    else:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "preprocessor_config.json").write_text(json.dumps(processor, indent=2))


def _equals_processor(images: ImageInput, name: str, shape: tuple[int, ...]) -> bool:
    """Compare `images` with the processor on one image of noise, up to rounding to bytes."""
    # The noise avoids black and white, since Pillow clips between its two passes of resizing.
    noise = torch.tensor(np.random.default_rng(0).integers(80, 176, (1, *shape), np.uint8))
    processor = image_processors.processor_settings(name, None)
    expected = image_processors.process(json.dumps(processor), noise)
    actual = images(noise, expected.dtype)
    grey_level = 1 / (255 * min(images.std or [1]))
    return actual.shape == expected.shape and bool(abs(actual - expected).max() < 1.5 * grey_level)


def _resize_and_scale(folder: Path, side: int | None) -> ImageInput:
    """Read the resizing and scaling from timm's configuration or transformers' processor file."""
    if timm := json.loads((folder / "config.json").read_bytes()).get("pretrained_cfg"):
        usual_side, kept = timm["input_size"][-1], timm.get("crop_pct", 0.875)
        mean, std = timm["mean"], timm["std"]
        is_cubic = timm.get("interpolation") == "bicubic"
        crops = timm.get("crop_mode") != "squash"
    else:
        config = json.loads((folder / "preprocessor_config.json").read_bytes())
        resized = _side(config.get("size", 224))
        usual_side = _side(config["crop_size"]) if config.get("do_center_crop") else resized
        kept = config.get("crop_pct") if resized < 384 else None  # ConvNeXt's processor does this.
        kept = kept or usual_side / resized
        mean, std = config.get("image_mean") or [0], config.get("image_std") or [1]
        if not config.get("do_normalize", True):
            mean, std = [0], [1]
        is_cubic = config.get("resample") == 3
        crops = kept < 1
    side = side or usual_side
    return ImageInput(
        mean=tuple(mean),
        std=tuple(std),
        side=side,
        short_side=int(side / kept) if crops else None,
        interpolation="bicubic" if is_cubic else "bilinear",
    )


def _side(size: Any) -> int:
    return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]
