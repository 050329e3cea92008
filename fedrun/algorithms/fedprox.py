"""FedProx: Li et al., Federated Optimization in Heterogeneous Networks, MLSys 2020."""

from dataclasses import dataclass

from fedrun import Algorithm, Clients, Update


@dataclass
class FedProx(Algorithm):
    """Keeps each client's weights w near the global weights θ by adding ½μ‖w − θ‖² to its loss."""

    mu: float

    subspace = True

    def client_update(self, clients: Clients) -> Update:
        theta = clients.start
        return {"delta": theta - clients.train(pull=(self.mu, theta))}
