"""Centred clipping: Karimireddy, He and Jaggi, Learning from History for Byzantine Robust
Optimization, ICML 2021.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedrun import Server
from fedrun.stages.robust import RobustAggregator, median


@dataclass(kw_only=True)
class CenteredClipping(RobustAggregator):
    """Starts at the last round's result v, and repeats v ← v + mean[clip(Δᵢ − v, radius)].

    Without a `radius`, each iteration takes the median of the distances ‖Δᵢ − v‖. Whatever else
    the clients send is combined by its median.
    """

    radius: float | None
    iterations: int

    server_state = ("center",)

    def combine(self, updates: dict[str, Tensor], server: Server) -> dict[str, Tensor]:
        center = server.state["center"]
        for _ in range(self.iterations):
            offsets = updates["delta"] - center
            # In float64, the norm of float32 values cannot overflow.
            distances = torch.linalg.vector_norm(offsets, dim=1, dtype=torch.float64)
            radius = self.radius or distances.sort().values[(len(distances) - 1) // 2]
            factors = torch.where(distances > radius, radius / distances, 1)
            center = center + (factors / len(factors)).to(offsets) @ offsets
        server.state["center"] = center
        return {name: center if name == "delta" else median(updates[name]) for name in updates}
