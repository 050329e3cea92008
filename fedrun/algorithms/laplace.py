"""The product of the clients' Laplace approximations. Its Kronecker form is FedLPA's (Liu et al.,
One-shot Federated Learning with Layer-Wise Posterior Aggregation, NeurIPS 2024).
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedrun import Algorithm, Clients, Server, Settings, Setup, Update, UsageError
from fedrun.algorithms import gaussians
from fedrun.algorithms.laplace_setup import check_run, choose_forms, count_bytes


@dataclass
class Laplace(Algorithm):
    """Each client sends its weights μᵢ and the curvature Hᵢ of its mean loss there.

    The global posterior is the product of these Gaussians. With nᵢ rows on client i and the damping
    λ, its precision is P = Σnᵢ(Hᵢ + λI), and its mean is P⁻¹Σnᵢ(Hᵢ + λI)μᵢ.
    """

    curvature: str
    damping: float

    gathers_updates = True
    linearizes_draws = True

    def set_up(self, setup: Setup) -> list[str]:
        self._layout, self._forms = setup.layout, choose_forms(self.curvature, setup.layout)
        return check_run(setup, self._forms)

    def client_update(self, clients: Clients) -> Update:
        delta = clients.start - clients.train()
        form = self._forms.first if clients.round == 1 else self._forms.later
        curvatures = gaussians.measure(clients, form)
        if not curvatures:
            problem = "This model trains no dense or convolutional layer to measure."
            raise UsageError(problem, {"algo.curvature": "full"})
        return {"delta": delta, "rows": clients.sizes.flatten(), **curvatures}

    def server_gradient(self, mean: dict[str, Tensor], server: Server) -> Tensor:
        if not all(value.isfinite().all() for value in mean.values()):
            return mean["delta"] * torch.nan  # A client has diverged, and so has the run.
        # The product corrects FedAvg's mean. Weights that are in no block keep that mean.
        delta, shares = mean["delta"].clone(), server.shares.double()
        deviations = (server.updates["delta"] - delta).double()
        for block in gaussians.blocks(server.updates, self._layout, self.damping):
            delta[block.positions] += block.solve(shares, deviations[:, block.positions]).to(delta)
        server.state = {name: mean[name] for name in mean if name != "delta"}
        server.state["rows"] = server.updates["rows"].sum()
        return delta

    def posterior_draws(
        self, weights: Tensor, state: dict[str, Tensor], count: int, rng: np.random.Generator
    ) -> Tensor | None:
        if not state:
            return None
        draws = weights.repeat(count, 1)
        for block in gaussians.blocks(state, self._layout, self.damping):
            noise = torch.from_numpy(rng.normal(size=(count, *block.positions.shape)))
            steps = block.draw(noise.to(weights.device)) / state["rows"].sqrt()
            draws[:, block.positions] += steps.to(draws)
        return draws

    def memory_needed(self, settings: Settings, start: Tensor, cohort: int) -> dict[str, float]:
        what = f"the curvatures of {cohort:,} clients (see algo.curvature)"
        return {what: cohort * count_bytes(self._forms.first, self._layout)}
