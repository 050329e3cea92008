"""FedPA: Al-Shedivat et al., Federated Learning via Posterior Averaging, ICLR 2021."""

from dataclasses import dataclass, field

from torch import Tensor

from fedrun import Clients, Settings, Update, UsageError
from fedrun.algorithms.recent_models import KeepsRecentModels
from fedrun.algorithms.samplers import draw_samples
from fedrun.algorithms.shrinkage import posterior_delta, straggler_delta

_TAGS = ("fedpa/sampling", "fedpa/correction", "fedpa/strength")


@dataclass
class FedPA(KeepsRecentModels):
    """Clients sample their local posteriors, and send Δᵢ = Σ̂ᵢ⁻¹(θ − μ̂ᵢ) in place of θ − w.

    μ̂ᵢ and Σ̂ᵢ are the samples' mean and covariance. After `burn_in_epochs`, each epoch gives one
    sample. The first `burn_in_rounds` rounds are FedAvg.
    """

    burn_in_epochs: int
    shrinkage: float
    sampler: str = field(default="iasg", kw_only=True)

    @property
    def subspace(self) -> bool:  # type: ignore[override]
        return self.sampler == "iasg"  # SGLD's noise moves every weight.

    def client_update(self, clients: Clients) -> Update:
        theta = clients.start
        if clients.round <= self.burn_in_rounds:
            return {"delta": theta - clients.train()} | dict.fromkeys(_TAGS, 0)

        samples, is_taken = draw_samples(clients, self.sampler, self.burn_in_epochs)
        # SGLD's covariance shrinks with the client's size, and the server's mean counts that again.
        scale = clients.sizes if self.sampler == "sgld" else None
        if clients.may_stop_early:
            delta, strength = straggler_delta(theta, samples, is_taken, self.shrinkage, scale)
        else:
            delta, strength = posterior_delta(theta, samples, self.shrinkage, scale)
        correction = clients.weights.sub_(theta).add_(delta).norm(dim=1)
        tags: Update = {"fedpa/correction": correction, "fedpa/strength": strength}
        return {"delta": delta, "fedpa/sampling": 1, **tags}

    def memory_needed(self, settings: Settings, start: Tensor, cohort: int) -> dict[str, float]:
        if settings.rounds <= self.burn_in_rounds:
            return {}
        samples = settings.client.epochs - self.burn_in_epochs
        needed = {f"a client's {samples:,} samples (see client.epochs)": samples * start.nbytes}
        return super().memory_needed(settings, start, cohort) | needed

    def check(self, settings: Settings) -> list[str]:
        if self.sampler == "sgld" and settings.client.optimizer != "sgd":
            raise UsageError("SGLD takes plain gradient steps.", {"client.optimizer": "sgd"})
        samples = settings.client.epochs - self.burn_in_epochs
        if samples < 1:
            raise UsageError(
                f"client.epochs={settings.client.epochs} leaves FedPA no sample after "
                f"algo.burn_in_epochs={self.burn_in_epochs}. Raise the first or lower the second."
            )
        gain = 1 + (samples - 1) * self.shrinkage
        if gain > 2 and gain * settings.server.lr > 2 and settings.server.optimizer == "sgd":
            return [
                f"With {samples} samples and algo.shrinkage={self.shrinkage:g}, a delta can be "
                f"{gain:.3g} times FedAvg's. If the run is unstable, lower server.lr."
            ]
        return []
