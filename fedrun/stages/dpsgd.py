"""DP-SGD on each client: Abadi et al., Deep Learning with Differential Privacy, CCS 2016."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrun import PrivateStep, Server, Settings, Stage, UsageError
from fedrun.stages import accounting


@dataclass
class DPSGD(Stage):
    """Protects each example: its gradient is clipped to the norm C, and each step gets N(0, z²C²).

    Each client's ε follows from its sampling rate and its steps so far. The largest is logged.
    """

    settings: Settings
    sizes: np.ndarray
    planned_steps: Callable[..., np.ndarray]
    clip: float
    noise: float | None
    epsilon: float | None
    delta: float

    def __post_init__(self) -> None:
        if (self.noise is None) == (self.epsilon is None):
            raise UsageError("privacy=dpsgd needs one of privacy.noise and privacy.epsilon.")
        batch_size = self.settings.client.batch_size
        expected = self.sizes if batch_size == "full" else np.minimum(self.sizes, batch_size)
        self._accountant = accounting.ClientAccountant(expected / self.sizes, self.delta)
        self._z = self.noise or 0.0
        if self.epsilon:
            self._z = self._accountant.min_noise(self.epsilon, self.planned_steps())

    def private_gradient(self, step: PrivateStep) -> Tensor:
        total = step.sum_gradients(lambda norms: self.clip / norms.clamp(min=self.clip))
        return total.add_(step.noise(), alpha=self._z * self.clip) if self._z else total

    def first_server_state(self, start: Tensor) -> dict[str, Tensor]:
        return {
            "mechanism": torch.tensor([self._z, *self._accountant.sampling], dtype=torch.float64),
            "steps": torch.zeros(len(self.sizes), dtype=torch.int64),  # each client's
            "rounds": torch.tensor(0),
        }

    def record_round(self, server: Server) -> None:
        steps = server.state["steps"] = server.state["steps"].cpu()
        steps.numpy()[server.ids] += server.steps
        server.state["rounds"] += 1
        if self._z:
            server.log["privacy/epsilon"] = self._epsilon_within_budget(steps.numpy())

    def check_start(self, update: dict[str, Tensor], server: Server) -> None:
        stored, now = (
            server.state["mechanism"].cpu(),
            self.first_server_state(server.start)["mechanism"],
        )
        is_same = stored.shape == now.shape and stored.double().allclose(now, rtol=1e-6, atol=0)
        if server.state["rounds"] != server.round or not is_same:
            raise UsageError(
                f"The first {server.round} rounds did not run with this noise, batch size, "
                "partition and server.weighting under privacy=dpsgd, so no ε would hold. Drop "
                "start_from."
            )

    def describe(self, server: Server) -> dict[str, Any]:
        if not self._z:
            return {"summary": "clipping without noise, which gives no privacy"}
        steps = server.state["steps"].cpu().numpy() + self.planned_steps(server.round + 1)
        final = self._epsilon_within_budget(steps)
        summary = (
            f"noise multiplier {self._z:.4g}; ε = {final:.4g} for each example at δ = "
            f"{self.delta:g} after {self.settings.rounds:,} rounds. ε covers what clients send: "
            "not their sizes, the logged tags, fine-tuned copies, or rows that do not "
            "train on a client. It takes the rows' division among the clients as given. "
            f"{accounting.describe_preparation(self.settings)}"
        )
        return {"summary": summary, "noise": self._z, "epsilon": final, "delta": self.delta}

    def depends_on(self) -> tuple[str, ...]:
        return ("rounds", "algo") if self.epsilon else ()

    def _epsilon_within_budget(self, steps: np.ndarray) -> float:
        epsilon = self._accountant.largest_epsilon(self._z, steps)
        if self.epsilon and epsilon > self.epsilon * (1 + 1e-6):
            raise UsageError(
                f"The clients take more steps than were planned, and reach ε = {epsilon:.3g}, past "
                "privacy.epsilon. Give privacy.noise instead."
            )
        return epsilon
