"""The contract of a federated algorithm: how clients train, and how the server uses the result.

An algorithm is arithmetic on flat tensors with one row per client: weights are
[clients, parameters], even for a single client. The same code therefore runs batched, in a
subspace, in several processes and on a GPU. θ stands for the global weights.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fedrun.config.schema import ServerSettings, Settings
from fedrun.contracts.clients import Clients
from fedrun.contracts.layout import Layout
from fedrun.contracts.part import Named, StatefulPart
from fedrun.contracts.server import Server

Update = dict[str, Tensor | float]  # the result of `Algorithm.client_update`


@dataclass(frozen=True)
class Setup:
    """What an algorithm can learn about the model and the data before the first round."""

    settings: Settings
    model: nn.Module  # on the CPU; read only
    layout: Layout
    task: str  # the kind of targets, by the name of a built-in task, or "any"
    input_shape: tuple[int, ...]  # of one example, as the model receives it
    classes: int  # 0 unless each row has one class, and the task gets a logit for each class
    clients: Sequence[str]  # the clients' names, or else their numbers as texts
    has_server_rows: bool
    random_weights: Callable[[int], Tensor]  # the model's n-th other random start, [parameters]
    read_text: Callable[[str], str]  # reads a file; the run refuses to resume once it has changed


class ClientState(dict[str, Tensor]):
    """One client's lasting tensors, without a client axis, as it is about to be scored."""

    def __init__(self, tensors: Named, id: int, server: Named) -> None:
        super().__init__(tensors)
        self.id = id
        self.server = server  # the algorithm's `Server.state`; read only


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

    gathers_updates: ClassVar[bool] = False
    """Set this to get every client's update as `server.updates`. That takes memory for each."""

    sums_by_group: int = 0
    """Set this to a number of groups. Each client's update then names one as "group", from 0, and
    the server's step gets `server.group_means` and `server.group_shares`."""

    linearizes_draws: ClassVar[bool] = False
    """Set this if `posterior_draws` come from the curvature of the loss, as in a Laplace
    approximation. They are then applied to the model linearised at the global weights."""

    def set_up(self, setup: Setup) -> list[str] | None:
        """Prepare for this model and data, once. Raise `UsageError`, or return any warnings."""
        return None

    def adapt(self, settings: Settings, sizes: np.ndarray) -> dict[str, Any]:
        """Return settings, such as {"algo.mu": 0.1}, that suit clients with `sizes` examples.

        A value is used only if a YAML file marks its key as adaptable and the user has not set it.
        """
        return {}

    def server_optimizer(self, round: int, usual: ServerSettings) -> ServerSettings:
        """Return the server optimiser's settings for this round. `usual` holds the run's."""
        return usual

    def download_size(self, arrived: list[int], contacted: int) -> float | None:
        """Return how many values all clients received in a round, not counting buffers.

        `contacted` also counts the clients whose updates did not arrive. With None, each of them
        gets θ and the server's state that clients read.
        """
        return None

    def local_parameters(self, model: nn.Module, head: str) -> Collection[str]:
        """Return the names of the layers, parameters or buffers that never leave a client.

        `head` is the name of the last layer. The name "" stands for the whole model.
        """
        return ()

    def global_weights(self, weights: Tensor, state: Named) -> Tensor:
        """Return the weights that are scored and saved as the model, given θ and `Server.state`."""
        return weights

    def posterior_draws(
        self, weights: Tensor, state: Named, count: int, rng: np.random.Generator
    ) -> Tensor | None:
        """Return up to `count` draws from the posterior, [draws, parameters], or None without one.

        `weights` is the global model, and `state` the algorithm's `Server.state`.
        """
        return None

    def personal_weights(self, weights: Tensor, state: ClientState) -> Tensor:
        """Return the weights that one client is evaluated with, [parameters].

        `weights` is the global model, with this client's local parameters filled in.
        """
        return weights

    def personalize(self, clients: Clients) -> Tensor:
        """Return the weights that these clients are evaluated with, [clients, parameters].

        Unlike `personal_weights`, this may use the clients' training rows. `clients.weights` begin
        as the result of that method. Nothing that is done here affects training.
        """
        return clients.weights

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
