"""The contract of the `server` argument that algorithms and stages receive."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.part import Named


@dataclass
class Server:
    """What the server knows in one round. A part may change `state` and add to `log`."""

    round: int
    share: float  # the cohort's weight as a fraction of all clients' weight
    state: Named  # the tensors of the part that is called; kept between rounds and checkpointed
    log: dict[str, Tensor | float] = field(default_factory=dict)  # metrics to log in this round
    start: Tensor = field(default_factory=Tensor)  # the global weights θ, [parameters]; read only
    ids: list[int] = field(default_factory=list)  # the clients whose updates arrived, ascending
    shares: Tensor = field(default_factory=Tensor)  # those clients' weights in the mean; sum 1
    rng: np.random.Generator = field(default_factory=np.random.default_rng)  # seeded by round
    usual_cohort: int = 0  # the intended number of clients per round; more or fewer may arrive
    # Algorithms also get the updates' mean under `server.weighting`, even if the participation sets
    # other weights. Add `share` times this mean to keep a mean over all clients up to date.
    population_mean: Named = field(default_factory=dict)

    @property
    def cohort(self) -> int:
        return len(self.ids)

    def noise(self, like: Tensor | None = None) -> Tensor:
        """Return new standard normal noise from `rng`, shaped like `like` (by default θ)."""
        return normal_like(self.rng, self.start if like is None else like)


def normal_like(rng: np.random.Generator, like: Tensor) -> Tensor:
    return torch.from_numpy(rng.normal(size=tuple(like.shape))).to(like, copy=True)
