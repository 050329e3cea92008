"""FedPA: Al-Shedivat et al., Federated Learning via Posterior Averaging, ICLR 2021."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedrun import Algorithm, Clients, Settings, Update, UsageError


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


def posterior_delta(theta: Tensor, samples: Tensor, rho: float) -> Tensor:
    """Return Σ̂⁻¹(θ − x̄) per client. `samples` is [clients, ℓ, d], and is centred in place.

    x̄ and S are the samples' mean and covariance, and Σ̂ = ρ_ℓ I + (1 − ρ_ℓ)S with the shrinkage
    ρ_ℓ = 1/(1 + (ℓ−1)ρ). For the centred samples C and r = θ − x̄, Woodbury's identity gives
    (1 + (ℓ−1)ρ)[r − ρCᵀ(I + ρCCᵀ)⁻¹Cr], in O(ℓ²d) time.
    """
    count = samples.shape[1]
    mean = samples.mean(1, keepdim=True)
    r = theta - mean
    if count == 1 or rho == 0:
        return r.squeeze(1)
    c = samples.sub_(mean)
    system = torch.eye(count, device=c.device) + rho * (c @ c.mT).double()
    # solve_ex does not wait for the device, and lets a diverged client's NaN through.
    solution = torch.linalg.solve_ex(system, (r @ c.mT).double().mT).result
    gain = 1 + (count - 1) * rho
    return r.baddbmm_(solution.mT.to(c.dtype), c, beta=gain, alpha=-gain * rho).squeeze(1)


def straggler_delta(theta: Tensor, samples: Tensor, is_taken: Tensor, rho: float) -> Tensor:
    """Return `posterior_delta`, using only the samples where `is_taken` [clients, ℓ] is true."""
    # A client that stopped before its first sample has its last weights w there, and sends θ − w.
    is_taken[:, 0] = True
    count = is_taken.sum(1, keepdim=True).to(samples.dtype)
    mean = is_taken[:, None].to(samples.dtype) @ samples / count[:, None]
    # Missing samples become the mean. That changes only the factor 1 + (ℓ−1)ρ, corrected below.
    torch.where(is_taken[:, :, None], samples, mean, out=samples)
    delta = posterior_delta(theta, samples, rho)
    return delta * (1 + (count - 1) * rho) / (1 + (samples.shape[1] - 1) * rho)
