"""An algorithm's own loss. It is written for one client's batch, and mapped over the clients."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedrun.contracts.algorithm import Batch, Forward, Loss
from fedrun.contracts.part import Named
from fedrun.contracts.task import Task
from fedrun.errors import UsageError


@dataclass(frozen=True)
class OwnLoss:
    """Its tensors have a row for each client of a batch."""

    function: Loss
    task: Task
    label_counts: Tensor
    references: Named  # weights

    def for_clients(self, part: slice) -> "OwnLoss":
        references = {name: weights[part] for name, weights in self.references.items()}
        return OwnLoss(self.function, self.task, self.label_counts[part], references)

    def of_rows(
        self, x: Tensor, targets: Tensor, own: Forward, references: dict[str, Forward]
    ) -> Tensor:
        """[clients, rows]"""
        if len(x) > 1:
            return torch.vmap(self._of_client)(x, targets, self.label_counts, own, references)
        # Without vmap, so that a function which it cannot run still works for one client.
        others = {name: _first(forward) for name, forward in references.items()}
        return self._of_client(x[0], targets[0], self.label_counts[0], _first(own), others)[None]

    def _of_client(
        self, x: Tensor, targets: Tensor, counts: Tensor, own: Forward, others: dict[str, Forward]
    ) -> Tensor:
        batch = Batch(
            inputs=x,
            targets=targets,
            outputs=own.outputs,
            features=own.features,
            label_counts=counts,
            references=others,
            task=self.task,
        )
        losses = self.function(batch)
        if getattr(losses, "shape", None) != (len(x),):
            found = list(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise UsageError(
                f"The loss that clients.train was given returned {found} for {len(x)} rows. "
                "It needs one number for each row, as batch.loss() gives. fedrun takes their mean."
            )
        return losses


def _first(forward: Forward) -> Forward:
    return Forward(forward.outputs[0], forward.features[0])
