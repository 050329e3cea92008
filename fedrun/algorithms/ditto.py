"""Ditto: Li et al., Fair and Robust Federated Learning Through Personalization, ICML 2021."""

from dataclasses import dataclass

from torch import Tensor

from fedrun import Algorithm, Clients, ClientState, Update


@dataclass
class Ditto(Algorithm):
    """Runs FedAvg, and trains a personal model v per client, adding μ(v − θ) to its gradient."""

    mu: float

    def first_client_state(self, start: Tensor) -> dict[str, Tensor]:
        return {"v": start}

    def personal_weights(self, weights: Tensor, state: ClientState) -> Tensor:
        return state["v"]

    def client_update(self, clients: Clients) -> Update:
        theta = clients.start
        clients.restart(clients.state["v"])
        clients.state["v"] = clients.train(pull=(self.mu, theta))
        clients.restart(theta)
        return {"delta": theta - clients.train()}
