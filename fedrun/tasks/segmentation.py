"""Semantic segmentation, which gives each pixel or voxel a class. Class 0 is the background."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedrun import Task
from fedrun.contracts.task import VOID, Predictions, class_logits, logits_of


class Segmentation(Task):
    """Trains on cross-entropy plus the batch's soft Dice loss, and logs the cross-entropy.

    Outputs are logits, [rows, classes, ...], and targets are class numbers, [rows, ...]. A pixel
    whose target is negative is ignored.
    """

    kind = "segmentation"
    class_axis = 1
    main_metric = "dice"
    couples_rows = True

    def targets(self, labels: Tensor, outputs: int, dtype: torch.dtype) -> Tensor:
        classes = (labels[:, 0] if labels.ndim > 2 and labels.shape[1] == 1 else labels).long()
        return classes.masked_fill(classes == VOID, -1)

    def output_shape(self, targets: Tensor, outputs: int) -> list[int]:
        return [len(targets), outputs, *targets.shape[1:]]

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # `F.cross_entropy` has no deterministic CUDA kernel for images.
        log_probabilities = outputs.log_softmax(1).masked_fill(~_is_class(outputs, targets), 0)
        return -log_probabilities.flatten(1).sum(1) / (targets >= 0).flatten(1).sum(1).clamp(min=1)

    def training_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Add the Dice loss, since cross-entropy alone neglects a small foreground."""
        predicted = (outputs.softmax(1)[:, 1:] * (targets >= 0)[:, None]).transpose(0, 1).flatten(1)
        actual = _is_class(outputs, targets)[:, 1:].transpose(0, 1).flatten(1)
        dice = (2 * (predicted * actual).sum(1) + 1) / (predicted.sum(1) + actual.sum(1) + 1)
        return self.loss(outputs, targets) + 1 - dice.mean()

    def counts(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        classes = outputs.shape[1]
        cells = (targets * classes + outputs.max(1).indices)[targets >= 0]
        return {"confusion": cells.bincount(minlength=classes**2).view(classes, classes)}

    def metrics(self, counts: dict[str, Tensor]) -> dict[str, float]:
        """Average over the foreground classes that occur or are predicted."""
        confusion = counts["confusion"]
        overlap, both = confusion.diagonal()[1:], (confusion.sum(0) + confusion.sum(1))[1:]
        return {
            "dice": (2 * overlap / both).nanmean().item(),
            "iou": (overlap / (both - overlap)).nanmean().item(),
        }

    def predict(self, model: Callable[..., Any], inputs: Any, data: Any) -> Predictions:
        logits = logits_of(model(inputs))
        classes = class_logits(logits).max(1).indices
        values = [*data.labels, *range(len(data.labels), logits.shape[1])]
        return {"prediction": torch.tensor(values)[classes]}

    def exported_outputs(self, outputs: Any) -> dict[str, Tensor]:
        return {"probabilities": class_logits(logits_of(outputs)).softmax(1)}


def _is_class(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return one-hot targets in the shape of the outputs."""
    classes = torch.arange(outputs.shape[1], device=targets.device)
    return targets[:, None] == classes.view(-1, *[1] * (targets.ndim - 1))
