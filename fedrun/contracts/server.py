"""The server's side of a round, as an algorithm or a stage sees it."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.part import Named


@dataclass
class Server:
    round: int
    share: float  # the cohort's weight as a share of all clients' weight
    state: Named  # this part's own; it lasts from round to round, and is checkpointed
    log: dict[str, Tensor | float] = field(default_factory=dict)  # tags for this round
    start: Tensor = field(default_factory=Tensor)  # θ, [parameters]; read only
    ids: list[int] = field(default_factory=list)  # the clients whose updates arrived, ascending
    shares: Tensor = field(default_factory=Tensor)  # their weights in the mean, which add up to 1
    rng: np.random.Generator = field(default_factory=np.random.default_rng)  # keyed by round
    usual_cohort: int = 0  # the setting, as a number; more or fewer updates may arrive
    # For an algorithm: the updates' mean as `server.weighting` weights them, whatever weights the
    # participation has set. Times `share`, it keeps a mean over all clients up to date.
    population_mean: Named = field(default_factory=dict)

    @property
    def cohort(self) -> int:
        return len(self.ids)

    def noise(self, like: Tensor | None = None) -> Tensor:
        """Fresh standard normal draws from `rng`, shaped like θ or like `like`."""
        return normal(self.rng, self.start if like is None else like)


def normal(rng: np.random.Generator, like: Tensor) -> Tensor:
    return torch.from_numpy(rng.normal(size=tuple(like.shape))).to(like, copy=True)
