"""Regression, on the targets as they are or standardised."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedrun import Task
from fedrun.contracts.task import Predictions, logits_of


class Regression(Task):
    """Predicts numbers, with half the squared error as the loss."""

    kind = "regression"
    standard_loss = "squared_error"

    def targets(self, labels: Tensor, outputs: int, dtype: torch.dtype) -> Tensor:
        return super().targets(labels.to(dtype), outputs, dtype)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square_().flatten(1).sum(-1).mul_(0.5)

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs - targets

    def counts(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        errors = (outputs - targets).double()
        return {"squares": errors.square().sum(), "values": torch.tensor(errors.numel())}

    def metrics(self, counts: dict[str, Tensor]) -> dict[str, float]:
        return {"rmse": (counts["squares"] / counts["values"]).sqrt().item()}

    def predict(self, model: Callable[..., Any], inputs: Any, data: Any) -> Predictions:
        return {"prediction": logits_of(model(inputs))}

    def exported_outputs(self, outputs: Any) -> dict[str, Tensor]:
        return {"prediction": logits_of(outputs)}

    def standardized(self, std: list[float]) -> Task:
        """Return the task for targets that were divided by `std`."""
        return StandardizedRegression(std)


class StandardizedRegression(Regression):
    """Trains on standardised targets, and reports the loss and RMSE in the original units."""

    training_loss = Regression.loss
    gradient = Regression.gradient  # Otherwise a class with a new `loss` falls back on autograd.

    def __init__(self, std: list[float]) -> None:
        self._std = std

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return super().loss(self._unscale(outputs), self._unscale(targets))

    def counts(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return super().counts(self._unscale(outputs), self._unscale(targets))

    def _unscale(self, values: Tensor) -> Tensor:
        """Multiply each column by its std. Plain floats, unlike a tensor, work on any device."""
        return torch.stack([values[:, column] * std for column, std in enumerate(self._std)], 1)
