"""What a part sees of one client's batch: before the model runs on it, and after."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from fedrun.contracts.task import Task, one_hot, per_row
from fedrun.support.trees import Tree


class Forward(NamedTuple):
    outputs: Tree  # as in `Batch`
    features: Tensor  # the input of the model's last layer, [rows, features]


@dataclass(frozen=True)
class Batch:
    """One client's batch, as a local loss function receives it. No tensor has a client axis."""

    inputs: Tree  # [rows, ...], or whatever a Dataset gives
    targets: Tree  # as the task takes them; usually [rows, outputs], with a class as a one-hot row
    outputs: Tree  # as the task takes them; usually [rows, outputs]
    features: Tensor  # the input of the model's last layer, [rows, features]
    references: Mapping[str, Forward]  # this batch at `train`'s `references`; no gradients
    task: Task
    _count_labels: Callable[[], Any]

    @property
    def label_counts(self) -> Any:
        """The sum of all the client's targets, [outputs]. It is None if they are no labels."""
        return self._count_labels()

    @property
    def one_hot(self) -> Tensor:
        """Each row's class as a one-hot row, [rows, classes], also under a plain loss function."""
        classes = self.targets.argmax(1) if self.targets.ndim > 1 else self.targets
        return one_hot(classes, self.outputs.shape[1], self.outputs.dtype)

    def loss(self, outputs: Tree = None) -> Tensor:
        """Return the task's training loss, [rows], for `outputs` (by default the model's)."""
        losses = self.task.training_loss(self.outputs if outputs is None else outputs, self.targets)
        return per_row(losses, len(self.features))


Loss = Callable[[Batch], Tensor]  # returns the loss of each row, [rows]
