"""What an algorithm asks of the steps in one call of `Clients.train`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedrun.contracts.clients import GradientAt, OfWeights
from fedrun.engine.gradients.custom_loss import CustomLoss

GradientHook = Callable[[Tensor, GradientAt], Tensor]


@dataclass(frozen=True)
class StepRule:
    """The checked arguments of one call of `Clients.train`. Vectors are [clients, parameters]."""

    loss: CustomLoss | None
    gradient: GradientHook | None
    correction: OfWeights | None
    pull: tuple[Tensor | float, Tensor] | None
    offset: Tensor | None
    only: Tensor | None

    def addition(self, weights: Tensor) -> Tensor | None:
        """Return what is added to the gradient at these weights."""
        total = self.offset
        if self.pull:
            strength, distance = self.pull[0], weights - self.pull[1]
            if total is None:
                total = distance.mul_(strength)
            elif isinstance(strength, Tensor):
                total = total.addcmul(distance, strength)
            else:
                total = total.add(distance, alpha=strength)
        if self.correction:
            correction = self.correction(weights).expand_as(weights)
            total = correction if total is None else total + correction
        return total

    def as_decay_and_offset(self, weights: Tensor) -> tuple[Tensor, Tensor | None] | None:
        """Write the pull and the offset as a·weights + b, with a number a for each client.

        Return None if the strength differs by weight. If all clients have one b, it has one row.
        """
        given, anchor = self.pull or (0.0, None)
        strength = torch.atleast_2d(torch.as_tensor(given, dtype=weights.dtype))
        if strength.shape[1] > 1:
            return None
        offset = None if self.offset is None else _distinct_rows(self.offset)
        if anchor is not None:
            pulled = _distinct_rows(anchor) * -strength
            offset = pulled if offset is None else pulled + offset
        return strength[:, 0].expand(len(weights)), offset


def _distinct_rows(vectors: Tensor) -> Tensor:
    """Return a single row if all clients share one vector, and otherwise all rows."""
    return vectors[:1] if vectors.stride(0) == 0 else vectors
