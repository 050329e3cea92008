"""Show how far a run is: its rounds and, while a round is slow, the work within that round."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fedrun.support import console

# It gets the rounds done, with a part of the current one, and the current activity. It returns a
# text to add to the run's line, or None if it shows the progress itself.
Watcher = Callable[[float, str], str | None]

_SLOW_ROUND_SECONDS = 2.0
_SECONDS_BETWEEN_UPDATES = 0.25


@dataclass
class _Run:
    show: Callable[[float, str], None]
    rounds: int  # that have ended
    scores: str = ""
    due_at: float = field(default_factory=lambda: time.monotonic() + _SLOW_ROUND_SECONDS)
    trained: float = 0.0  # the share of the current round's training that is done
    # The current piece of work has `total` units. In training, it spans `shares` of the round.
    done: int = 0
    total: int = 1
    shares: tuple[float, float] | None = None

    def end_round(self, round: int, scores: str) -> None:
        self.rounds, self.scores, self.trained = round, scores, 0.0
        self.due_at = time.monotonic() + _SLOW_ROUND_SECONDS
        self._report("")

    def report_within_round(self) -> None:
        self.due_at = time.monotonic() + _SECONDS_BETWEEN_UPDATES
        part = min(self.done / self.total, 1)  # An algorithm may take more steps than planned.
        if self.shares is None:
            return self._report(f"evaluating {part:.0%}")
        first, last = self.shares
        self.trained = min(first + part * (last - first), 0.99)
        self._report(
            f"round {self.rounds + 1:,} is {self.trained:.0%} trained, at step {self.done:,}"
        )

    def _report(self, activity: str) -> None:
        rounds = self.rounds + self.trained
        if (remark := _watcher(rounds, activity) if _watcher else "") is not None:
            self.show(rounds, "  ".join(filter(None, [remark, activity, self.scores])))


_run: _Run | None = None
_watcher: Watcher | None = None


@contextmanager
def watched(watcher: Watcher) -> Iterator[None]:
    global _watcher
    before, _watcher = _watcher, watcher
    try:
        yield
    finally:
        _watcher = before


@contextmanager
def showing(total: int, start: int) -> Iterator[Callable[[int, str], None]]:
    """Yield `end_round(round, scores)`. Outside this block, the functions below do nothing."""
    global _run
    before = _run
    with console.progress("round", total, start) as show:
        _run = _Run(show, start)
        try:
            yield _run.end_round
        finally:
            _run = before


def begin_training(steps: int, shares: tuple[float, float]) -> None:
    """Announce some clients' steps, which take the round's training from one share to the next."""
    if _run:
        _run.done, _run.total, _run.shares = 0, max(steps, 1), shares


def begin_evaluation(rows: int) -> None:
    if _run:
        _run.done, _run.total, _run.shares = 0, max(rows, 1), None


def advance(count: int) -> None:
    """Count steps or rows of the work that was announced last."""
    if _run:
        _run.done += count
        if time.monotonic() >= _run.due_at:
            _run.report_within_round()
