"""The contract of a federated algorithm: how clients train, and how the server uses the result.

An algorithm is arithmetic on flat tensors with one row per client: weights are
[clients, parameters], even for a single client. The same code therefore runs batched, in a
subspace, in several processes and on a GPU. θ stands for the global weights.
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
from fedrun.contracts.task import Task, per_row
from fedrun.support.trees import Tree

Update = dict[str, Tensor | float]  # the result of `Algorithm.client_update`


class Forward(NamedTuple):
    outputs: Tree  # as in `Batch`
    features: Tensor  # the input of the model's last layer, [rows, features]


@dataclass(frozen=True)
class Batch:
    """One client's batch, as a local loss function receives it. No tensor has a client axis."""

    inputs: Tree  # [rows, ...], or whatever a Dataset gives
    targets: Tree  # as the task takes them; usually [rows, outputs], with a class as a one-hot row
    outputs: Tree  # as the task takes them; usually [rows, outputs]
    features: Tensor  # the input of the model's last layer, [rows, features]
    label_counts: Any  # the sum of all the client's targets, [outputs]; None if they are no labels
    references: Mapping[str, Forward]  # this batch at `train`'s `references`; no gradients
    task: Task

    def loss(self, outputs: Tree = None) -> Tensor:
        """Return the task's training loss, [rows], for `outputs` (by default the model's)."""
        losses = self.task.training_loss(self.outputs if outputs is None else outputs, self.targets)
        return per_row(losses, len(self.features))


Loss = Callable[[Batch], Tensor]  # returns the loss of each row, [rows]
OfWeights = Callable[[Tensor], Tensor]  # maps weights to a tensor of the same shape


class Clients(Protocol):
    """Some of this round's clients, trained together. Each starts at θ with a new optimiser."""

    ids: Sequence[int]
    round: int
    lr: float  # the clients' learning rate in this round
    epochs: int
    momentum: float
    cohort: int  # the intended number of clients per round
    may_stop_early: bool  # whether some clients (stragglers) may stop before their last epoch
    start: Tensor  # θ, [parameters]; read only
    state: Named  # each client's lasting tensors, [clients, ...]; changes to them are saved
    server_state: Named  # the algorithm's `Server.state`; read only

    @property
    def weights(self) -> Tensor:
        """Return a copy of each client's current weights, [clients, parameters]."""

    @property
    def sizes(self) -> Tensor:
        """Return each client's number of training examples, [clients, 1]."""

    @property
    def shares(self) -> Tensor:
        """Return each client's share of all training rows, [clients, 1]. Fails in private runs."""

    @property
    def loss_scale(self) -> Tensor:
        """Return the ratio of a step's loss to the mean loss of its batch, [clients, 1].

        The ratio is 1, except under `client.reduction=sum`, where it is the mean batch size.
        """

    @property
    def label_counts(self) -> Tensor:
        """Return the sum of each client's targets (its examples per class), [clients, outputs]."""

    @property
    def steps(self) -> Tensor:
        """Return the number of steps that each client has taken in this round, [clients, 1]."""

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
        """Continue training, and return each client's last weights, [clients, parameters].

        epochs: How long to train. The default is `client.epochs`.
        correction: `correction(weights)` is added to every gradient, after clipping and before
            momentum.
        average: If true, return the mean of the weights after each step of this call instead.
        loss: `loss(batch)` returns each row's loss, [rows], and replaces the task's loss.
        references: Other weights by name, [parameters] or [clients, parameters]. The model also
            runs at these weights, and `loss` finds the results in `batch.references`.
        gradient: `gradient(weights, gradient_at)` returns the gradient to step with.
            `gradient_at(weights)` computes the ordinary gradient on the step's batch. Only its
            first call in a step updates the model's buffers.
        """

    def restart(self, weights: Tensor) -> None:
        """Begin the round again from `weights`. Batch order, buffers and optimiser are reset."""

    def noise(self) -> Tensor:
        """Return new standard normal noise, [clients, parameters], seeded by round and client."""


class Algorithm(StatefulPart):
    """The base class of all algorithms. With no method overridden, it is FedAvg."""

    subspace: ClassVar[bool] = False
    """Set this if `client_update` gives the same result when θ is shifted to zero and the weights
    are rotated into the span of the client's gradients, which is faster. It is not inherited."""

    pools_clients: ClassVar[bool] = False
    """Set this to give all training rows to one client, whatever the partition."""

    sent_once: ClassVar[tuple[str, ...]] = ()
    """List the keys of the server's state that clients need only once, and not in every round.
    Their bytes are left out of the communication metrics."""

    hooks_keep_nothing: ClassVar[bool] = False
    """Set this if the functions passed to `clients.train` remember nothing between calls. Clients
    with different numbers of steps can then train together. It is not inherited."""

    rate_margin: ClassVar[float] = 1
    """A default `client.lr` is halved until plain SGD is stable at this multiple of it."""

    def adapt(self, settings: Settings, sizes: np.ndarray) -> dict[str, Any]:
        """Return settings, such as {"algo.mu": 0.1}, that suit clients with `sizes` examples.

        A value is used only if a YAML file marks its key as adaptable and the user has not set it.
        """
        return {}

    def server_optimizer(self, round: int, usual: ServerSettings) -> ServerSettings:
        """Return the server optimiser's settings for this round. `usual` holds the run's."""
        return usual

    def local_parameters(self, model: nn.Module, head: str) -> Collection[str]:
        """Return the names of the layers, parameters or buffers that never leave a client.

        `head` is the name of the last layer. The name "" stands for the whole model.
        """
        return ()

    def personal_weights(self, weights: Tensor, state: Named) -> Tensor:
        """Return the weights that one client is evaluated with, [parameters].

        `weights` is θ with this client's local parameters filled in. `state` has no client axis.
        """
        return weights

    def client_update(self, clients: Clients) -> Update:
        """Train the clients, and return what they send: tensors by name, with one row per client.

        "delta" is required. It is usually θ minus the trained weights, [clients, parameters].
        The server receives the weighted mean of each tensor over the clients. A name with a slash,
        such as "clipped/share", is logged as a metric instead.
        """
        w = clients.train()
        return {"delta": torch.sub(clients.start, w, out=w)}  # θ − w, in place to save memory

    def server_gradient(self, mean: Named, server: Server) -> Tensor:
        """Return the server optimiser's gradient, [parameters], given each sent tensor's mean."""
        return mean["delta"]
