"""Turn batches of uint8 images into a model's input, on any device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedrun.data.io import image_processors


@dataclass(frozen=True)
class ImageInput:
    """The transformation of images: crop, flip, scale to [0, 1], resize and standardise."""

    crop: int | None = None  # side of the square that the model sees
    padding: int = 0  # black border added before cropping
    augment: bool = False  # whether training crops and flips at random; else the centre is cut
    mean: Sequence[float] | None = None  # per channel
    std: Sequence[float] | None = None
    per_image: bool = False  # whether each image is standardised by its own mean and deviation
    side: int | None = None  # of the three-channel square that a pretrained model sees
    short_side: int | None = None  # the size before that square is cut out; None to squash
    interpolation: str = "bilinear"
    processor: str | None = None  # a library's processor as JSON; replaces all but crop and flip

    def output_shape(self, stored: tuple[int, ...]) -> tuple[int, ...]:
        if self.processor:
            return tuple(self(torch.zeros(1, *stored, dtype=torch.uint8), torch.float32).shape[1:])
        if self.side:
            return 3, self.side, self.side
        height, width, channels = stored
        return channels, self.crop or height, self.crop or width

    def __call__(self, images: Tensor, dtype: torch.dtype, keys: Tensor | None = None) -> Tensor:
        """Turn [n, H, W, C] into [n, C, h, w]. In training, `keys` has a random int per image."""
        return self.standardize(self.to_unit_range(images, dtype, keys))

    def to_unit_range(self, images: Tensor, dtype: torch.dtype, keys: Tensor | None) -> Tensor:
        """Crop and flip the images, and return them as [n, C, h, w], with values from 0 to 1."""
        if self.crop:
            images = self._crop(images, self.crop, keys if self.augment else None)
        return images.permute(0, 3, 1, 2).to(dtype, memory_format=torch.contiguous_format).div_(255)

    def standardize(self, x: Tensor) -> Tensor:
        """Turn the result of `to_unit_range` into the model's input. It may be overwritten."""
        if self.processor:
            pixels = x.mul_(255).round_().clamp_(0, 255).byte().permute(0, 2, 3, 1).contiguous()
            return image_processors.process(self.processor, pixels).to(x.device, x.dtype)
        if self.side:
            x = self._resize(x, self.side)
        if self.per_image:
            x -= x.mean((1, 2, 3), keepdim=True)
            # This is TensorFlow's floor on the deviation, which keeps a flat image finite.
            floor = 1 / (255 * x[0].numel() ** 0.5)
            x /= x.square().mean((1, 2, 3), keepdim=True).sqrt_().clamp_(min=floor)
        elif self.mean and self.std:
            x -= _constant(tuple(self.mean), x.dtype, x.device)
            x /= _constant(tuple(self.std), x.dtype, x.device)
        return x

    def _resize(self, x: Tensor, side: int) -> Tensor:
        size = [side, side]
        if self.short_side:
            scale = self.short_side / min(x.shape[2:])
            size = [int(length * scale + 1e-6) for length in x.shape[2:]]
        x = F.interpolate(x[:, :3], size, mode=self.interpolation, antialias=True).clamp_(0, 1)
        top, left = (round((length - side) / 2) for length in size)
        return x[:, :, top : top + side, left : left + side].expand(-1, 3, -1, -1).contiguous()

    def _crop(self, images: Tensor, side: int, keys: Tensor | None) -> Tensor:
        if self.padding:
            images = F.pad(images, (0, 0, *[self.padding] * 4))
        slack = images.shape[1] - side
        if keys is None:
            return images.narrow(1, slack // 2, side).narrow(2, slack // 2, side)
        keys = keys.long()[:, None]  # A key's lowest bit flips, and its other bits place the crop.
        line = torch.arange(side, device=images.device)
        ys = keys // 2 % (slack + 1) + line
        xs = keys // 2 // (slack + 1) % (slack + 1) + torch.where(keys % 2 == 1, line.flip(0), line)
        count, height, _, channels = images.shape
        # Selecting whole rows and then columns is faster than indexing each pixel.
        image_starts = height * torch.arange(count, device=images.device)[:, None]
        rows = images.flatten(0, 1).index_select(0, (image_starts + ys).flatten())
        planes = rows.unflatten(0, (count, side)).movedim(3, 1)
        return planes.gather(3, xs[:, None, None].expand(-1, channels, side, -1)).movedim(1, 3)


@cache
def _constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device).view(-1, 1, 1)


def to_uint8_images(x: Any) -> np.ndarray | None:
    """Convert images of floats in [0, 1] with the channels first. Return None for any other x."""
    if x.ndim != 4 or x.shape[1] not in (1, 3) or x.min() < 0 or x.max() > 1:
        return None
    return (x * 255).round().astype(np.uint8).transpose(0, 2, 3, 1).copy()
