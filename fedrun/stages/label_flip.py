"""The label-flipping attack."""

from dataclasses import dataclass

from torch import Tensor

from fedrun import Sender, Settings, UsageError
from fedrun.stages.faulty import Attack


@dataclass
class LabelFlip(Attack):
    """Faulty clients train on the label K − 1 − y instead of y, where K is the number of labels."""

    task: str
    outputs: int

    def relabel(self, targets: Tensor, client: Sender) -> Tensor:
        if client.id not in self.faulty:
            return targets
        # A plain loss function takes class numbers, and a built-in task one-hot rows.
        is_number = self.task == "multiclass" and targets.numel() == len(targets)
        return self.outputs - 1 - targets if is_number else targets.flip(-1)

    def check(self, settings: Settings) -> list[str]:
        if self.task not in ("multiclass", "multilabel"):
            raise UsageError(
                f"attack=label_flip needs classes or tags, and the task is {self.task}."
            )
        return super().check(settings)
