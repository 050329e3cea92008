"""The contract of a task, which defines the loss and the metrics."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from fedrun.contracts.part import Named, Part


class Task(Part, ABC):
    """The base class of all tasks.

    `outputs` (the model's logits or predictions) and `targets` both have the shape [rows, outputs],
    and a class is a one-hot row. Only `NextToken` uses other shapes.
    """

    kind: ClassVar[Literal["auto", "multiclass", "multilabel", "regression", "next_token"]] = "auto"
    """Say how the labels must be read. With "auto", the data decides."""

    couples_rows: bool = False
    """Set this if a row's loss depends on the other rows of its batch, as in Cox regression.
    fedrun usually detects this on a few rows, but can miss it if only rare batches show it."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Use autograd if a class overrides the loss, since an inherited `gradient` is wrong."""
        super().__init_subclass__(**options)
        hooks = {"loss", "training_loss", "gradient"}
        nearest = next(members for members in map(vars, cls.__mro__) if hooks & members.keys())
        if "gradient" not in nearest:
            cls.gradient = Task.gradient  # type: ignore[method-assign]

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of each row, [rows]."""

    def training_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the loss that training minimises, [rows]. By default it is the logged `loss`."""
        return self.loss(outputs, targets)

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return ∂training_loss/∂outputs, shaped like `outputs`. A closed form is faster."""
        with torch.enable_grad():
            outputs = outputs.detach().requires_grad_()
            [gradient] = torch.autograd.grad(self.training_loss(outputs, targets).sum(), outputs)
        return gradient.contiguous()

    def sizes(self, targets: Tensor) -> Tensor:
        """Return how many examples (say, tokens) each row holds, [rows]. `loss` sums over them."""
        return targets.new_ones(len(targets))

    def row_metrics(self, outputs: Tensor, targets: Tensor) -> Named:
        """Return each row's metrics, {name: [rows]}. They are averaged overall and per client."""
        return {}

    def counts(self, outputs: Tensor, targets: Tensor) -> Named:
        """Return statistics of one batch. `metrics` receives their sums over all batches."""
        return {}

    def samples(self, outputs: Tensor, targets: Tensor) -> Named:
        """Return values per row. `metrics` receives them for all rows at once, as AUROC needs."""
        return {}

    def metrics(self, counts: Named) -> dict[str, float]:
        """Return a split's metrics, given its `counts` and `samples`. NaN means undefined."""
        return {}
