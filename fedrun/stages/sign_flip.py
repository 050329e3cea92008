"""The sign-flipping attack."""

from dataclasses import dataclass

from torch import Tensor

from fedrun import Sender
from fedrun.stages.faulty import Attack


@dataclass
class SignFlip(Attack):
    """Faulty clients multiply their delta by −`scale`."""

    scale: float

    def send(self, update: dict[str, Tensor], client: Sender) -> dict[str, Tensor]:
        if client.id not in self.faulty:
            return update
        return update | {"delta": -self.scale * update["delta"]}
