"""FedEP and FedSEP: Guo et al., Federated Learning as Variational Inference: A Scalable
Expectation Propagation Approach, ICLR 2023, with the scaled identity as covariance.

Each example has the precision λ. So q = N(θ, 1/nλ), client i's factor is N(mᵢ, 1/nᵢλ), and only
the means change. Per example, −log(q/qᵢ) has the gradient λ[(n/nᵢ − 1)(w − θ) + mᵢ − θ].
"""

from dataclasses import dataclass

from torch import Tensor

from fedrun import Algorithm, Clients, Server, Settings, Update, UsageError


@dataclass
class FedSEP(Algorithm):
    """All factors are taken to lie at θ, so clients keep nothing."""

    burn_in_rounds: int
    precision: float

    subspace = True

    def client_update(self, clients: Clients) -> Update:
        if clients.round <= self.burn_in_rounds:
            return {"delta": clients.start - clients.train()}
        return {"delta": self.tilted_delta(clients, factor=clients.start)}

    def tilted_delta(self, clients: Clients, factor: Tensor) -> Tensor:
        """θ less the tilted mean, which is that of the weights after each epoch."""
        stiffness = self.precision * (1 / clients.shares - 1)
        offset = self.precision * (factor - clients.start) - stiffness * clients.start
        ends = (
            clients.train(1, correction=lambda w: offset.addcmul(stiffness, w))
            for _ in range(clients.epochs)
        )
        return clients.start - sum(ends) / clients.epochs


@dataclass
class FedEP(FedSEP):
    """A factor starts at the burn-in's last θ, and moves by the server's own optimiser."""

    settings: Settings

    client_state = ("moved", "momentum")

    def first_server_state(self, start: Tensor) -> dict[str, Tensor]:
        return {"origin": start, "has_begun": start.new_zeros(()).bool()}

    def client_update(self, clients: Clients) -> Update:
        if clients.round <= self.burn_in_rounds:
            return super().client_update(clients)
        origin = clients.server_state["origin"]
        origin = origin.where(clients.server_state["has_begun"], clients.start)
        moved, momentum = clients.state["moved"], clients.state["momentum"]
        delta = self.tilted_delta(clients, origin + moved)
        momentum.mul_(self.settings.server.momentum).add_(delta / (clients.shares * clients.cohort))
        moved -= self.settings.server.lr * momentum
        return {"delta": delta}

    def server_gradient(self, mean: dict[str, Tensor], server: Server) -> Tensor:
        if server.round > self.burn_in_rounds and not server.state["has_begun"]:
            server.state["origin"].copy_(server.start)
            server.state["has_begun"].fill_(True)
        return mean["delta"]

    def check(self, settings: Settings) -> list[str]:
        if (settings.server.optimizer, settings.server.weighting) != ("sgd", "uniform"):
            raise UsageError(
                "FedEP's factors add up to q only under plain steps on the uniform mean. "
                "algo=fedsep takes any server.",
                {"server.optimizer": "sgd", "server.weighting": "uniform", "server.lr": 1.0},
            )
        if settings.server.momentum and settings.cohort != "all":
            return [
                "A FedEP client's momentum moves its factor only in the rounds that it joins, so "
                "the factors lag behind the server, and a long run can drift away. If update/norm "
                "keeps growing, use server.momentum=0 with a higher server.lr."
            ]
        return []
