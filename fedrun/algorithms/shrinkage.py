"""FedPA's delta from a client's samples, under the shrinkage estimate of their covariance."""

import torch
from torch import Tensor


def posterior_delta(
    theta: Tensor, samples: Tensor, rho: float, scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return Σ̂⁻¹(θ − x̄) and ρ·λmax(CCᵀ) by client. `samples`, [clients, ℓ, d], become C.

    x̄ is the samples' mean, and S their covariance times `scale`, [clients, 1]. C holds the centred
    samples, scaled to match. Σ̂ = ρ_ℓ I + (1 − ρ_ℓ)S, with the shrinkage ρ_ℓ = 1/(1 + (ℓ−1)ρ). For
    r = θ − x̄, Woodbury's identity gives (1 + (ℓ−1)ρ)[r − ρCᵀ(I + ρCCᵀ)⁻¹Cr], in O(ℓ²d) time.
    """
    count = samples.shape[1]
    mean = samples.mean(1, keepdim=True)
    r = theta - mean
    if count == 1 or rho == 0:
        return r.squeeze(1), r.new_zeros(len(r))
    c = samples.sub_(mean)
    if scale is not None:
        c.mul_(scale.sqrt()[:, :, None])
    gram = rho * (c @ c.mT).double()
    system = torch.eye(count, device=c.device) + gram
    # solve_ex does not wait for the device, and lets a diverged client's NaN through.
    solution = torch.linalg.solve_ex(system, (r @ c.mT).double().mT).result
    gain = 1 + (count - 1) * rho
    delta = r.baddbmm_(solution.mT.to(c.dtype), c, beta=gain, alpha=-gain * rho).squeeze(1)
    return delta, _largest_eigenvalue(gram)


def straggler_delta(
    theta: Tensor, samples: Tensor, is_taken: Tensor, rho: float, scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return `posterior_delta`, using only the samples where `is_taken` [clients, ℓ] is true."""
    # A client that stopped before its first sample has its last weights w there, and sends θ − w.
    is_taken[:, 0] = True
    count = is_taken.sum(1, keepdim=True).to(samples.dtype)
    mean = is_taken[:, None].to(samples.dtype) @ samples / count[:, None]
    # Missing samples become the mean. That changes only the factor 1 + (ℓ−1)ρ, corrected below.
    torch.where(is_taken[:, :, None], samples, mean, out=samples)
    delta, strength = posterior_delta(theta, samples, rho, scale)
    return delta * (1 + (count - 1) * rho) / (1 + (samples.shape[1] - 1) * rho), strength


def _largest_eigenvalue(grams: Tensor) -> Tensor:
    """Return the largest eigenvalue of each matrix, by the power method.

    `torch.linalg.eigvalsh` would make the host wait for a GPU, and raise on a diverged client.
    """

    def with_unit_trace(matrices: Tensor) -> Tensor:
        return matrices / matrices.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-300)[:, None, None]

    power = with_unit_trace(grams)
    for _ in range(4):  # A higher power at once could underflow.
        power = with_unit_trace(power.matrix_power(16))
    return (grams * power).sum((1, 2))
