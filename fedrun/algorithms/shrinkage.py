"""FedPA's delta from a client's samples, under the shrinkage estimate of their covariance."""

import torch
from torch import Tensor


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
