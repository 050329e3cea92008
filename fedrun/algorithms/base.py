"""What an algorithm is given and what it returns.

An algorithm is arithmetic on flat tensors with a leading client axis: weights are
[clients, parameters], and one client at a time is a batch of one. The same code then runs
batched, in a subspace, on several ranks and on a GPU.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from fedrun.config.schema import Settings

Update = dict[str, Tensor | float]


class Clients(Protocol):
    """Some of this round's clients, each at the global weights with a fresh optimiser."""

    round: int
    lr: float  # this round's
    epochs: int
    momentum: float
    start: Tensor  # θ, [parameters]; read only
    state: dict[str, Tensor]  # `Algorithm.client_state`, [clients, parameters]; changes are kept
    server_state: dict[str, Tensor]  # `Server.state`; read only

    @property
    def weights(self) -> Tensor:
        """A copy of the current iterates, [clients, parameters]."""

    @property
    def sizes(self) -> Tensor:
        """Each client's number of examples, [clients, 1]."""

    @property
    def steps(self) -> Tensor:
        """The steps that each client has taken in this round, [clients, 1]."""

    def train(
        self,
        epochs: int | None = None,
        correction: Callable[[Tensor], Tensor] | None = None,
        average: bool = False,
    ) -> Tensor:
        """Go on for `epochs` (by default `client.epochs`) and return the last iterates.

        `correction(weights)` is added to every gradient, after clipping and before momentum.
        With `average`, return the mean of the iterates after each of this call's steps.
        """

    def noise(self) -> Tensor:
        """Fresh standard normal draws, [clients, parameters], keyed by round and client."""


@dataclass
class Server:
    round: int
    share: float  # the cohort's weight as a share of all clients' weight
    state: dict[str, Tensor]  # lasts from round to round, and is checkpointed
    log: dict[str, Tensor | float] = field(default_factory=dict)  # tags for this round


class Algorithm:
    """The base of every algorithm. Left as it is, it is FedAvg.

    Keep nothing that changes on `self`: only the two kinds of state below are checkpointed and
    shared between ranks.
    """

    client_state: ClassVar[tuple[str, ...]] = ()
    """Names of vectors that each client keeps between rounds, starting at zero."""

    server_state: ClassVar[tuple[str, ...]] = ()
    """Names of vectors that the server keeps between rounds, starting at zero."""

    subspace: ClassVar[bool] = False
    """Whether `client_update` gives the same result when θ is shifted to zero and the weights are
    rotated into the span of the client's gradients. Each class must claim it for itself."""

    def check(self, settings: Settings) -> list[str]:
        """Raise `UsageError` for settings that cannot work, and return warnings."""
        return []

    def client_update(self, clients: Clients) -> Update:
        """Train, and return named values with one row per client; one of them is "delta".

        The server gets the weighted mean of each. A name with a slash is logged as a tag.
        """
        w = clients.train()
        return {"delta": torch.sub(clients.start, w, out=w)}  # θ − w, without one more vector

    def server_gradient(self, mean: dict[str, Tensor], server: Server) -> Tensor:
        """The vector that the server's optimiser treats as its gradient."""
        return mean["delta"]
