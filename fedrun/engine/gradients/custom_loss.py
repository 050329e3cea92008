"""Run the loss function that an algorithm passes to `clients.train`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedrun.contracts.algorithm import Batch, Forward, Loss
from fedrun.contracts.part import Named
from fedrun.contracts.task import Task
from fedrun.errors import UsageError


@dataclass(frozen=True)
class CustomLoss:
    """A loss function that is written for one client's batch, and is applied to several clients."""

    function: Loss
    task: Task
    label_counts: Tensor  # [clients, outputs]
    references: Named  # other weights at which the model is run too, each [clients, parameters]

    def for_clients(self, clients: slice) -> "CustomLoss":
        references = {name: weights[clients] for name, weights in self.references.items()}
        return CustomLoss(self.function, self.task, self.label_counts[clients], references)

    def row_losses(
        self, x: Tensor, targets: Tensor, forward: Forward, references: dict[str, Forward]
    ) -> Tensor:
        """Return the loss of each row of each client's batch, as [clients, rows]."""
        counts = self.label_counts
        if len(x) > 1:
            return torch.vmap(self._client_losses)(x, targets, counts, forward, references)
        # A single client needs no vmap, so a function that vmap cannot run still works here.
        references = {name: _first_client(value) for name, value in references.items()}
        forward = _first_client(forward)
        return self._client_losses(x[0], targets[0], counts[0], forward, references)[None]

    def _client_losses(
        self, x: Tensor, targets: Tensor, label_counts: Tensor, forward: Forward, references: dict
    ) -> Tensor:
        outputs, features = forward
        batch = Batch(x, targets, outputs, features, label_counts, references, self.task)
        losses = self.function(batch)
        if getattr(losses, "shape", None) != (len(x),):
            actual = list(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise UsageError(
                f"The loss that clients.train was given returned {actual} for {len(x)} rows. "
                "It needs one number for each row, as batch.loss() gives. fedrun takes their mean."
            )
        return losses


def _first_client(forward: Forward) -> Forward:
    return Forward(forward.outputs[0], forward.features[0])
