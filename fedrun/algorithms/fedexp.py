"""FedExP: Jhunjhunwala, Wang and Joshi, Speeding Up Federated Averaging via Extrapolation,
ICLR 2023.
"""

from dataclasses import dataclass

from torch import Tensor

from fedrun import Algorithm, Clients, Server, Settings, Update
from fedrun.algorithms.requirements import refuse_compression


@dataclass
class FedExP(Algorithm):
    """Takes a longer step on the server when the clients' deltas point in different directions.

    The step is Δ·max(1, Σqᵢ‖Δᵢ‖² / (2(‖Δ‖² + ε))). Such steps oscillate, so the model is the mean
    of the last two θ.
    """

    epsilon: float

    def first_server_state(self, start: Tensor) -> dict[str, Tensor]:
        return {"previous": start}

    def client_update(self, clients: Clients) -> Update:
        delta = clients.start - clients.train()
        return {"delta": delta, "squared_norm": delta.square().sum(1)}

    def server_gradient(self, mean: dict[str, Tensor], server: Server) -> Tensor:
        # FedBuff shortens `mean` for staleness, and the factor must not undo that.
        plain = server.population_mean
        ratio = plain["squared_norm"] / (2 * (plain["delta"].square().sum() + self.epsilon))
        factor = ratio.clamp(min=1)
        server.log["fedexp/step"] = factor
        server.state["previous"].copy_(server.start)
        return factor * mean["delta"]

    def global_weights(self, weights: Tensor, state: dict[str, Tensor]) -> Tensor:
        return (weights + state["previous"]) / 2

    def check(self, settings: Settings) -> list[str]:
        refuse_compression(
            settings, "FedExP would take a compressed, shorter mean for a disagreement"
        )
        return []
