"""The base class of observers, which compute extra metrics from the global weights."""

from matplotlib.figure import Figure
from torch import Tensor

from fedrun.support.tags import History, Metrics

Weights = dict[str, Tensor]


class Observer:
    """The base class, which logs nothing. A resume restores `history`, but nothing on `self`."""

    def __init__(self) -> None:
        self.header: dict[str, str] = {}  # lines to add to the run's header
        self.charts: dict[str, dict[str, list[str]]] = {}  # tag patterns, by section and chart

    def measure(self, round: int, before: Weights, after: Weights, history: History) -> Metrics:
        return {}

    def figures(self, history: History) -> dict[str, Figure]:
        return {}

    def conclusion(self, history: History) -> str:
        return ""
