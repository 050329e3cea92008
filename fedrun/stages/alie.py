"""ALIE: Baruch, Baruch and Goldberg, A Little Is Enough, NeurIPS 2019."""

from torch import Tensor

from fedrun.stages.faulty import ColludingAttack


class ALIE(ColludingAttack):
    """Faulty clients send the honest deltas' mean plus `scale` times their standard deviation."""

    def forge(self, honest: Tensor) -> Tensor:
        return honest.mean(0) + self.scale * honest.std(0, correction=min(1, len(honest) - 1))
