"""What an algorithm is given and what it returns.

An algorithm is arithmetic on flat tensors with a leading client axis: weights are
[clients, parameters], and one client at a time is a batch of one. The same code then runs
batched, in a subspace, on several ranks and on a GPU.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from fedrun.config.schema import ServerSettings, Settings
from fedrun.contracts.part import Named, StatefulPart
from fedrun.contracts.server import Server
from fedrun.contracts.task import Task

Update = dict[str, Tensor | float]


class Forward(NamedTuple):
    outputs: Tensor  # [rows, outputs]
    features: Tensor  # the input of the model's last layer, [rows, features]


@dataclass(frozen=True)
class Batch:
    """One client's batch, for a local loss. Nothing here has a client axis."""

    inputs: Tensor  # [rows, ...]
    targets: Tensor  # [rows, outputs]; a class is a one-hot row
    outputs: Tensor  # [rows, outputs]
    features: Tensor  # the input of the model's last layer, [rows, features]
    label_counts: Tensor  # the sum of all the client's targets, [outputs]
    references: Mapping[str, Forward]  # the same rows under other weights, with no gradient
    task: Task

    def loss(self, outputs: Tensor | None = None) -> Tensor:
        """The task's loss for each row, of the model's outputs or of those given."""
        return self.task.training_loss(self.outputs if outputs is None else outputs, self.targets)


Loss = Callable[[Batch], Tensor]
OfWeights = Callable[[Tensor], Tensor]  # [clients, parameters] to the same


class Clients(Protocol):
    """Some of this round's clients, each at the global weights with a fresh optimiser."""

    ids: Sequence[int]
    round: int
    lr: float  # this round's
    epochs: int
    momentum: float
    cohort: int  # how many clients a round is meant to have
    may_stop_early: bool  # whether some may stop before their last epoch, as stragglers do
    start: Tensor  # θ, [parameters]; read only
    state: Named  # what each client keeps, [clients, ...]; changes are kept
    server_state: Named  # `Server.state`; read only

    @property
    def weights(self) -> Tensor:
        """A copy of the current iterates, [clients, parameters]."""

    @property
    def sizes(self) -> Tensor:
        """Each client's number of examples, [clients, 1]."""

    @property
    def shares(self) -> Tensor:
        """Each client's part of all clients' rows, [clients, 1]. Under privacy it is refused."""

    @property
    def loss_scale(self) -> Tensor:
        """A step's loss in units of the mean loss, [clients, 1].

        That is 1, or under `client.reduction=sum` the mean size of the client's batches.
        """

    @property
    def label_counts(self) -> Tensor:
        """The sum of each client's targets, [clients, outputs]."""

    @property
    def steps(self) -> Tensor:
        """The steps that each client has taken in this round, [clients, 1]."""

    def train(
        self,
        epochs: int | None = None,
        correction: OfWeights | None = None,
        average: bool = False,
        *,
        loss: Loss | None = None,
        references: Mapping[str, Tensor] | None = None,
        gradient: Callable[[Tensor, OfWeights], Tensor] | None = None,
    ) -> Tensor:
        """Go on for `epochs` (by default `client.epochs`) and return the last iterates.

        `loss(batch)` gives each row's loss, in place of the task's. `references` are other
        weights, at which the model is evaluated for it.

        `gradient(weights, gradient_at)` gives the step's gradient. `gradient_at(weights)` takes
        one on the step's batch, and only its first call changes the model's buffers.

        `correction(weights)` is added to every gradient, after clipping and before momentum.
        With `average`, return the mean of the iterates after each of this call's steps.
        """

    def restart(self, weights: Tensor) -> None:
        """Begin the round again from these weights: its first batch, buffers and optimiser."""

    def noise(self) -> Tensor:
        """Fresh standard normal draws, [clients, parameters], keyed by round and client."""


class Algorithm(StatefulPart):
    """The base of every algorithm. Left as it is, it is FedAvg."""

    subspace: ClassVar[bool] = False
    """Whether `client_update` gives the same result when θ is shifted to zero and the weights are
    rotated into the span of the client's gradients. Each class must claim it for itself."""

    pools_clients: ClassVar[bool] = False
    """Whether all training rows go to one client, whatever the partition."""

    sent_once: ClassVar[tuple[str, ...]] = ()
    """Names in the server's state that a client needs only once, and so are no round's traffic."""

    hooks_keep_nothing: ClassVar[bool] = False
    """Whether the functions given to `clients.train` remember nothing from call to call. Only then
    can clients with different numbers of steps share those calls. Each class must claim it."""

    rate_margin: ClassVar[float] = 1
    """If the user sets no `client.lr`, plain SGD must be stable at this many times the rate."""

    def adapt(self, settings: Settings, sizes: np.ndarray) -> dict[str, Any]:
        """Values that suit clients of these sizes, by dotted key.

        Only the keys that a YAML file marks as adaptable, and the user has not set, are changed.
        """
        return {}

    def server_optimizer(self, round: int, usual: ServerSettings) -> ServerSettings:
        """The server's optimiser in this round."""
        return usual

    def local_parameters(self, model: nn.Module, head: str) -> Collection[str]:
        """The layers, parameters or buffers that stay with each client, by name.

        `head` names the last layer, and "" the whole model.
        """
        return ()

    def personal_weights(self, weights: Tensor, state: Named) -> Tensor:
        """What one client predicts with, given θ with its local parameters, and its state."""
        return weights

    def client_update(self, clients: Clients) -> Update:
        """Train, and return named values with one row per client; one of them is "delta".

        The server gets the weighted mean of each. A name with a slash is logged as a tag.
        """
        w = clients.train()
        return {"delta": torch.sub(clients.start, w, out=w)}  # θ − w, without one more vector

    def server_gradient(self, mean: Named, server: Server) -> Tensor:
        """The vector that the server's optimiser treats as its gradient."""
        return mean["delta"]
