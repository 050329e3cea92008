"""Track how far the global weights are from the known optimum of federated least squares."""

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedrun.analysis.figures import new_figure
from fedrun.analysis.observer import Observer
from fedrun.config.schema import Settings
from fedrun.data.federated import FederatedData
from fedrun.engine.setup.experiment import Experiment
from fedrun.engine.state import State
from fedrun.support.tags import History, Metrics

_MAX_CLIENTS_DRAWN = 8
_LEVELS = [0.5, 2, 5, 10, 20]  # the contours, as a client's loss above its minimum


def has_known_optimum(settings: Settings) -> bool:
    return settings.data.traits.has_known_optimum and settings.model.traits.is_linear


class LeastSquares:
    """The clients' losses, and the optimum (Σ qᵢAᵢ)⁻¹ Σ qᵢbᵢ for their weights qᵢ in the mean."""

    def __init__(self, settings: Settings, data: FederatedData) -> None:
        self._clients = []  # the pairs Aᵢ = XᵢᵀXᵢ/nᵢ and bᵢ = Xᵢᵀyᵢ/nᵢ
        for client in range(len(data.sizes)):
            rows = data.examples_of([client])
            x = np.c_[rows.x, np.ones(len(rows))] if settings.model.bias else rows.x
            self._clients.append((x.T @ x / len(x), x.T @ rows.y[:, 0] / len(x)))
        q = data.sizes if settings.server.weighting == "size" else None
        a, b = (np.average(part, axis=0, weights=q) for part in zip(*self._clients, strict=True))
        self.optimum = np.linalg.lstsq(a, b, rcond=None)[0]

    def draw(self, axes: Axes, points: np.ndarray) -> list[Line2D]:
        """Draw the contours of the first two weights around `points`, and mark the optima."""
        # Each loss is sliced by fixing all the other weights at the global optimum.
        sliced = [
            (a[:2, :2], np.linalg.pinv(a[:2, :2]) @ (b[:2] - a[:2, 2:] @ self.optimum[2:]))
            for a, b in self._clients[:_MAX_CLIENTS_DRAWN]
        ]
        centres = np.array([centre for _, centre in sliced])
        points = np.vstack([points, self.optimum[:2], centres])
        w1, w2 = np.meshgrid(*np.linspace(points.min(0) - 2, points.max(0) + 2, 120).T)
        for a, centre in sliced:
            offset = np.stack([w1, w2], -1) - centre
            excess = np.einsum("...i,ij,...j", offset, a, offset) / 2
            axes.contour(w1, w2, excess, _LEVELS, colors="grey", linewidths=0.6, alpha=0.5)
        markers = axes.plot(*centres.T, "o", color="grey", label="a client's optimum")
        markers += axes.plot(
            *self.optimum[:2], "*", color="gold", mec="black", ms=13, label="global optimum"
        )
        plane = ", in the plane through the optimum" if len(self.optimum) > 2 else ""
        axes.set(xlabel=f"weight 1{plane}", ylabel="weight 2", aspect="equal")
        return markers


class DistanceToOptimum(Observer):
    def __init__(self, experiment: Experiment) -> None:
        super().__init__()
        self._problem = LeastSquares(experiment.settings, experiment.data)
        self._layout = experiment.network.layout
        self.charts = {"Least squares": {"distance to the optimum": ["optimum/distance"]}}

    def measure(self, before: State, after: State, history: History) -> Metrics:
        parts = self._layout.views(after.model_weights).values()
        theta = torch.cat([part.flatten() for part in parts]).cpu().double().numpy()
        distance = float(np.linalg.norm(theta - self._problem.optimum))
        return {"optimum/distance": distance, "optimum/w1": theta[0], "optimum/w2": theta[1]}

    def figures(self, history: History) -> dict[str, Figure]:
        path = np.array([(row["optimum/w1"], row["optimum/w2"]) for row in history])
        figure, axes = new_figure("The server's path", "", "")
        self._problem.draw(axes, path)
        axes.plot(*path.T, ".-", linewidth=0.8, markersize=3, label="server")
        axes.legend(fontsize=8)
        return {"optimum/path": figure}
