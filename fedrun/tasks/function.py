"""A task that is made of a plain loss function or module, such as `nn.CrossEntropyLoss()`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedrun import Task, UsageError
from fedrun.contracts.task import logits_of, one_hot, with_two_logits
from fedrun.support.trees import Tree
from fedrun.tasks.multiclass import Multiclass

_SCORER = Multiclass()


class LossFunction(Task):
    """Gives the model's outputs and the data's targets to `function`, untouched.

    If the targets are class numbers and the outputs their logits, it logs a classifier's metrics.
    """

    kind = "any"
    couples_rows = True  # A batch's mean cannot be taken apart, so a batch is never padded.

    def __init__(self, function: Callable[[Tree, Tree], Tensor]) -> None:
        self.function = function
        self.classes = 0  # their number, once the targets are known to be class numbers
        self._follows_mode = isinstance(function, nn.Module) and function.training
        code = getattr(function, "func", function)  # It may be a `functools.partial`.
        self._is_from_torch = str(getattr(code, "__module__", "")).startswith("torch.nn")
        self._takes_one_logit = code is F.binary_cross_entropy_with_logits or isinstance(
            code, nn.BCEWithLogitsLoss
        )
        if isinstance(function, nn.Module) and any(p.requires_grad for p in function.parameters()):
            raise UsageError(
                f"The loss {type(function).__name__} has parameters, and only the model's are "
                "trained and averaged. Move them into the model, or freeze them."
            )
        if getattr(function, "keywords", vars(function)).get("reduction") == "sum":
            raise UsageError(
                "The loss must give a batch's mean or a value for each row, and it has "
                "reduction='sum'. Remove that. To train on sums, set client.reduction=sum."
            )

    def to(self, device: torch.device, dtype: torch.dtype) -> None:
        if isinstance(self.function, nn.Module):
            self.function.to(device, dtype)

    def loss(self, outputs: Tree, targets: Tree) -> Tensor:
        if self._follows_mode:  # Its layers keep their modes, as those of a frozen network must.
            vars(self.function)["training"] = torch.is_grad_enabled()
        if self._is_from_torch:  # PyTorch's losses take tensors only.
            outputs = logits_of(outputs)
        if self._takes_one_logit and outputs.numel() == targets.numel() == len(targets):
            targets = targets.reshape(outputs.shape).to(outputs.dtype)
        return self.function(outputs, targets)

    def label_counts(self, targets: Tensor, outputs: int) -> Tensor:
        return super().label_counts(targets.long() if self.classes else targets, outputs)

    def row_metrics(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        scored = self.as_classifier(outputs, targets)
        return _SCORER.row_metrics(*scored) if scored else {}

    def counts(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        scored = self.as_classifier(outputs, targets)
        return _SCORER.counts(*scored) if scored else {}

    def samples(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        scored = self.as_classifier(outputs, targets)
        return _SCORER.samples(*scored) if scored else {}

    def metrics(self, counts: dict[str, Tensor]) -> dict[str, float]:
        return _SCORER.metrics(counts) if counts else {}

    def as_classifier(self, outputs: Tree, targets: Tree) -> tuple[Tensor, Tensor] | None:
        """Return logits and one-hot targets, or None unless the model is surely a classifier.

        A single output may be a probability, and more outputs than classes may be an embedding.
        So those count as logits only under one of PyTorch's losses that says so.
        """
        logits = logits_of(outputs)
        if not (self.classes and isinstance(logits, Tensor)):
            return None
        if self._takes_one_logit and self.classes == 2 and logits.numel() == len(targets):
            logits = with_two_logits(logits.reshape(-1, 1), 1)
        elif targets.is_floating_point():  # Values of 0.0 and 1.0 may be a quantity.
            return None
        width = logits.shape[1] if logits.ndim == 2 else 0
        if width == self.classes or (width > self.classes and self._is_from_torch):
            return logits, one_hot(targets.flatten(), width, logits.dtype)
        return None
