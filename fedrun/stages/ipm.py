"""Inner-product manipulation: Xie, Koyejo and Gupta, Fall of Empires, UAI 2019."""

from torch import Tensor

from fedrun.stages.faulty import ColludingAttack


class IPM(ColludingAttack):
    """Faulty clients send the mean of the honest deltas, multiplied by −`scale`."""

    def forge(self, honest: Tensor) -> Tensor:
        return -self.scale * honest.mean(0)
