"""The random-noise attack."""

from dataclasses import dataclass

from torch import Tensor

from fedrun import Sender
from fedrun.stages.faulty import Attack


@dataclass
class Noise(Attack):
    """Faulty clients replace their delta by normal noise with the standard deviation `scale`."""

    scale: float

    def send(self, update: dict[str, Tensor], client: Sender) -> dict[str, Tensor]:
        if client.id not in self.faulty:
            return update
        return update | {"delta": self.scale * client.noise(update["delta"])}
