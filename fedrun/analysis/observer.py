"""An observer sees the global weights before and after each round, and adds tags."""

from matplotlib.figure import Figure
from torch import Tensor

from fedrun.support.tags import History


class Observer:
    """This one adds nothing. What an observer must remember, it reads from the history."""

    def __init__(self) -> None:
        self.header: dict[str, str] = {}
        self.charts: dict[str, dict[str, list[str]]] = {}

    def measure(
        self, round: int, before: dict[str, Tensor], after: dict[str, Tensor], history: History
    ) -> dict[str, float]:
        return {}

    def figures(self, history: History) -> dict[str, Figure]:
        return {}

    def conclusion(self, history: History) -> str:
        return ""
