"""FedPA: Al-Shedivat et al., Federated Learning via Posterior Averaging, ICLR 2021."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedrun import Algorithm, Clients, Settings, Update, UsageError
from fedrun.algorithms.shrinkage import posterior_delta, straggler_delta


@dataclass
class FedPA(Algorithm):
    """Clients sample their local posteriors, and send Δᵢ = Σ̂ᵢ⁻¹(θ − μ̂ᵢ) in place of θ − w.

    μ̂ᵢ and Σ̂ᵢ are the samples' mean and covariance. After `burn_in_epochs`, each epoch gives one
    sample: the mean of the weights over its steps. The first `burn_in_rounds` rounds are FedAvg.
    """

    burn_in_rounds: int
    burn_in_epochs: int
    shrinkage: float

    subspace = True

    def client_update(self, clients: Clients) -> Update:
        theta = clients.start
        if clients.round <= self.burn_in_rounds:
            return {"delta": theta - clients.train(), "fedpa/sampling": 0, "fedpa/correction": 0}

        w = clients.train(self.burn_in_epochs)
        samples = w.new_empty(len(w), clients.epochs - self.burn_in_epochs, w.shape[1])
        steps = [clients.steps]
        for sample in samples.unbind(1):
            sample.copy_(clients.train(1, average=True))
            steps.append(clients.steps)
        if clients.may_stop_early:
            is_taken = torch.cat(steps, 1).diff() > 0
            delta = straggler_delta(theta, samples, is_taken, self.shrinkage)
        else:
            delta = posterior_delta(theta, samples, self.shrinkage)
        beyond_fedavg = clients.weights.sub_(theta).add_(delta)
        return {"delta": delta, "fedpa/sampling": 1, "fedpa/correction": beyond_fedavg.norm(dim=1)}

    def memory_needed(self, settings: Settings, start: Tensor, cohort: int) -> dict[str, float]:
        if settings.rounds <= self.burn_in_rounds:
            return {}
        samples = settings.client.epochs - self.burn_in_epochs
        return {f"a client's {samples:,} samples (see client.epochs)": samples * start.nbytes}

    def check(self, settings: Settings) -> list[str]:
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
