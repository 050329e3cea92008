"""q-FedAvg: Li et al., Fair Resource Allocation in Federated Learning, ICLR 2020."""

from dataclasses import dataclass

from torch import Tensor

from fedrun import Algorithm, Clients, Server, Update


@dataclass
class QFedAvg(Algorithm):
    """Gives more weight to the clients whose loss F is high, by minimising the mean of F^(q+1).

    With the clients' learning rate η, the server steps on ΣF^q·Δᵢ / Σ[qF^(q−1)‖Δᵢ‖²/η + F^q].
    F is measured at θ, before the client trains.
    """

    q: float

    def client_update(self, clients: Clients) -> Update:
        loss = clients.mean_loss().clamp(min=0) + 1e-10
        delta = clients.start - clients.train()
        weight = loss**self.q
        squared_norm = delta.square().sum(1, keepdim=True)
        curvature = weight * (self.q * squared_norm / (clients.lr * clients.loss_scale * loss) + 1)
        return {"delta": weight * delta, "curvature": curvature.flatten()}

    def server_gradient(self, mean: dict[str, Tensor], server: Server) -> Tensor:
        curvature = mean["curvature"]
        return mean["delta"] / curvature.where(curvature > 0, 1)  # F^q may underflow to 0.
