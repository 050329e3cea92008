"""Prepare images, arrays and a Dataset's tensors in PyTorch operations, as `predict` does."""

import json
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedrun.data.prepare.preparation import Preparation
from fedrun.data.prepare.scaling import FeatureScaling
from fedrun.data.prepare.unit_norm import UnitNorm
from fedrun.errors import UsageError
from fedrun.exporting.raw_inputs import EXAMPLE_ROWS, Preparing, RawInput
from fedrun.support.trees import Tree


class ArrayInputs(Preparing):
    """Takes rows of numbers or of token ids, or images. `side` is the run's data.image_size."""

    def __init__(self, preparation: Preparation, side: int | None, takes_ids: bool) -> None:
        super().__init__()
        self._images, self._side = preparation.images, side if preparation.images else None
        self._unit_norm, self._scaling = (
            preparation.find(UnitNorm),
            preparation.find(FeatureScaling),
        )
        shape = EXAMPLE_ROWS, *preparation.stored_shape
        if not self._images:
            rows = torch.randint(2, shape) if takes_ids else torch.randn(shape)
            self.inputs = [RawInput("x", rows, meaning="token ids" if takes_ids else "raw rows")]
            return
        if self._images.processor or self._unit_norm:
            cause = "data.unit_norm" if self._unit_norm else "a library's own image processor"
            raise UsageError(f"ONNX cannot hold {cause}. Use --format safetensors.")
        axes: tuple[str, ...] = ("batch",)
        if self._side:
            shape, axes = (EXAMPLE_ROWS, 37, 53, shape[-1]), ("batch", "height", "width")
        pixels = torch.randint(256, shape, dtype=torch.uint8)
        meaning = f"upright {'grey' if shape[-1] == 1 else 'RGB'} images, from 0 to 255"
        if (bits := preparation.file_format.bits or 16) < 16:
            meaning += f"; shift the {bits}-bit values right by {bits - 8} bits"
        self.inputs = [RawInput("pixels", pixels, axes, meaning=meaning)]

    def forward(self, x: Tensor) -> Tensor:
        if self._images:
            pixels = _fit_square(x.float(), self._side) if self._side else x.float()
            return self._images(pixels, torch.float32)
        if self._unit_norm:
            x = F.normalize(x - torch.tensor(self._unit_norm.centre), eps=0)
        return self._scaling.scale_inputs(self, (x,)) if self._scaling else x


class ItemInputs(Preparing):
    """Takes the tensors of a Dataset's item. Its transforms are Python, and stay outside."""

    def __init__(self, form: Any) -> None:
        super().__init__()
        self._form = form
        if isinstance(form, str):
            described = {"x": form}
        elif isinstance(form, dict):
            described = form
        else:
            described = {f"x_{number}": text for number, text in enumerate(form, 1)}
        self.inputs = [
            RawInput(name, _example(name, text), meaning="as the Dataset gives it")
            for name, text in described.items()
        ]

    def forward(self, *tensors: Tensor) -> Tree:
        if isinstance(self._form, dict):
            return dict(zip(self._form, tensors, strict=True))
        return tensors[0] if isinstance(self._form, str) else list(tensors)


def _example(name: str, described: str) -> Tensor:
    """Make rows for a description such as "float32[1, 3, 32, 32]"."""
    kind, bracket, sizes = described.partition("[")
    if not bracket or not isinstance(dtype := getattr(torch, kind, None), torch.dtype):
        raise UsageError(f"ONNX takes tensors, and the model's input {name} is {described}.")
    shape = EXAMPLE_ROWS, *json.loads(bracket + sizes)[1:]
    return torch.randn(shape) if dtype.is_floating_point else torch.ones(shape, dtype=dtype)


def _fit_square(pixels: Tensor, side: int) -> Tensor:
    """Cut out and resize the central square of [n, H, W, C], as Pillow's `ImageOps.fit` does.

    ONNX's own Resize cannot cut between pixels, and does not round after each axis.
    """
    ys, xs = (torch.arange(length).double() + 0.5 for length in pixels.shape[1:3])
    crop = torch.minimum(ys[-1], xs[-1]) + 0.5
    x = pixels.permute(0, 3, 1, 2) @ _bicubic_weights(xs, crop, side).T
    x = _bicubic_weights(ys, crop, side) @ _round_to_bytes(x)
    return _round_to_bytes(x).permute(0, 2, 3, 1)


def _bicubic_weights(centres: Tensor, crop: Tensor, side: int) -> Tensor:
    """Return [side, pixels]. When the image shrinks, the filter widens to average over pixels."""
    start, scale = (centres[-1] + 0.5 - crop) / 2, crop / side
    targets = start + (torch.arange(side).double() + 0.5) * scale
    d = ((centres - targets[:, None]) / scale.clamp(min=1)).abs()
    near, far = (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2
    weights = torch.where(d < 1, near, far * (d < 2))
    return (weights / weights.sum(1, keepdim=True)).float()


def _round_to_bytes(x: Tensor) -> Tensor:
    return (x + 0.5).floor().clamp(0, 255)
