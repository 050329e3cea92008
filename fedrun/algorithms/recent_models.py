"""What stands in for a posterior in a method whose server keeps no covariance."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedrun import Algorithm, Server, Settings, Setup


@dataclass
class KeepsRecentModels(Algorithm):
    """Gives the global models of the last `eval.samples` rounds after the burn-in as its draws.

    They differ by the noise of cohorts, batches and sampling, and by the progress of training. So
    their mean prediction is that of an ensemble, and their spread is no posterior's.
    """

    burn_in_rounds: int

    _count = 0

    def set_up(self, setup: Setup) -> None:
        self._count = setup.settings.eval.samples

    def server_gradient(self, mean: dict[str, Tensor], server: Server) -> Tensor:
        # θ from before this round is kept. `posterior_draws` is given the newest θ.
        earlier = [server.start, *_pop_models(server.state)]
        if self._count > 1 and server.round > self.burn_in_rounds + 1:
            server.state |= {f"model {age}": w for age, w in enumerate(earlier[: self._count - 1])}
        return mean["delta"]

    def posterior_draws(
        self, weights: Tensor, state: dict[str, Tensor], count: int, rng: np.random.Generator
    ) -> Tensor | None:
        earlier = _pop_models(dict(state))
        return torch.stack([weights, *earlier][:count]) if earlier else None

    def memory_needed(self, settings: Settings, start: Tensor, cohort: int) -> dict[str, float]:
        return {"the last rounds' models (see eval.samples)": 2 * self._count * start.nbytes}


def _pop_models(state: dict[str, Tensor]) -> list[Tensor]:
    """Remove the kept models from the server's state, and return them with the newest first."""
    count = sum(name.startswith("model ") for name in state)
    return [state.pop(f"model {age}") for age in range(count)]
