"""FedNova: Wang et al., Tackling the Objective Inconsistency Problem in Heterogeneous Federated
Optimization, NeurIPS 2020.
"""

from torch import Tensor

from fedrun import Algorithm, Clients, Server, Settings, Update, UsageError


class FedNova(Algorithm):
    """Δ = (Σ qᵢaᵢ) Σ qᵢ(θ − wᵢ)/aᵢ, where aᵢ counts the gradients in client i's update."""

    subspace = True

    def client_update(self, clients: Clients) -> Update:
        delta = clients.start - clients.train()
        k, beta = clients.steps, clients.momentum
        a = (k - beta * (1 - beta**k) / (1 - beta)) / (1 - beta)
        return {"delta": delta, "normalized": delta / a, "a": a}

    def server_gradient(self, mean: dict[str, Tensor], server: Server) -> Tensor:
        return mean["a"] * mean["normalized"]

    def check(self, settings: Settings) -> list[str]:
        if settings.client.optimizer != "sgd":
            raise UsageError(
                "FedNova counts the gradients in SGD's steps. Set client.optimizer=sgd."
            )
        return []
