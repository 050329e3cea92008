"""Run the loss function that an algorithm passes to `clients.train`."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedrun.contracts.batch import Batch, Forward, Loss
from fedrun.contracts.part import Named
from fedrun.contracts.task import Task
from fedrun.engine import checks
from fedrun.errors import UsageError
from fedrun.support.trees import Tree


@dataclass(frozen=True)
class CustomLoss:
    """A loss function that is written for one client's batch, and is applied to several clients."""

    function: Loss
    task: Task
    label_counts: Tensor | None  # [clients, outputs]; None if the targets are no labels
    references: Named  # other weights at which the model is run too, each [clients, parameters]
    is_private: bool = False  # If true, the function must not read the label counts.
    keeps_nothing: bool = False  # whether the algorithm has declared that of its functions
    calls_by_shape: dict = field(default_factory=dict)  # for CUDA graphs; see watched_loss.py

    def for_clients(self, clients: slice) -> "CustomLoss":
        references = {name: weights[clients] for name, weights in self.references.items()}
        counts = None if self.label_counts is None else self.label_counts[clients]
        return replace(self, label_counts=counts, references=references)

    def for_examples(self, count: int) -> "CustomLoss":
        """Turn the loss of a single client into that of `count` examples, which act as clients."""
        references = {k: weights.expand(count, -1) for k, weights in self.references.items()}
        return CustomLoss(self.function, self.task, None, references, is_private=True)

    def row_losses(
        self, x: Tensor, targets: Tensor, forward: Forward, references: dict[str, Forward]
    ) -> Tensor:
        """Return the loss of each row of each client's batch, as [clients, rows]."""
        if len(x) > 1:
            in_dims = 0, 0, None if self.label_counts is None else 0, 0, 0
            for_each_client = torch.vmap(self._losses, in_dims)
            return for_each_client(x, targets, self.label_counts, forward, references)
        # A single client needs no vmap, so a function that vmap cannot run still works here.
        references = {name: _first_client(value) for name, value in references.items()}
        return self.client_losses(x[0], targets[0], 0, _first_client(forward), references)[None]

    def client_losses(
        self, x: Tree, targets: Tree, client: int, forward: Forward, references: dict
    ) -> Tensor:
        """Return the loss of each row for the client at this position, as [rows]."""
        counts = None if self.label_counts is None else self.label_counts[client]
        return self._losses(x, targets, counts, forward, references)

    def _losses(
        self, x: Tree, targets: Tree, counts: Tensor | None, forward: Forward, references: dict
    ) -> Tensor:
        def count_labels() -> Tensor | None:
            if self.is_private:
                raise checks.rows_are_private("The algorithm counts each client's labels")
            return counts

        outputs, features = forward
        batch = Batch(x, targets, outputs, features, references, self.task, count_labels)
        losses = self.function(batch)
        if getattr(losses, "shape", None) != (len(features),):
            actual = list(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise UsageError(
                f"The loss that clients.train was given returned {actual} for {len(features)} "
                "rows. It needs one number for each row, as batch.loss() gives. fedrun takes their "
                "mean."
            )
        return losses


def _first_client(forward: Forward) -> Forward:
    return Forward(forward.outputs[0], forward.features[0])
