"""Numbers, by half the squared error."""

import torch
from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.contracts.task import Task


class Regression(Task):
    kind = "regression"

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square_().sum(-1).mul_(0.5)

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs - targets

    def counts(self, outputs: Tensor, targets: Tensor) -> Named:
        errors = (outputs - targets).double()
        return {"squares": errors.square().sum(), "values": torch.tensor(errors.numel())}

    def metrics(self, counts: Named) -> dict[str, float]:
        return {"rmse": (counts["squares"] / counts["values"]).sqrt().item()}
