"""Faulty clients train on wrong labels."""

from dataclasses import dataclass

from torch import Tensor

from fedrun import Sender, Settings, UsageError
from fedrun.stages.faulty import Faulty


@dataclass
class LabelFlip(Faulty):
    """Of K classes, y becomes K − 1 − y. Tags are mirrored in the same way."""

    task: str

    def relabel(self, targets: Tensor, client: Sender) -> Tensor:
        return targets.flip(-1) if client.id in self.faulty else targets

    def check(self, settings: Settings) -> list[str]:
        if self.task not in ("multiclass", "multilabel"):
            raise UsageError(
                f"attack=label_flip needs classes or tags, and the task is {self.task}."
            )
        return super().check(settings)
