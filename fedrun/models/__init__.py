"""Plain `nn.Module`s. Input shape and output count always come from the data."""

import math

import torch
from torch import nn

from fedrun.config.schema import Model
from fedrun.errors import UsageError
from fedrun.models.resnet import ResNet18, ResNet56
from fedrun.models.resnet_tff import ResNet18TFF
from fedrun.models.small import CNN, Linear, TwoLayer, mlp
from fedrun.parts import usercode


def build_model(config: Model, input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    features = math.prod(input_shape)
    match config.name:
        case "custom":
            return _custom(config, input_shape, outputs)
        case "lr":
            return Linear(features, outputs, config.bias)
        case "mlp":
            return mlp(features, config.width, outputs)
        case "two_layer":
            return TwoLayer(features, config.width, outputs, config.scale)

    shape = _image_shape(config.name, input_shape)
    if config.name == "cnn":
        model: nn.Module = CNN(shape, outputs)
    else:
        kind = {"resnet18": ResNet18, "resnet18_tff": ResNet18TFF, "resnet56": ResNet56}
        default = "batch" if config.name == "resnet56" else "group"
        model = kind[config.name](shape, outputs, default if config.norm == "auto" else config.norm)
    # Always channels-last: a rule that timed both formats would make two runs differ.
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
    return model


def _image_shape(name: str, shape: tuple[int, ...]) -> tuple[int, int, int]:
    if len(shape) not in (2, 3):
        raise UsageError(
            f"model={name} needs images, and this data's examples have the shape {list(shape)}. "
            "Use model=lr or model=mlp."
        )
    channels, height, width = (1, *shape)[-3:]
    if width <= 4 < channels:
        raise UsageError(
            f"model={name} needs the channels first, and this data's float examples have the "
            f"shape {list(shape)}. Save them as x.transpose(0, 3, 1, 2), or as uint8."
        )
    if name == "cnn" and min(height, width) < 6:
        raise UsageError(
            f"model=cnn needs 6×6 pixels or more, not {height}×{width}. Use model=mlp."
        )
    return channels, height, width


def _custom(config: Model, input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    target = usercode.load(str(config._target_), "model._target_")
    model = usercode.call(target, config, input_shape=input_shape, outputs=outputs)
    if not isinstance(model, nn.Module):
        raise UsageError(f"model._target_={config._target_} must give a torch.nn.Module.")
    return model
