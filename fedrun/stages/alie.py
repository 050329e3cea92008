"""Baruch, Baruch and Goldberg, A Little Is Enough, NeurIPS 2019."""

from torch import Tensor

from fedrun.stages.faulty import Colluding


class ALIE(Colluding):
    def forged(self, honest: Tensor) -> Tensor:
        return honest.mean(0) + self.scale * honest.std(0, correction=min(1, len(honest) - 1))
