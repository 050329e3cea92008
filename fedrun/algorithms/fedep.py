"""FedEP and FedSEP: Guo et al., Federated Learning as Variational Inference: A Scalable
Expectation Propagation Approach, ICLR 2023, with the scaled identity as covariance.

Each example has the precision λ. So q = N(θ, 1/nλ), client i's factor is N(mᵢ, 1/nᵢλ), and only
the means change. Per example, −log(q/qᵢ) has the gradient λ[(n/nᵢ − 1)(w − θ) + mᵢ − θ].
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedrun import Algorithm, Clients, Server, ServerSettings, Settings, Update, UsageError


@dataclass
class FedSEP(Algorithm):
    """All factors are taken to lie at θ, so clients keep nothing."""

    burn_in_rounds: int
    precision: float

    subspace = True
    hooks_keep_nothing = True

    def client_update(self, clients: Clients) -> Update:
        if clients.round <= self.burn_in_rounds:
            return {"delta": clients.start - clients.train()}
        return {"delta": self.tilted_delta(clients, factor=clients.start)}

    def tilted_delta(self, clients: Clients, factor: Tensor) -> Tensor:
        """θ less the tilted mean, which is that of the weights after each epoch that was begun."""
        precision = self.precision * clients.loss_scale
        stiffness = precision * (1 / clients.shares - 1)
        offset = precision * (factor - clients.start) - stiffness * clients.start
        total, count = torch.zeros_like(offset), torch.zeros_like(stiffness)
        for _ in range(clients.epochs):
            steps = clients.steps
            end = clients.train(1, correction=lambda w: offset.addcmul(stiffness, w))
            is_begun = clients.steps > steps
            total, count = total + is_begun * end, count + is_begun
        return clients.start - total / count

    def adapt(self, settings: Settings, sizes: np.ndarray) -> dict[str, float]:
        """A step must not carry any client past θ. The smallest is pulled there hardest."""
        client, pull, precision = settings.client, sizes.sum() / sizes - 1, self.precision
        if client.reduction == "sum":
            pull *= sizes if client.batch_size == "full" else np.minimum(sizes, client.batch_size)
        while client.optimizer == "sgd" and client.lr * precision * pull.max() > 1:
            precision /= 2
        return {"algo.precision": precision}


@dataclass
class FedEP(FedSEP):
    """A factor starts at the burn-in's last θ, and takes its share of each step of the server."""

    settings: Settings

    client_state = ("moved",)
    sent_once = ("origin", "has_begun")
    hooks_keep_nothing = True

    def first_server_state(self, start: Tensor) -> dict[str, Tensor]:
        return {"origin": start, "has_begun": start.new_zeros(()).bool()}

    def client_update(self, clients: Clients) -> Update:
        if clients.round <= self.burn_in_rounds:
            return super().client_update(clients)
        origin = clients.server_state["origin"]
        origin = origin.where(clients.server_state["has_begun"], clients.start)
        delta = self.tilted_delta(clients, origin + clients.state["moved"])
        lr = self.server_optimizer(clients.round, self.settings.server).lr
        clients.state["moved"] -= lr * (delta / (clients.shares * clients.cohort))
        return {"delta": delta}

    def server_gradient(self, mean: dict[str, Tensor], server: Server) -> Tensor:
        if server.round <= self.burn_in_rounds:
            return mean["delta"]
        if not server.state["has_begun"]:
            server.state["origin"].copy_(server.start)
            server.state["has_begun"].fill_(True)
        # The factors have moved for a cohort of the usual size, and fewer or more may have come.
        return server.population_mean["delta"] * (server.cohort / server.usual_cohort)

    def server_optimizer(self, round: int, usual: ServerSettings) -> ServerSettings:
        """θ stays the mean of the factors only under plain steps. A rate of 1 is a whole step."""
        if round <= self.burn_in_rounds or (usual.optimizer == "sgd" and not usual.momentum):
            return usual
        lr = min(1.0, usual.lr / (1 - usual.momentum)) if usual.optimizer == "sgd" else 1.0
        return replace(usual, optimizer="sgd", lr=lr, momentum=0.0)

    def depends_on(self) -> tuple[str, ...]:
        return ()

    def check(self, settings: Settings) -> list[str]:
        if settings.server.weighting != "uniform":
            raise UsageError(
                "FedEP's factors add up to q only under the uniform mean.",
                {"server.weighting": "uniform"},
            )
        return []
