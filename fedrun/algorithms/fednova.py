"""FedNova: Wang et al., Tackling the Objective Inconsistency Problem in Heterogeneous Federated
Optimization, NeurIPS 2020.
"""

from torch import Tensor

from fedrun import Algorithm, Clients, Server, Settings, Update, UsageError


class FedNova(Algorithm):
    """Δ = (Σ qᵢaᵢ) Σ qᵢ(θ − wᵢ)/aᵢ, where aᵢ counts the gradients in client i's update."""

    subspace = True
    _has_stages = False

    def __init__(self, settings: Settings | None = None) -> None:
        stages = settings.stages if settings else []
        self._has_stages = not all(stage.traits.changes_nothing for stage in stages)

    def client_update(self, clients: Clients) -> Update:
        delta = clients.start - clients.train()
        k, beta = clients.steps, clients.momentum
        a = (k - beta * (1 - beta**k) / (1 - beta)) / (1 - beta)
        if self._has_stages:  # They act on "delta", which must then be what really travels.
            return {"delta": delta / a, "a": a.double()}
        return {"delta": delta, "normalized": delta / a, "a": a.double()}

    def server_gradient(self, mean: dict[str, Tensor], server: Server) -> Tensor:
        return mean["a"] * mean["delta" if self._has_stages else "normalized"]

    def depends_on(self) -> tuple[str, ...]:
        return ()

    def check(self, settings: Settings) -> list[str]:
        if settings.client.optimizer != "sgd":
            raise UsageError(
                "FedNova counts the gradients in SGD's steps. Set client.optimizer=sgd."
            )
        return []
