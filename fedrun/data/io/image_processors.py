"""A pretrained image model's own processor, from timm or transformers."""

import json
from functools import cache
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from fedrun.support import hub


def settings_of(source: str, side: int | None) -> dict[str, Any]:
    """The processor's settings. With `side`, its sizes are scaled to give images that wide."""
    config = json.loads((hub.folder_of(source) / "config.json").read_bytes())
    if timm := config.get("pretrained_cfg"):
        size = {"input_size": [3, side, side]} if side else {}
        return {"pretrained_cfg": timm | size}
    settings = json.loads(hub.load("AutoImageProcessor", source).to_json_string())
    if side:
        blank = torch.zeros(1, 8, 8, 3, dtype=torch.uint8)
        usual = process(json.dumps(settings), blank).shape[-1]
        for key in ("size", "crop_size"):
            if settings.get(key):
                settings[key] = {name: size * side // usual for name, size in settings[key].items()}
    return settings


def process(settings: str, images: Tensor) -> Tensor:
    """uint8 [n, H, W, C] to float [n, 3, h, w] on the CPU, by the processor with these settings."""
    arrays = images[..., :3].expand(-1, -1, -1, 3).cpu().numpy()
    pictures = [Image.fromarray(array) for array in arrays]
    return _processor(settings)(pictures, return_tensors="pt").pixel_values


@cache
def _processor(settings: str) -> Any:
    fields = json.loads(settings)
    name = fields.get("image_processor_type", "TimmWrapperImageProcessor")
    return getattr(hub.transformers(), name).from_dict(fields)
