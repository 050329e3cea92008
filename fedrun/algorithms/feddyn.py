"""FedDyn: Acar et al., Federated Learning Based on Dynamic Regularization, ICLR 2021."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fedrun import Algorithm, Clients, Server, Settings, Update


@dataclass
class FedDyn(Algorithm):
    """Regularises each client's loss so that the clients' optima converge to the global optimum.

    Client i adds α(w − θ) − gᵢ to its gradient, and after training sets gᵢ ← gᵢ + αΔᵢ. The server
    sets h ← h + sΔ, where s is the cohort's share of all clients' weight, and steps on Δ + h.
    """

    alpha: float

    client_state = ("g",)
    server_state = ("h",)

    def client_update(self, clients: Clients) -> Update:
        theta, g = clients.start, clients.state["g"]
        offset = -self.alpha * theta - g  # α(w − θ) − g is αw plus this.
        delta = theta - clients.train(pull=(self.alpha, theta.new_zeros(len(theta))), offset=offset)
        g += self.alpha * delta
        return {"delta": delta}

    def server_gradient(self, mean: dict[str, Tensor], server: Server) -> Tensor:
        server.state["h"] += server.share * server.population_mean["delta"]
        return mean["delta"] + server.state["h"]

    def adapt(self, settings: Settings, sizes: np.ndarray) -> dict[str, float]:
        """Halve α until it suits the learning rate. If both are large, training oscillates."""
        alpha = self.alpha
        while alpha * settings.client.lr / (1 - settings.client.momentum) > 0.025:
            alpha /= 2
        return {"algo.alpha": alpha}
