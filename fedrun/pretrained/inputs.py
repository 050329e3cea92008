"""Data in the form that a pretrained model was trained on."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedrun.config.schema import Settings
from fedrun.data.augment import ImageInput, as_bytes
from fedrun.data.examples import Examples, Source
from fedrun.data.io import files, image_processors
from fedrun.errors import UsageError
from fedrun.pretrained.hooks import what_trains
from fedrun.pretrained.pooling import pooling_for
from fedrun.support import hub


def prepare_inputs(source: Source, settings: Settings) -> Source:
    """Return the data in the model's form, and record the model's source with its revision.

    The preparation's `pretrained_settings` are those with which the run must be opened again.
    """
    model = settings.model
    if source.texts is None:
        source, kind = source if source.images else _as_images(source), "images"
    else:
        kind = "next_token" if source.task == "next_token" else "text"
    name, pooling = hub.pinned(model.source or hub.DEFAULTS[kind]), model.pooling
    if kind == "images":
        source = replace(source, images=_image_input(name, source, settings))
    elif kind == "text":
        pooling = pooling_for(name, pooling, what_trains(model.tune, is_next_token=False))
    chosen = {
        "source": name,
        "pooling": pooling,
        "processor": model.processor,
        "chat_markers": model.chat_markers,
    }
    recorded = {"pretrained": name, "pretrained_settings": chosen}
    return replace(source, preparation=source.preparation | recorded)


def _as_images(source: Source) -> Source:
    splits: dict[str, Any] = source.splits
    for name, rows in splits.items():
        if not isinstance(rows, Examples) or source.fits or (x := as_bytes(rows.x)) is None:
            raise UsageError(
                "model=pretrained needs texts or images, which it prepares in its own way. Give "
                "text as strings, and images as uint8 or as floats in [0, 1] with channels first."
            )
        splits[name] = replace(rows, x=x)
    return replace(source, **splits, identity=source.fingerprint)


def _image_input(name: str, source: Source, settings: Settings) -> ImageInput:
    """A processor takes one image at a time on the CPU, so it runs only where batched resizing and
    scaling would give something else."""
    folder, side = hub.folder_of(name), settings.data.image_size
    with files.reading(folder, "a model for images", KeyError, TypeError, AttributeError):
        images = _resize_and_scale(folder, side)
    if settings.model.processor:
        shape = source.train.take(np.arange(1)).x.shape[1:]
        if not _equals_processor(_resize_and_scale(folder, None), name, shape):
            images = ImageInput(processor=json.dumps(image_processors.settings_of(name, side)))
    if (given := source.images) and given.augment:
        images = replace(images, augment=True, crop=given.crop, padding=given.padding)
    return images


def _equals_processor(images: ImageInput, name: str, shape: tuple[int, ...]) -> bool:
    """On one image of noise, up to the processor's rounding to bytes."""
    # Far from black and white, since Pillow clips between its two passes of resizing.
    noise = torch.tensor(np.random.default_rng(0).integers(80, 176, (1, *shape), np.uint8))
    wanted = image_processors.process(json.dumps(image_processors.settings_of(name, None)), noise)
    found, grey_level = images(noise, wanted.dtype), 1 / (255 * min(images.std or [1]))
    return found.shape == wanted.shape and bool((found - wanted).abs().max() < 1.5 * grey_level)


def _resize_and_scale(folder: Path, side: int | None) -> ImageInput:
    """timm keeps the sizes in the model's configuration, and transformers in a separate file."""
    if timm := json.loads((folder / "config.json").read_bytes()).get("pretrained_cfg"):
        usual_side, kept = timm["input_size"][-1], timm.get("crop_pct", 0.875)
        mean, std, is_cubic = timm["mean"], timm["std"], timm.get("interpolation") == "bicubic"
        crops = timm.get("crop_mode") != "squash"
    else:
        config = json.loads((folder / "preprocessor_config.json").read_bytes())
        resized = _side(config.get("size", 224))
        usual_side = _side(config["crop_size"]) if config.get("do_center_crop") else resized
        kept = config.get("crop_pct") if resized < 384 else None  # as ConvNeXt's processor
        kept = kept or usual_side / resized
        mean, std = config.get("image_mean") or [0], config.get("image_std") or [1]
        if not config.get("do_normalize", True):
            mean, std = [0], [1]
        crops, is_cubic = kept < 1, config.get("resample") == 3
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
