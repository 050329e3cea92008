"""Somewhere that a run's metrics go. It lives in the run's first process only."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrun.contracts.part import Part
from fedrun.support.tags import History, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class RunInfo:
    folder: Path
    settings: dict[str, Any]  # those in use, by dotted key
    overrides: list[str]  # as the user typed them
    history: History  # the rounds that stand; any later ones from before a kill will come again
    sweep: str | None = None  # the name of the sweep that the run belongs to


class Logger(Part):
    """Left as it is, it logs nothing. Unlike other parts, it may keep anything on `self`."""

    def open(self, run: RunInfo) -> None:
        """Called at the start, and again whenever the run resumes."""

    def log(self, row: Row) -> None:
        """One round: "round", and each tag's value."""

    def picture(self, tag: str, round: int, figure: "Figure") -> None:
        """A Matplotlib figure."""

    def close(self, status: str) -> None:
        """`status` is finished, diverged, failed or interrupted."""
