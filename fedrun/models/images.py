"""What the convolutional networks share."""

import torch
from torch import nn

from fedrun.errors import UsageError


def image_shape(model: str, shape: tuple[int, ...], least: int = 1) -> tuple[int, int, int]:
    """Channels, height and width."""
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
    if min(height, width) < least:
        raise UsageError(
            f"model={model} needs {least}×{least} pixels or more, not {height}×{width}. "
            "Use model=mlp."
        )
    return channels, height, width


def channels_last(model: nn.Module) -> nn.Module:
    """Always, since a rule that timed both formats would make two runs differ."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            # Not `contiguous`, which leaves the strides of a one-channel layer as they are.
            module.weight.data = module.weight.data.clone(memory_format=torch.channels_last)
    return model
