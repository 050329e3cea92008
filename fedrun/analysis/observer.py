"""The base class of observers, which compute extra metrics from the global weights."""

from matplotlib.figure import Figure

from fedrun.engine.setup.engine import Engine
from fedrun.engine.state import State
from fedrun.support.tags import History, Metrics


class Observer:
    """The base class, which logs nothing. A resume restores `history`, but nothing on `self`."""

    def __init__(self) -> None:
        self.header: dict[str, str] = {}  # lines to add to the run's header
        self.charts: dict[str, dict[str, list[str]]] = {}  # tag patterns, by section and chart

    def start(self, engine: Engine) -> None:
        """Prepare on the run's device, before the header is printed."""

    def measure(self, before: State, after: State, history: History) -> Metrics:
        return {}

    def figures(self, history: History) -> dict[str, Figure]:
        return {}

    def conclusion(self, history: History) -> str:
        return ""
