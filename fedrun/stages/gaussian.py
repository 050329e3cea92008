"""User-level central differential privacy: McMahan et al., Learning Differentially Private
Recurrent Language Models, ICLR 2018; with the adaptive clipping of Andrew et al., NeurIPS 2021.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrun import Sender, Server, Settings, Stage, UsageError
from fedrun.contracts.stage import BUFFERS
from fedrun.stages import accounting

_CLIP_LEARNING_RATE = 0.2  # how fast an adaptive clipping norm changes


@dataclass
class Gaussian(Stage):
    """Clips each delta to the norm C, and adds Gaussian noise to the sum of the deltas.

    The noise is N(0, (zC)²), where z is the noise multiplier. The noisy sum is divided by the
    expected cohort size. With `adaptive`, C follows the median norm of the deltas.
    """

    settings: Settings
    sizes: np.ndarray
    clip: float
    noise: float | None
    epsilon: float | None
    delta: float
    adaptive: bool
    accountant: str

    hides_cohort = True
    acts_on_empty_rounds = True

    def depends_on(self) -> tuple[str, ...]:
        return ("rounds",) if self.epsilon else ()

    def __post_init__(self) -> None:
        if (self.noise is None) == (self.epsilon is None):
            raise UsageError("privacy=gaussian needs one of privacy.noise and privacy.epsilon.")
        clients = len(self.sizes)
        self._cohort = self.settings.cohort_size(clients)
        self._sampling = self._cohort / clients
        self._z = self.noise or 0.0
        if self.epsilon:
            rounds = max(self.settings.rounds, 1)
            self._z = accounting.min_noise(
                self.epsilon, self.delta, self._sampling, rounds, self.accountant
            )
        self._cost = accounting.renyi_cost(self._sampling, self._z)
        self._count_noise = self._cohort / 20 if self._z else 0.0  # σ for the sum of the votes

    def check(self, settings: Settings) -> list[str]:
        is_poisson = settings.participation.traits.samples_independently
        if not is_poisson or settings.server.weighting != "uniform":
            raise UsageError(
                "The ε of privacy=gaussian holds for clients that join by their own coins and "
                "count alike. It needs participation=poisson and server.weighting=uniform."
            )
        if self.adaptive and self._z and self._z >= 2 * self._count_noise:
            raise UsageError(
                f"privacy.adaptive needs a noise below a tenth of the cohort, and it is "
                f"{self._z:.3g}. Raise cohort to {math.floor(10 * self._z) + 1} or more."
            )
        warnings = []
        if not self._z:
            warnings.append("privacy.noise=0 only clips, and gives no privacy.")
        if self.delta * len(self.sizes) >= 1:
            warnings.append(
                f"privacy.delta={self.delta:g} is weak for {len(self.sizes):,} clients. Keep it "
                "below one over their number."
            )
        if settings.stop.patience or settings.stop.target is not None:
            warnings.append(
                "The round in which the run stops depends on scores that ε does not cover."
            )
        return warnings

    def check_start(self, update: dict[str, Tensor], server: Server) -> None:
        self._check_only_delta(update)
        if BUFFERS in update and update[BUFFERS].any():
            raise UsageError(
                "The model's buffers, such as BatchNorm's statistics, would reach the server "
                "without noise. Use a model with GroupNorm or LayerNorm, or algo=fedbn."
            )
        if server.state["rounds"] != server.round:
            raise UsageError(
                f"The first {server.round} rounds were not accounted for on these clients, so no ε "
                "would hold. Branch from a private run with the same partition, or drop start_from."
            )
        if self.accountant == "pld" and server.state["phases"][:, 2].sum() != server.round:
            raise UsageError(
                f"The first {server.round} rounds were accounted for by Rényi divergences alone.",
                {"privacy.accountant": "rdp"},
            )
        if self.epsilon and (final := self._final_epsilon(server)) > self.epsilon * (1 + 1e-6):
            raise UsageError(
                f"With what the first {server.round} rounds spent, the run would end at "
                f"ε = {final:.3g}, past privacy.epsilon. Give privacy.noise instead."
            )

    def describe(self, server: Server) -> dict[str, Any]:
        if not self._z:
            return {"summary": "clipping without noise"}
        final = self._final_epsilon(server)
        summary = (
            f"noise multiplier {self._z:.4g}; ε = {final:.4g} at δ = {self.delta:g} after "
            f"{self.settings.rounds:,} rounds, with Poisson sampling at {self._sampling:.3g} and "
            "uniform weights. ε covers the global weights alone: not the logged tags, clients' own "
            "models and scores, or the choice of best.pt. "
            f"{accounting.describe_preparation(self.settings)}"
        )
        return {"summary": summary, "noise": self._z, "epsilon": final, "delta": self.delta}

    def first_server_state(self, start: Tensor) -> dict[str, Tensor]:
        return {
            "cost": start.new_zeros(len(self._cost), dtype=torch.float64),  # Rényi divergences
            "rounds": torch.tensor(0, device=start.device),
            "phases": start.new_zeros(0, 3, dtype=torch.float64),  # one `Phase` per row
            "log_growth": start.new_zeros((), dtype=torch.float64),  # log(C / `clip`)
        }

    def send(self, update: dict[str, Tensor], client: Sender) -> dict[str, Tensor]:
        self._check_only_delta(update)
        clip = self._clip_norm(client.server_state)
        # In float64, the norm of float32 values neither overflows nor loses digits.
        length = torch.linalg.vector_norm(update["delta"], dtype=torch.float64).item()
        if not math.isfinite(length):
            update["delta"].zero_()
        elif length > clip:
            update["delta"].div_(length / clip)
        if BUFFERS in update:  # Buffers get no noise, so their changes must not be sent.
            update[BUFFERS].zero_()
        # The vote says whether the delta was within C. As ±½, it moves the sum by at most ½.
        vote = update["delta"].new_tensor(0.5 if length <= clip else -0.5)
        return update | ({"vote": vote} if self.adaptive else {"privacy/clipped": 0.5 - vote})

    def adjust(self, mean: dict[str, Tensor], server: Server) -> dict[str, Tensor]:
        state, z = server.state, self._z
        clip = server.log["privacy/clip"] = self._clip_norm(state)
        if self.adaptive:
            votes = server.cohort * float(mean.get("vote", 0))
            excess = (votes + self._count_noise * server.rng.normal()) / self._cohort
            state["log_growth"] -= _CLIP_LEARNING_RATE * excess
            server.log["privacy/clipped"] = 0.5 - excess
            mean |= {"vote": mean["delta"].new_tensor(excess)}
            if z:  # The votes spend some of ε, so the deltas need more noise.
                z = (z**-2 - (2 * self._count_noise) ** -2) ** -0.5
        if math.isfinite(spent := self._epsilon_after(state, 1)):
            server.log["privacy/epsilon"] = spent
        state["cost"] += torch.tensor(self._cost).to(state["cost"])
        state["phases"] = state["phases"].new_tensor(self._phases_after(state, 1))
        state["rounds"] += 1
        noise = server.noise().mul_(z * clip / self._cohort)
        return mean | {"delta": noise.add_(mean["delta"], alpha=server.cohort / self._cohort)}

    def _clip_norm(self, state: dict[str, Tensor]) -> float:
        return self.clip * math.exp(state["log_growth"])

    def _final_epsilon(self, server: Server) -> float:
        return self._epsilon_after(server.state, self.settings.rounds - server.round)

    def _epsilon_after(self, state: dict[str, Tensor], rounds: int) -> float:
        """Return the total ε that will have been spent after `rounds` more rounds."""
        if self.accountant == "pld":
            return accounting.pld_epsilon(self._phases_after(state, rounds), self.delta)
        cost = state["cost"].cpu().numpy() + (rounds * self._cost if rounds else 0)
        return accounting.renyi_epsilon(cost, self.delta)

    def _phases_after(self, state: dict[str, Tensor], rounds: int) -> list[accounting.Phase]:
        """Return the phases after `rounds` more rounds. Changing sampling or noise adds a phase."""
        phases = [accounting.Phase(q, z, int(count)) for q, z, count in state["phases"].tolist()]
        if phases and phases[-1][:2] == (self._sampling, self._z):
            rounds += phases.pop().rounds
        return [*phases, accounting.Phase(self._sampling, self._z, rounds)]

    def _check_only_delta(self, update: dict[str, Tensor]) -> None:
        if others := sorted(update.keys() - {"delta", BUFFERS}):
            raise UsageError(
                f"Clients send {' and '.join(others)} beside their delta under "
                f"algo={self.settings.algo.title}, which would reach the server without noise. "
                "With privacy, choose an algorithm that sends only a delta."
            )
