"""Multi-class classification."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedrun import Task
from fedrun.contracts.task import Predictions, class_logits, logits_of, one_hot
from fedrun.support.trees import tensors_in
from fedrun.tasks.calibration import calibration_counts, calibration_metrics
from fedrun.tasks.scores import f1, probability_columns, ranking_metrics


class Multiclass(Task):
    """Predicts one class per row, with the softmax cross-entropy loss."""

    kind = "multiclass"
    main_metric = "macro_f1"
    standard_loss = "cross_entropy"

    def targets(self, labels: Tensor, outputs: int, dtype: torch.dtype) -> Tensor:
        if labels.numel() == len(labels):  # A Dataset may give class numbers as floats.
            return one_hot(labels.flatten(), outputs, dtype)
        return labels.to(dtype)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # A logit of −∞ rules a class out. Multiplied by its target of 0, it would give NaN.
        log_probabilities = _over_classes(Tensor.log_softmax, outputs)
        return -(log_probabilities.masked_fill(targets == 0, 0) * targets).sum(-1)

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _over_classes(Tensor.softmax, outputs).sub_(targets)

    def row_metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"accuracy": outputs.argmax(-1) == targets.argmax(-1)}

    def counts(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        classes = outputs.shape[-1]
        cells = targets.argmax(-1) * classes + outputs.argmax(-1)
        confusion = cells.bincount(minlength=classes**2).view(classes, classes)
        return {"confusion": confusion} | calibration_counts(outputs, targets)

    def samples(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        if outputs.shape[-1] != 2:
            return {}
        # The margin orders the rows as the probability does, but it does not saturate.
        margin = outputs[:, 1].double() - outputs[:, 0]
        return {"margin": margin, "is_positive": targets[:, 1] > 0.5}

    def metrics(self, counts: dict[str, Tensor]) -> dict[str, float]:
        confusion = counts["confusion"]
        hits, actual, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
        scores = {
            "macro_f1": f1(hits, predicted, actual)[actual + predicted > 0].mean().item(),
            "micro_f1": f1(hits.sum(), predicted.sum(), actual.sum()).item(),
            "balanced_accuracy": (hits / actual)[actual > 0].mean().item(),
        }
        if "reliability" in counts:  # A subclass may count the confusion matrix alone.
            scores |= calibration_metrics(counts)
        if "margin" in counts:
            scores |= ranking_metrics(counts["margin"], counts["is_positive"])
        return scores

    def predict(self, model: Callable[..., Any], inputs: Any, data: Any) -> Predictions:
        logits = logits_of(model(inputs)).double().reshape(len(tensors_in(inputs)[0]), -1)
        logits = class_logits(logits)
        labels = [*data.labels, *range(len(data.labels), logits.shape[1])]
        chosen = [labels[number] for number in logits.argmax(1).tolist()]
        return {"prediction": chosen} | probability_columns(labels, logits.softmax(1))

    def exported_outputs(self, outputs: Any) -> dict[str, Tensor]:
        logits = logits_of(outputs)
        return {"probabilities": class_logits(logits.reshape(logits.shape[0], -1)).softmax(1)}


def _over_classes(function: Callable[[Tensor, int], Tensor], outputs: Tensor) -> Tensor:
    """Apply `function` over the classes. With few classes, a CPU is faster on the transpose."""
    if outputs.is_cpu and outputs.shape[-1] < 16:
        return function(outputs.movedim(-1, 0), 0).movedim(0, -1).contiguous()
    return function(outputs, -1)
