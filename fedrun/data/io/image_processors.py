"""Preprocesses images with the timm or transformers processor of a pretrained model."""

import json
from functools import cache
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from fedrun.support import hub


def processor_settings(source: str, side: int | None) -> dict[str, Any]:
    config = json.loads((hub.folder_of(source) / "config.json").read_bytes())
    if timm_config := config.get("pretrained_cfg"):
        size = {"input_size": [3, side, side]} if side else {}
        return {"pretrained_cfg": timm_config | size}
    settings = json.loads(hub.load("AutoImageProcessor", source).to_json_string())
    if side:
        blank = torch.zeros(1, 8, 8, 3, dtype=torch.uint8)
        default = process(json.dumps(settings), blank).shape[-1]
        for key in ("size", "crop_size"):
            if sizes := settings.get(key):
                settings[key] = {name: size * side // default for name, size in sizes.items()}
    return settings


def process(settings: str, images: Tensor) -> Tensor:
    """Turn uint8 [n, H, W, C] images into float [n, 3, h, w] on the CPU. `settings` is JSON."""
    arrays = images[..., :3].expand(-1, -1, -1, 3).cpu().numpy()
    pictures = [Image.fromarray(array) for array in arrays]
    return _build_processor(settings)(pictures, return_tensors="pt").pixel_values


@cache
def _build_processor(settings: str) -> Any:
    fields = json.loads(settings)
    name = fields.get("image_processor_type", "TimmWrapperImageProcessor")
    return getattr(hub.transformers(), name).from_dict(fields)
