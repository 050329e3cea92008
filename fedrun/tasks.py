"""The three tasks: each one's loss, and its metrics from counts pooled over a whole split.

Outputs and targets both have the shape [..., outputs]; a class is a one-hot row.
"""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

Counts = dict[str, Tensor]


class Task(ABC):
    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each example."""

    @abstractmethod
    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The gradient of each example's loss with respect to its outputs."""

    @abstractmethod
    def counts(self, outputs: Tensor, targets: Tensor) -> Counts:
        """Statistics of one batch that add up over batches and processes."""

    @abstractmethod
    def metrics(self, counts: Counts) -> dict[str, float]: ...

    def per_example(self, outputs: Tensor, targets: Tensor) -> Counts:
        """The metrics that are means over examples, and so exist for each client too."""
        return {"loss": self.loss(outputs, targets)}


class Multiclass(Task):
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return -(outputs.log_softmax(-1) * targets).sum(-1)

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.softmax(-1).sub_(targets)

    def per_example(self, outputs: Tensor, targets: Tensor) -> Counts:
        correct = outputs.argmax(-1) == targets.argmax(-1)
        return {"loss": self.loss(outputs, targets), "accuracy": correct}

    def counts(self, outputs: Tensor, targets: Tensor) -> Counts:
        classes = outputs.shape[-1]
        cells = targets.argmax(-1) * classes + outputs.argmax(-1)
        return {"confusion": cells.bincount(minlength=classes**2).view(classes, classes)}

    def metrics(self, counts: Counts) -> dict[str, float]:
        confusion = counts["confusion"]
        hits, actual, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
        return {
            "macro_f1": f1(hits, predicted, actual)[actual + predicted > 0].mean().item(),
            "micro_f1": f1(hits.sum(), predicted.sum(), actual.sum()).item(),
        }


class Multilabel(Task):
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, targets, reduction="none").mean(-1)

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.sigmoid().sub_(targets).div_(outputs.shape[-1])

    def counts(self, outputs: Tensor, targets: Tensor) -> Counts:
        tags = outputs.shape[-1]
        predicted = (outputs > 0).to(targets.dtype)
        top = outputs.topk(min(5, tags)).indices
        top_is_true = targets.gather(1, top)
        return {
            "actual": targets.sum(0),
            "predicted": predicted.sum(0),
            "hits": (predicted * targets).sum(0),
            "top1_predicted": top[:, 0].bincount(minlength=tags),
            "top1_hits": top[:, 0][top_is_true[:, 0] > 0].bincount(minlength=tags),
            "top5_hits": top_is_true.sum(),
        }

    def metrics(self, counts: Counts) -> dict[str, float]:
        hits, predicted, actual = counts["hits"], counts["predicted"], counts["actual"]
        scores = {
            "macro_f1": f1(hits, predicted, actual).mean(),
            "micro_f1": f1(hits.sum(), predicted.sum(), actual.sum()),
            "precision": hits.sum() / predicted.sum().clamp(min=1),
            "recall_at_5": counts["top5_hits"] / actual.sum().clamp(min=1),
            "macro_f1_top1": f1(counts["top1_hits"], counts["top1_predicted"], actual).mean(),
        }
        return {name: score.item() for name, score in scores.items()}


class Regression(Task):
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square_().sum(-1).mul_(0.5)

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs - targets

    def counts(self, outputs: Tensor, targets: Tensor) -> Counts:
        errors = (outputs - targets).double()
        return {"squares": errors.square().sum(), "values": torch.tensor(errors.numel())}

    def metrics(self, counts: Counts) -> dict[str, float]:
        return {"rmse": (counts["squares"] / counts["values"]).sqrt().item()}


TASKS = {"multiclass": Multiclass(), "multilabel": Multilabel(), "regression": Regression()}


def f1(hits: Tensor, predicted: Tensor, actual: Tensor) -> Tensor:
    """2·TP / (predicted + actual), with 0/0 as 0."""
    return 2 * hits / (predicted + actual).clamp(min=1)
