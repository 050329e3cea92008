"""Track how far the global weights are from the known optimum of federated least squares."""

import numpy as np
import torch
from matplotlib.figure import Figure

from fedrun.analysis.figures import new_figure
from fedrun.analysis.observer import Observer, Weights
from fedrun.config.schema import Settings
from fedrun.data.federated import FederatedData
from fedrun.support.tags import History, Metrics

_MAX_CLIENTS_DRAWN = 8
_LEVELS = [0.5, 2, 5, 10, 20]  # the contours, as a client's loss above its minimum


class LeastSquares(Observer):
    """Log the distance to (Σ qᵢAᵢ)⁻¹ Σ qᵢbᵢ, where qᵢ is client i's weight in the average."""

    def __init__(self, settings: Settings, data: FederatedData) -> None:
        super().__init__()
        self._clients = []  # the pairs Aᵢ = XᵢᵀXᵢ/nᵢ and bᵢ = Xᵢᵀyᵢ/nᵢ
        for client in range(len(data.sizes)):
            rows = data.examples_of([client])
            x = np.c_[rows.x, np.ones(len(rows))] if settings.model.bias else rows.x
            self._clients.append((x.T @ x / len(x), x.T @ rows.y[:, 0] / len(x)))
        q = data.sizes if settings.server.weighting == "size" else None
        a, b = (np.average(part, axis=0, weights=q) for part in zip(*self._clients, strict=True))
        self.optimum = np.linalg.lstsq(a, b, rcond=None)[0]
        self.charts = {"Least squares": {"distance to the optimum": ["optimum/distance"]}}

    def measure(self, round: int, before: Weights, after: Weights, history: History) -> Metrics:
        theta = torch.cat([part.flatten() for part in after.values()]).cpu().double().numpy()
        distance = float(np.linalg.norm(theta - self.optimum))
        return {"optimum/distance": distance, "optimum/w1": theta[0], "optimum/w2": theta[1]}

    def figures(self, history: History) -> dict[str, Figure]:
        """Draw the path of the first two weights over the clients' loss contours."""
        path = np.array([(row["optimum/w1"], row["optimum/w2"]) for row in history])
        # Each loss is sliced by fixing all the other weights at the global optimum.
        sliced = [
            (a[:2, :2], np.linalg.pinv(a[:2, :2]) @ (b[:2] - a[:2, 2:] @ self.optimum[2:]))
            for a, b in self._clients[:_MAX_CLIENTS_DRAWN]
        ]
        points = np.vstack([path, self.optimum[:2], *(centre for _, centre in sliced)])
        w1, w2 = np.meshgrid(*np.linspace(points.min(0) - 3, points.max(0) + 3, 120).T)
        plane = ", in the plane through the optimum" if len(self.optimum) > 2 else ""
        figure, axes = new_figure(f"The server's path{plane}", "weight 1", "weight 2")
        for number, (a, centre) in enumerate(sliced):
            offset = np.stack([w1, w2], -1) - centre
            excess = np.einsum("...i,ij,...j", offset, a, offset) / 2
            axes.contour(w1, w2, excess, _LEVELS, colors=f"C{number}", alpha=0.35)
            axes.plot(*centre, "o", color=f"C{number}", label=f"client {number}")
        axes.plot(*path.T, ".-", color="black", linewidth=0.8, markersize=3, label="server")
        axes.plot(*self.optimum[:2], "*", color="gold", mec="black", ms=15, label="global optimum")
        axes.set_aspect("equal", "datalim")
        axes.legend(fontsize=8)
        return {"optimum/path": figure}
