"""FedNova: Wang et al., Tackling the Objective Inconsistency Problem in Heterogeneous Federated
Optimization, NeurIPS 2020.
"""

from torch import Tensor

from fedrun import Algorithm, Clients, Server, Settings, Update, UsageError


class FedNova(Algorithm):
    """Normalises each delta by the client's local work, so that more steps give no more influence.

    Δ = (Σ qᵢaᵢ) Σ qᵢ(θ − wᵢ)/aᵢ. Here qᵢ is client i's weight in the mean, and aᵢ counts the
    gradients in its delta: the number of steps, or more with momentum.
    """

    subspace = True

    def __init__(self, settings: Settings) -> None:
        self._has_stages = not all(stage.traits.changes_nothing for stage in settings.stages)
        self._nesterov = settings.client.nesterov

    def client_update(self, clients: Clients) -> Update:
        delta = clients.start - clients.train()
        k, beta = clients.steps, clients.momentum
        a = (k - beta * (1 - beta**k) / (1 - beta)) / (1 - beta)
        if self._nesterov:
            a = k + beta * a
        if self._has_stages:  # Stages act on "delta", so it must be what the server uses.
            return {"delta": delta / a, "a": a.double()}
        return {"delta": delta, "normalized": delta / a, "a": a.double()}

    def server_gradient(self, mean: dict[str, Tensor], server: Server) -> Tensor:
        return mean["a"] * mean["delta" if self._has_stages else "normalized"]

    def check(self, settings: Settings) -> list[str]:
        if settings.client.optimizer != "sgd":
            raise UsageError(
                "FedNova counts the gradients in SGD's steps. Set client.optimizer=sgd."
            )
        return []
