"""What a model is trained for and scored by."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from fedrun.contracts.part import Named, Part


class Task(Part, ABC):
    """Outputs and targets both have the shape [rows, outputs]; a class is a one-hot row.
    `NextToken` has shapes of its own."""

    kind: ClassVar[Literal["auto", "multiclass", "multilabel", "regression", "next_token"]] = "auto"
    """How the labels must be read."""

    couples_rows: bool = False
    """Whether a row's loss depends on the other rows of its batch, as Cox's does. A trial on a few
    rows usually finds that out; declare it if it shows only in rare batches."""

    def __init_subclass__(cls, **options: Any) -> None:
        """A closed-form gradient belongs to its own loss, so a new loss does not inherit it."""
        super().__init_subclass__(**options)
        hooks = {"loss", "training_loss", "gradient"}
        nearest = next(members for members in map(vars, cls.__mro__) if hooks & members.keys())
        if "gradient" not in nearest:
            cls.gradient = Task.gradient  # type: ignore[method-assign]

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each row, [rows]."""

    def training_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """What training minimises, [rows], if that is not the loss that is logged."""
        return self.loss(outputs, targets)

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Of each row's training loss with respect to its outputs. A closed form is faster."""
        with torch.enable_grad():
            outputs = outputs.detach().requires_grad_()
            [gradient] = torch.autograd.grad(self.training_loss(outputs, targets).sum(), outputs)
        return gradient.contiguous()

    def sizes(self, targets: Tensor) -> Tensor:
        """How many examples each row counts as, such as its tokens. Its loss is their sum."""
        return targets.new_ones(len(targets))

    def row_metrics(self, outputs: Tensor, targets: Tensor) -> Named:
        """Metrics that, like the loss, are means over examples and exist for each client too."""
        return {}

    def counts(self, outputs: Tensor, targets: Tensor) -> Named:
        """Statistics of one batch that add up over batches and processes."""
        return {}

    def samples(self, outputs: Tensor, targets: Tensor) -> Named:
        """Values of each row, for metrics that need all rows at once, as a ranking does."""
        return {}

    def metrics(self, counts: Named) -> dict[str, float]:
        """From the counts and the samples of a whole split. NaN means undefined."""
        return {}
