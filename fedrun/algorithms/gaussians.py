"""Multiply the clients' Gaussians, and draw from the product, in blocks of the model's weights.

A block's curvatures have a client axis in `solve`, and are the clients' mean in `draw`. A direction
with neither curvature nor damping is left alone: it gets no correction, and no noise.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor

from fedrun import Clients, Layout

_MAX_ITERATIONS = 500
_TOLERANCE = 1e-8


def measure(clients: Clients, form: str) -> dict[str, Tensor]:
    """Return the clients' curvatures in this form, under the names that `blocks` understands."""
    if form == "full":
        order = _all_positions(clients.layout, clients.start.device)
        return {"full": clients.gauss_newton()[:, order][:, :, order]}
    if form == "diagonal":
        return {f"diagonal:{name}": d for name, d in clients.gauss_newton_diagonals().items()}
    curvatures: dict[str, Tensor] = {}
    for name, (a, b) in clients.kronecker_factors().items():
        curvatures |= {f"A:{name}": a, f"B:{name}": b}
    return curvatures


@dataclass
class Full:
    """The precision is H + λI."""

    positions: Tensor  # of the block's weights among the flat weights
    h: Tensor
    damping: float

    def solve(self, shares: Tensor, means: Tensor) -> Tensor:
        """Return (ΣqᵢPᵢ)⁻¹ΣqᵢPᵢμᵢ, for the shares qᵢ and for means μᵢ with Σqᵢμᵢ = 0."""
        values, vectors = _eigen(torch.tensordot(shares, self.h, 1), self.damping)
        total = shares @ (self.h @ means[:, :, None]).squeeze(2)
        return vectors @ (_invert(values + self.damping) * (total @ vectors))

    def draw(self, noise: Tensor) -> Tensor:
        """Turn standard normal noise, [draws, ...], into draws with the inverse precision."""
        values, vectors = _eigen(self.h, self.damping)
        return (noise @ vectors) * _invert(values + self.damping).sqrt() @ vectors.T


@dataclass
class Diagonal:
    """The precision is diag(H) + λI. See `Full` for the methods."""

    positions: Tensor
    h: Tensor
    damping: float

    def solve(self, shares: Tensor, means: Tensor) -> Tensor:
        precision = torch.tensordot(shares, self.h.double(), 1) + self.damping
        return torch.tensordot(shares, self.h * means, 1) * _invert(precision)

    def draw(self, noise: Tensor) -> Tensor:
        return noise * _invert(self.h + self.damping).sqrt()


@dataclass
class Kronecker:
    """The precision of a layer's matrix M = [W, b] is B ⊗ A, damped. See `Full` for the methods."""

    positions: Tensor
    a: Tensor
    b: Tensor
    damping: float

    def solve(self, shares: Tensor, means: Tensor) -> Tensor:
        """Solve ΣqᵢBᵢMAᵢ = ΣqᵢBᵢMᵢAᵢ, with √λ·I added to each factor as in FedLPA."""
        root = self.damping**0.5
        a, b = (
            x.double() + root * torch.eye(x.shape[1], device=x.device) for x in (self.a, self.b)
        )
        b *= shares[:, None, None]
        # The product of the mean factors is close to the sum, so its inverse is the preconditioner.
        inverses = []
        for factor in (self.a, self.b):
            values, vectors = _eigen(torch.tensordot(shares.to(factor), factor, 1), self.damping)
            inverses.append(vectors * _invert(values + root) @ vectors.T)

        def as_operator(left: Tensor, right: Tensor) -> LinearOperator:
            def multiply(flat: np.ndarray) -> np.ndarray:
                matrix = torch.from_numpy(flat).to(means).view(self.positions.shape)
                return (left @ matrix @ right).sum(0).flatten().cpu().numpy()

            return LinearOperator((self.positions.numel(),) * 2, multiply, dtype=float)

        total = (b @ means @ a).sum(0).flatten().cpu().numpy()
        system, inverse = as_operator(b, a), as_operator(inverses[1][None], inverses[0][None])
        # Without damping, the system may be solvable only up to the factors' rounding errors.
        tolerance = max(_TOLERANCE, 0 if self.damping else 100 * torch.finfo(self.a.dtype).eps)
        solution, _ = cg(system, total, rtol=tolerance, maxiter=_MAX_ITERATIONS, M=inverse)
        return torch.from_numpy(solution).to(means).view(self.positions.shape)

    def draw(self, noise: Tensor) -> Tensor:
        """Use B ⊗ A + λI. With √λ on each factor, a small B would make the draws far too narrow."""
        a_values, a_vectors = _eigen(self.a, self.damping)
        b_values, b_vectors = _eigen(self.b, self.damping)
        std = _invert(b_values[:, None] * a_values + self.damping).sqrt()
        return b_vectors @ (b_vectors.T @ noise @ a_vectors * std) @ a_vectors.T


def blocks(
    named: dict[str, Tensor], layout: Layout, damping: float
) -> Iterator[Full | Diagonal | Kronecker]:
    """Yield a block for each of `measure`'s curvatures in `named`."""
    for key, value in sorted(named.items()):
        form, _, name = key.partition(":")
        if form == "full":
            yield Full(_all_positions(layout, value.device), value, damping)
        elif form == "diagonal":
            yield Diagonal(_layer_positions(layout, name, value), value, damping)
        elif form == "A":
            yield Kronecker(
                _layer_positions(layout, name, value), value, named[f"B:{name}"], damping
            )


def _all_positions(layout: Layout, device: torch.device) -> Tensor:
    """Return each weight's position in the flat vector, in the order of `parameters_to_vector`.

    That order does not depend on the layers' memory format, so a stored matrix stays valid.
    """
    views = layout.views(torch.arange(layout.size, device=device))
    return torch.cat([view.flatten() for view in views.values()])


def _layer_positions(layout: Layout, name: str, curvature: Tensor) -> Tensor:
    """Return the positions of a layer's W, or of [W, b] if the curvature has a column for b."""
    views = layout.views(torch.arange(layout.size, device=curvature.device))
    weight = views[name].flatten(1)
    if weight.shape[1] == curvature.shape[-1]:
        return weight
    return torch.cat([weight, views[f"{name.removesuffix('weight')}bias"][:, None]], 1)


def _eigen(matrix: Tensor, damping: float) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues, in ascending order and none below 0, and the eigenvectors."""
    values, vectors = torch.linalg.eigh(matrix.double())
    if damping:
        return values.clamp(min=0), vectors
    # An eigenvalue that is only a rounding error must not be inverted. Such eigenvalues are counted
    # with the diagonal scaled to 1, so that one large feature does not hide the others.
    scale = _invert(matrix.double().diagonal()).sqrt()
    scaled = torch.linalg.eigvalsh(matrix * scale * scale[:, None])
    rounding = 1e-12 if matrix.dtype == torch.float64 else 1e-6
    return values.clamp(min=0).where(scaled > rounding * scaled[-1], 0), vectors


def _invert(values: Tensor) -> Tensor:
    return values.reciprocal().where(values > 0, 0)
