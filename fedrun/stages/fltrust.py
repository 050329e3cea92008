"""FLTrust: Cao et al., Byzantine-robust Federated Learning via Trust Bootstrapping, NDSS 2021."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedrun import Server, Settings, UsageError
from fedrun.contracts.stage import BUFFERS
from fedrun.stages.robust import RobustAggregator, median


@dataclass(kw_only=True)
class FLTrust(RobustAggregator):
    """Trusts each delta as far as it points the way of Δ₀, which the server gets on its own rows.

    With tᵢ = max(0, cos(Δᵢ, Δ₀)), the result is Σtᵢ(‖Δ₀‖/‖Δᵢ‖)Δᵢ / Σtᵢ, or 0 if none is trusted.
    The model's buffers are combined by their median.
    """

    settings: Settings

    def combine(self, updates: dict[str, Tensor], server: Server) -> dict[str, Tensor]:
        [own_delta] = (server.start - server.as_client().train()).double()
        deltas = updates["delta"]
        norms = torch.linalg.vector_norm(deltas, dim=1, dtype=torch.float64).clamp(min=1e-30)
        directions = deltas * (1 / norms).to(deltas)[:, None]
        trust = (directions @ F.normalize(own_delta, dim=0).to(deltas)).clamp(min=0)
        server.log["aggregate/trust"] = trust.mean()
        delta = own_delta.norm().to(deltas) * (F.normalize(trust, p=1, dim=0) @ directions)
        return {name: delta if name == "delta" else median(updates[name]) for name in updates}

    def check_start(self, update: dict[str, Tensor], server: Server) -> None:
        super().check_start(update, server)
        if not server.has_rows:
            raise UsageError("FLTrust trains on the server's rows.", {"data.server_fraction": 0.05})
        sends_more = update.keys() - {"delta", BUFFERS}
        if sends_more or server.as_client().start.shape != server.start.shape:
            raise UsageError(
                "FLTrust compares each update with the server's plain change of the whole model, "
                f"and under algo={self.settings.algo.title} the clients send something else. "
                "Choose another algorithm or aggregator."
            )
