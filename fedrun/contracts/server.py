"""The contract of the `server` argument that algorithms and stages receive."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedrun.config.schema import ClientSettings
from fedrun.contracts.clients import Clients
from fedrun.contracts.part import Named
from fedrun.errors import UsageError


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
    updates: Named = field(default_factory=dict)  # with `gathers_updates`, a row for each of `ids`
    # With `sums_by_group`: each group's mean update, [groups, ...], and its weight, [groups].
    group_means: Named = field(default_factory=dict)  # zero for a group without clients
    group_shares: Tensor = field(default_factory=Tensor)
    # An algorithm may correct the count of bytes, by the mean number of values that a client sent.
    upload_sizes: dict[str, float] = field(default_factory=dict)  # by the name in the update
    steps: np.ndarray | None = None  # for `Stage.record_round`: the steps that each of `ids` took
    _make_client: Callable[[ClientSettings | None], Clients] | None = None

    @property
    def cohort(self) -> int:
        return len(self.ids)

    @property
    def has_rows(self) -> bool:
        return self._make_client is not None

    def as_client(self, settings: ClientSettings | None = None) -> Clients:
        """Return the server as one client that has the server's own rows, and starts at θ.

        It trains with `settings`, or by default as the run's clients do.
        """
        if self._make_client is None:
            raise UsageError("The server needs rows of its own.", {"data.server_fraction": 0.05})
        return self._make_client(settings)

    def noise(self, like: Tensor | None = None) -> Tensor:
        """Return new standard normal noise from `rng`, shaped like `like` (by default θ)."""
        return normal_like(self.rng, self.start if like is None else like)


def normal_like(rng: np.random.Generator, like: Tensor) -> Tensor:
    return torch.from_numpy(rng.normal(size=tuple(like.shape))).to(like, copy=True)
