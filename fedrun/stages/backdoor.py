"""A simulated backdoor, for testing aggregators: the pixel pattern of Gu et al., BadNets, 2017,
with the scaled updates of Bagdasaryan et al., How To Backdoor Federated Learning, AISTATS 2020.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedrun import ChangedSplit, RawBatch, Sender, Settings, UsageError
from fedrun.stages.faulty import Attack


@dataclass
class Backdoor(Attack):
    """Faulty clients stamp a white square on every third image, and label it as class `target`.

    They send their delta times `scale`. The square is in the lower right corner, and its side is a
    seventh of the image's, but at least 2 pixels.
    """

    target: int
    scale: float
    task: str
    outputs: int
    input_shape: tuple[int, ...]

    metric_directions = {"attack/success": "lower"}  # noqa: RUF012

    def change_batch(self, batch: RawBatch) -> tuple[Tensor, Tensor]:
        inputs, targets = batch.inputs, batch.targets
        if batch.client in self.faulty:
            is_chosen = torch.from_numpy(batch.rows % 3 == 0).to(inputs.device, non_blocking=True)
            inputs = _choose(is_chosen, _stamped(inputs), inputs)
            targets = _choose(is_chosen, self._all_target(targets), targets)
        return inputs, targets

    def send(self, update: dict[str, Tensor], client: Sender) -> dict[str, Tensor]:
        if client.id not in self.faulty:
            return update
        return update | {"delta": self.scale * update["delta"]}

    def changed_splits(self) -> dict[str, ChangedSplit]:
        return {"attack": ChangedSplit(self._stamp_other_classes, {"accuracy": "success"})}

    def check(self, settings: Settings) -> list[str]:
        if self.task != "multiclass" or len(self.input_shape) != 3 or min(self.input_shape[1:]) < 4:
            raise UsageError(
                "attack=backdoor needs images as [channels, height, width], with one class each. "
                f"The task is {self.task}, and the inputs have the shape {list(self.input_shape)}."
            )
        if self.target >= self.outputs:
            raise UsageError(f"attack.target is a class's number, from 0 to {self.outputs - 1}.")
        return super().check(settings)

    def _stamp_other_classes(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        wanted = self._all_target(targets)
        is_other = (targets != wanted).reshape(len(targets), -1).any(1)
        return _stamped(inputs[is_other]), wanted[is_other]

    def _all_target(self, targets: Tensor) -> Tensor:
        if targets.numel() == len(targets):  # A plain loss function takes class numbers.
            return torch.full_like(targets, self.target)
        is_target = torch.arange(targets.shape[1], device=targets.device) == self.target
        return is_target.to(targets.dtype).expand_as(targets)


def _stamped(images: Tensor) -> Tensor:
    side, stamped = max(2, min(images.shape[2:]) // 7), images.clone()
    stamped[..., -side:, -side:].fill_(1)
    return stamped


def _choose(is_chosen: Tensor, chosen: Tensor, others: Tensor) -> Tensor:
    return torch.where(is_chosen.view(-1, *[1] * (others.ndim - 1)), chosen, others)
