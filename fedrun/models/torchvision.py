"""torchvision's classifiers and segmentation networks, with random weights."""

import warnings

from torch import Tensor, nn

from fedrun.errors import UsageError, did_you_mean
from fedrun.models.images import image_shape


def torchvision(input_shape: tuple[int, ...], outputs: int, source: str) -> nn.Module:
    from torchvision import models

    segmenters = models.list_models(models.segmentation)
    names = models.list_models(models) + segmenters
    if source not in names:
        hint = did_you_mean(source, names) or f" The names: {', '.join(names)}."
        raise UsageError(f"model.source={source} is not one of torchvision's models.{hint}")
    channels = image_shape("torchvision", input_shape)[0]
    if channels not in (1, 3):
        raise UsageError(f"model=torchvision takes grey or RGB images, not {channels} channels.")
    # A segmentation network would download weights for its backbone.
    options = {"weights_backbone": None} if source in segmenters else {}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        model = models.get_model(source, num_classes=outputs, **options)
    if channels == 1:  # Unlike a wrapper, a hook keeps the names that checkpoints use.
        model.register_forward_pre_hook(_grey_to_rgb)
    return model


def _grey_to_rgb(_model: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    [x] = inputs
    return (x if x.ndim == 4 else x[:, None]).expand(-1, 3, -1, -1)
