"""Label smoothing, as in `torch.nn.functional.cross_entropy`. The logged losses are unsmoothed."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from fedrun.contracts.tokens import NO_TARGET
from fedrun.tasks.multiclass import Multiclass
from fedrun.tasks.next_token import NextToken


@dataclass
class SmoothedMulticlass(Multiclass):
    amount: float

    main_metric = Multiclass.main_metric

    def training_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.loss(outputs, self._smooth(targets))

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return super().gradient(outputs, self._smooth(targets))

    def _smooth(self, targets: Tensor) -> Tensor:
        return targets * (1 - self.amount) + self.amount / targets.shape[-1]


@dataclass
class SmoothedNextToken(NextToken):
    amount: float

    def training_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = F.cross_entropy(
            outputs.flatten(0, 1),
            targets.flatten(),
            ignore_index=NO_TARGET,
            reduction="none",
            label_smoothing=self.amount,
        )
        return losses.view(targets.shape).sum(1)


SMOOTHED = {Multiclass: SmoothedMulticlass, NextToken: SmoothedNextToken}
