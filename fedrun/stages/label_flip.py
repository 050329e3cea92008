"""The label-flipping attack."""

from dataclasses import dataclass

from torch import Tensor

from fedrun import Sender, Settings, UsageError
from fedrun.stages.faulty import Attack


@dataclass
class LabelFlip(Attack):
    """Faulty clients train on the label K − 1 − y instead of y, where K is the number of labels."""

    task: str

    def relabel(self, targets: Tensor, client: Sender) -> Tensor:
        return targets.flip(-1) if client.id in self.faulty else targets

    def check(self, settings: Settings) -> list[str]:
        if self.task not in ("multiclass", "multilabel"):
            raise UsageError(
                f"attack=label_flip needs classes or tags, and the task is {self.task}."
            )
        return super().check(settings)
