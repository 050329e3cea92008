"""Helpers that the convolutional networks share."""

import torch
from torch import nn

from fedrun.errors import UsageError


def image_shape(model: str, shape: tuple[int, ...], min_side: int = 1) -> tuple[int, int, int]:
    """Check that the examples are suitable images, and return (channels, height, width)."""
    if len(shape) not in (2, 3):
        raise UsageError(
            f"model={model} needs images, and this data's examples have the shape {list(shape)}. "
            "Use model=lr or model=mlp, or give flat rows a shape, as data.shape=[1,28,28]."
        )
    channels, height, width = (1, *shape)[-3:]
    if width <= 4 < channels:
        raise UsageError(
            f"model={model} needs the channels first, and this data's float examples have the "
            f"shape {list(shape)}. Save them as x.transpose(0, 3, 1, 2), or as uint8."
        )
    if min(height, width) < min_side:
        raise UsageError(
            f"model={model} needs {min_side}×{min_side} pixels or more, not {height}×{width}. "
            "Use model=mlp."
        )
    return channels, height, width


def use_channels_last(model: nn.Module) -> None:
    """Make all convolutions channels-last. A layout chosen by timing would not be reproducible."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            # `contiguous` would not change the strides of a layer with one channel.
            module.weight.data = module.weight.data.clone(memory_format=torch.channels_last)
