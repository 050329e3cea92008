"""The contract of a logger, which receives a run's metrics in the run's first process only."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrun.contracts.part import Part
from fedrun.support.tags import History, MetricsRow

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class RunInfo:
    folder: Path
    settings: dict[str, Any]  # the settings in use, by keys such as "client.lr"
    overrides: list[str]  # the KEY=VALUE arguments, as the user typed them
    history: History  # the rounds before a resume; `log` gets all later ones, even repeated ones
    sweep: str | None = None  # the name of the sweep that the run belongs to


class Logger(Part):
    """The base class of all loggers. Unlike other parts, a logger may keep anything on `self`."""

    def open(self, run: RunInfo) -> None:
        """Prepare to log. This is called when the run starts, and again whenever it resumes."""

    def log(self, row: MetricsRow) -> None:
        """Log one round. `row` maps "round" and names such as "test/loss" to numbers."""

    def picture(self, tag: str, round: int, figure: "Figure") -> None:
        """Log a Matplotlib figure under the name `tag`."""

    def close(self, status: str) -> None:
        """Stop logging. `status` is "finished", "diverged", "failed" or "interrupted"."""
