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

    def __init_subclass__(cls, **options: Any) -> None:
        """A closed-form gradient belongs to its own loss, so a new loss does not inherit it."""
        super().__init_subclass__(**options)
        nearest = next(own for own in map(vars, cls.__mro__) if "loss" in own or "gradient" in own)
        if "gradient" not in nearest:
            cls.gradient = Task.gradient  # type: ignore[method-assign]

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each row, [rows]."""

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Of each row's loss with respect to its outputs. A closed form is faster."""
        with torch.enable_grad():
            outputs = outputs.detach().requires_grad_()
            [gradient] = torch.autograd.grad(self.loss(outputs, targets).sum(), outputs)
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
