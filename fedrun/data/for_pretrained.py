"""Data in the form that a pretrained model was trained on."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from fedrun.config.schema import Settings
from fedrun.data import cache, files
from fedrun.data.augment import ImageInput
from fedrun.data.examples import Examples, Source
from fedrun.errors import UsageError
from fedrun.support import hub


def for_pretrained(source: Source, settings: Settings) -> tuple[Source, str]:
    """The data, and the model's source. Its tokenizer is applied later."""
    if source.texts is not None:
        kind = "next_token" if source.task == "next_token" else "text"
        return source, settings.model.source or hub.DEFAULTS[kind]
    source = source if source.images else _as_images(source)
    name, given = settings.model.source or hub.DEFAULTS["images"], source.images
    images = _preprocessing(name, settings.data.image_size)
    if given and given.augment:
        images = replace(images, augment=True, crop=given.crop, padding=given.padding)
    return replace(source, images=images), name


def content_of(source: str) -> str:
    return cache.content(hub.files_of(source))


def as_bytes(x: Any) -> np.ndarray | None:
    """Images from floats in [0, 1] with the channels first, if that is what `x` holds."""
    if x.ndim != 4 or x.shape[1] not in (1, 3) or x.min() < 0 or x.max() > 1:
        return None
    return (x * 255).round().astype(np.uint8).transpose(0, 2, 3, 1).copy()


def _as_images(source: Source) -> Source:
    splits: dict[str, Any] = source.splits
    for name, own in splits.items():
        if not isinstance(own, Examples) or source.fits or (x := as_bytes(own.x)) is None:
            raise UsageError(
                "model=pretrained needs texts or images, which it prepares in its own way. Give "
                "text as strings, and images as uint8 or as floats in [0, 1] with channels first."
            )
        splits[name] = replace(own, x=x)
    return replace(source, **splits, identity=source.fingerprint)


def _preprocessing(source: str, side: int | None) -> ImageInput:
    """timm keeps it in the model's configuration, and transformers in a file of its own."""
    folder = hub.folder_of(source)
    with files.reading(folder, "a model for images", KeyError, TypeError, AttributeError):
        if timm := json.loads((folder / "config.json").read_bytes()).get("pretrained_cfg"):
            own_side, kept = timm["input_size"][-1], timm.get("crop_pct", 0.875)
            mean, std, is_cubic = timm["mean"], timm["std"], timm.get("interpolation") == "bicubic"
            crops = timm.get("crop_mode") != "squash"
        else:
            theirs = json.loads((folder / "preprocessor_config.json").read_bytes())
            resized = _side(theirs["size"])
            own_side = _side(theirs["crop_size"]) if theirs.get("do_center_crop") else resized
            kept = theirs.get("crop_pct") if resized < 384 else None  # as ConvNeXt's processor
            kept = kept or own_side / resized
            normalises, is_cubic = theirs.get("do_normalize", True), theirs.get("resample") == 3
            mean, std = (theirs["image_mean"], theirs["image_std"]) if normalises else ([0], [1])
            crops = kept < 1
    side = side or own_side
    return ImageInput(
        mean=tuple(mean),
        std=tuple(std),
        side=side,
        short_side=int(side / kept) if crops else None,
        interpolation="bicubic" if is_cubic else "bilinear",
    )


def _side(size: Any) -> int:
    return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]
