"""The base class of observers, which compute extra metrics from the global weights."""

from matplotlib.figure import Figure
from torch import Tensor

from fedrun.support.tags import History

Weights = dict[str, Tensor]
Metrics = dict[str, float]


class Observer:
    """An observer that adds nothing. To survive a resume, a subclass keeps state in the history."""

    def __init__(self) -> None:
        self.header: dict[str, str] = {}  # lines to add to the run's header
        self.charts: dict[str, dict[str, list[str]]] = {}  # tag patterns, by section and chart

    def measure(self, round: int, before: Weights, after: Weights, history: History) -> Metrics:
        """Return the metrics to log, given the global weights before and after a round."""
        return {}

    def figures(self, history: History) -> dict[str, Figure]:
        return {}

    def conclusion(self, history: History) -> str:
        """Return a sentence to print when the run ends, if there is one."""
        return ""
