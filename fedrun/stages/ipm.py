"""Inner-product manipulation: Xie, Koyejo and Gupta, Fall of Empires, UAI 2019."""

from torch import Tensor

from fedrun.stages.faulty import Colluding


class IPM(Colluding):
    def forged(self, honest: Tensor) -> Tensor:
        return -self.scale * honest.mean(0)
