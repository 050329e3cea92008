"""Log the quantities in the proof of FL-NTK, for the two-layer ReLU network.

docs/ntk.md defines the symbols. Local steps are full-batch, so the global weights determine them.
The observer repeats these steps in float64, and so cannot affect training.
"""

import math
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from fedrun.analysis.ntk.assumptions import HINT, load_examples
from fedrun.analysis.ntk.summary import describe_forecast, plot_spectra
from fedrun.analysis.observer import Observer
from fedrun.data.examples import evenly_spaced
from fedrun.engine.setup.experiment import Experiment
from fedrun.engine.state import State
from fedrun.errors import UsageError
from fedrun.support.tags import History, Metrics

_MAX_TEST_ROWS = 2000
_DELTA = 0.01  # the theorem's probability of failure


class TheoremObserver(Observer):
    """Compare the training error with the theorem's bound, and log the terms of its proof."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__()
        settings, data = experiment.settings, experiment.data
        initial: Any = experiment.network.module
        self.x, self.y = load_examples(settings, data)
        self._test = None
        if test := data.held_out.get("test"):
            rows = test.take(evenly_spaced(len(test), min(len(test), _MAX_TEST_ROWS)))
            self._test = torch.tensor(rows.x).flatten(1).double(), torch.tensor(rows.y[:, 0])
        self.client_rows = [slice(*data.offsets[c : c + 2]) for c in range(len(data.sizes))]
        self.u0 = initial.u.detach().double().clone()  # the m hidden neurons' initial weights
        self.a = initial.a[0].detach().double().clone()  # their fixed output signs
        self.k = settings.client.epochs
        self.eta = settings.client.lr
        self.eta_g = settings.server.lr
        self.inner = self.x @ self.x.T
        self.z0 = self.x @ self.u0.T  # the initial preactivations, [n, m]
        self.h0 = self.kernel(self.z0 >= 0, self.z0 >= 0)
        cosines = self.inner.clamp(-1, 1).fill_diagonal_(1)  # The rows have norm 1.
        self.h_inf = cosines * (math.pi - cosines.arccos()) / (2 * math.pi)  # H at infinite width
        self.spectrum = torch.linalg.eigvalsh(self.h0)
        self.lam, largest = self.spectrum[0].item(), self.spectrum[-1].item()
        if self.lam < 1e-10 * largest:
            raise UsageError(f"H(0) is singular (λ = 0). Raise model.width. {HINT}")

        n, clients = len(self.y), len(self.client_rows)
        self.kappa = largest / self.lam
        self.rate = 1 - self.eta * self.eta_g * self.lam * self.k / (2 * clients)
        self.generalization = math.sqrt(2 * self.y @ torch.linalg.solve(self.h_inf, self.y) / n)
        self.r0 = self.y - self.outputs(self.z0)  # the initial residuals
        self._forecast_step = self._forecast_matrix()
        self._forecasts = [self.r0]
        self.header = {
            "kernel": f"λ = {self.lam:.4g}, κ = {self.kappa:.4g}; predicted rate {self.rate:.6f} "
            f"per round; generalisation term {self.generalization:.3g}",
            "theorem": f"needs a width of order {(n / self.lam) ** 4 * math.log(n / _DELTA):.1e} "
            f"(in use: {len(self.a):,}) and a step of order "
            f"{self.lam / (self.kappa * self.k * n**2):.1e} (in use: {self.eta:g})",
        }
        self.charts["FL-NTK"] = {
            "error, bound and forecast": ["ntk/(error|bound|forecast)"],
            "local and global error": ["ntk/(local_)?error"],
            "C1 to C4": ["ntk/c[1-4]"],
            **{f"C{n} and its bound": [f"ntk/c{n}(_bound)?"] for n in range(1, 5)},
            "Δu and v₂": ["ntk/(delta_u|v2)"],
            "test error and generalisation term": ["ntk/(test_error|generalization)"],
            "kernel drift and its bound": ["ntk/(kernel_drift|asymmetry|kernel_drift_bound)"],
            "H⊥ and its bound": ["ntk/perp(_bound)?"],
            "movement": ["ntk/(movement|radius|movement_scale)"],
        }

    def outputs(self, z: Tensor) -> Tensor:
        return z.relu() @ self.a / math.sqrt(len(self.a))

    def kernel(self, on_i: Tensor, on_j: Tensor) -> Tensor:
        """Return H for two [n, m] masks of active neurons. float32 is exact for counting them."""
        return self.inner * (on_i.float() @ on_j.float().T) / len(self.a)

    def measure(self, before: State, after: State, history: History) -> Metrics:
        round, u = after.round, self._neurons(after)
        z = self.x @ u.T
        while len(self._forecasts) <= round:
            self._forecasts.append(self._forecast_step @ self._forecasts[-1])
        metrics = {
            "error": (self.y - self.outputs(z)).square().sum(),
            "bound": self.r0.square().sum() * torch.tensor(self.rate, dtype=torch.float64) ** round,
            "forecast": self._forecasts[round].square().sum(),
            "lambda_min": self.lam,
            "kappa": self.kappa,
            "generalization": self.generalization,
            "movement": self._movement(u),
            "movement_scale": self.r0.norm() / (self.lam * math.sqrt(len(self.a))),
            "flipped": ((z >= 0) != (self.z0 >= 0)).double().mean(),
        }
        if self._test:
            x, y = self._test
            metrics["test_error"] = (y - self.outputs(x @ u.T)).abs().clamp(max=1).mean()
        if round > 0:
            radius = max(history[-1].get("ntk/radius", 0.0), self._movement(u))
            metrics |= self._round_terms(self._neurons(before), z, radius)
            metrics["delta_u"] = (u - self._neurons(before)).norm(dim=1).max() / self.eta_g
        return {f"ntk/{name}": float(value) for name, value in metrics.items()}

    def _neurons(self, state: State) -> Tensor:
        return state.model_weights.cpu().double().view_as(self.u0)

    def _round_terms(self, u: Tensor, z_next: Tensor, radius: float) -> dict[str, Any]:
        """Return the proof's terms for the round from weights `u` to preactivations `z_next`."""
        z = self.x @ u.T
        errors, patterns, moved = self._local_steps(u)
        radius = max(radius, moved)
        may_flip = self.z0.abs() <= radius  # the neurons outside Qᵢ
        on = z >= 0
        r = self.y - self.outputs(z)
        s = 2 * self.eta * self.eta_g / len(self.client_rows)
        c1 = c2 = drift = asymmetry = perp = 0.0
        for e, local_on in zip(errors, patterns, strict=False):  # k = 0 … K−1
            h, h_perp = self.kernel(on, local_on), self.kernel(on & may_flip, local_on)
            c1 -= s * (r @ h @ e).item()
            c2 += s * (r @ h_perp @ e).item()
            drift = max(drift, (h - self.h0).norm().item())
            asymmetry = max(asymmetry, (h - h.T).norm().item())
            perp = max(perp, h_perp.norm().item())
        v2 = self.outputs(z_next * may_flip) - self.outputs(z * may_flip)
        local = errors[1:].square().sum(1)
        return {
            "c1": c1,
            "c2": c2,
            "c3": -2 * r @ v2,
            "c4": (self.outputs(z_next) - self.outputs(z)).square().sum(),
            **self._bounds(radius, r.square().sum().item()),
            "v2": v2.norm(),
            "radius": radius,
            "kernel_drift": drift,
            "kernel_drift_bound": 2 * len(self.y) * radius,
            "asymmetry": asymmetry,
            "perp": perp,
            "perp_bound": 4 * len(self.y) * radius,
            "local_error": local[-1],
            "local_ratio": local.max() / r.square().sum(),
        }

    def _bounds(self, radius: float, error: float) -> dict[str, float]:
        """Return the proof's upper bounds on C₁ to C₄, given R and ‖r(t)‖²."""
        n, k, eta, lam = len(self.y), self.k, self.eta, self.lam
        s = 2 * eta * self.eta_g / len(self.client_rows)
        growth = 1 + 2 * eta * n * k  # the most by which a local error exceeds the global one
        flips = n * radius * k * growth
        factors = {
            "c1_bound": s * (-k * lam + 4 * flips + 2 * eta * self.kappa * lam * k**2 * n),
            "c2_bound": 8 * s * flips,
            "c3_bound": 8 * s * flips,
            "c4_bound": (s * n * k * growth) ** 2,
        }
        return {name: factor * error for name, factor in factors.items()}

    def _local_steps(self, u: Tensor) -> tuple[Tensor, Tensor, float]:
        """Return the residuals eᵏ (k ≤ K), the active neurons (k < K) and the largest movement."""
        errors = torch.empty(self.k + 1, len(self.y), dtype=torch.float64)
        patterns = torch.empty(self.k, *self.z0.shape, dtype=torch.bool)
        step = self.eta * self.a[:, None] / math.sqrt(len(self.a))
        moved = 0.0
        for rows in self.client_rows:
            x, w = self.x[rows], u.clone()
            for k in range(self.k + 1):
                z = x @ w.T
                errors[k, rows] = self.y[rows] - self.outputs(z)
                if k < self.k:
                    patterns[k, rows] = z >= 0
                    w.addcmul_(step, patterns[k, rows].double().T @ (errors[k, rows, None] * x))
                    moved = max(moved, self._movement(w))
        return errors, patterns, moved

    def _movement(self, u: Tensor) -> float:
        return float((u - self.u0).norm(dim=1).max())

    def _forecast_matrix(self) -> Tensor:
        """Return the matrix that takes r(t) to r(t+1) if the kernel stays at H(0)."""
        blocks = []
        for rows in self.client_rows:
            eigenvalues, vectors = torch.linalg.eigh(self.h0[rows, rows])
            sums = ((1 - self.eta * eigenvalues[:, None]) ** torch.arange(self.k)).sum(1)
            blocks.append(vectors * sums @ vectors.T)
        step = self.h0 @ torch.block_diag(*blocks) * self.eta * self.eta_g / len(self.client_rows)
        return torch.eye(len(step)) - step

    def figures(self, history: History) -> dict[str, Figure]:
        spectra = {f"H(0), width {len(self.a):,}": self.spectrum}
        return plot_spectra(spectra | {"H∞": torch.linalg.eigvalsh(self.h_inf)})

    def conclusion(self, history: History) -> str:
        above = [r["round"] for r in history[1:] if r["ntk/error"] > r.get("ntk/bound", math.inf)]
        verdict = "held throughout"
        if above:
            verdict = f"failed in {len(above)} rounds, first in {above[0]}"
        return f"The theorem's bound {verdict}. {describe_forecast(history)}"
