"""FedEP: Guo et al., Federated Learning as Variational Inference: A Scalable
Expectation Propagation Approach, ICLR 2023, with the scaled identity as covariance.

The posterior q is a product of one Gaussian factor qᵢ per client. Each example has the precision λ,
so with n examples, nᵢ of them on client i, q = N(θ, 1/nλ) and qᵢ = N(mᵢ, 1/nᵢλ). Only the means
change. A client's loss gains −log(q/qᵢ), with the gradient λ[(n/nᵢ − 1)(w − θ) + mᵢ − θ] per row.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from fedrun import Clients, Server, ServerSettings, Settings, Update, UsageError
from fedrun.algorithms.fedsep import FedSEP


@dataclass
class FedEP(FedSEP):
    """Runs EP in which each client stores mᵢ, as an offset from θ at the end of the burn-in."""

    settings: Settings

    client_state = ("moved",)  # the sum of the client's parts of the server's steps
    sent_once = ("origin", "has_begun")  # "origin" is θ at the end of the burn-in.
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
        # The clients moved their factors for a cohort of the usual size, not of the actual size.
        return server.population_mean["delta"] * (server.cohort / server.usual_cohort)

    def server_optimizer(self, round: int, usual: ServerSettings) -> ServerSettings:
        """After the burn-in, use plain SGD: only then does θ stay the mean of the factors."""
        if round <= self.burn_in_rounds or (usual.optimizer == "sgd" and not usual.momentum):
            return usual
        # A learning rate of 1 is a full step of EP.
        lr = min(1.0, usual.lr / (1 - usual.momentum)) if usual.optimizer == "sgd" else 1.0
        return replace(usual, optimizer="sgd", lr=lr, momentum=0.0)

    def check(self, settings: Settings) -> list[str]:
        if settings.server.weighting != "uniform":
            problem = "FedEP's factors add up to q only under the uniform mean."
            raise UsageError(problem, {"server.weighting": "uniform"})
        return []
