"""The base class of observers, which compute extra metrics from the global weights."""

from matplotlib.figure import Figure
from torch import Tensor

from fedrun.support.tags import History, Metrics

Weights = dict[str, Tensor]


class Observer:
    """An observer that adds nothing. To survive a resume, a subclass keeps state in the history."""

    def __init__(self) -> None:
        self.header: dict[str, str] = {}  # lines to add to the run's header
        self.charts: dict[str, dict[str, list[str]]] = {}  # tag patterns, by section and chart

    def measure(self, round: int, before: Weights, after: Weights, history: History) -> Metrics:
        return {}

    def figures(self, history: History) -> dict[str, Figure]:
        return {}

    def conclusion(self, history: History) -> str:
        return ""
