"""The ways in which a run ends early, each with its exit status."""

import difflib
from collections.abc import Iterable


class FedrunError(Exception):
    """Shown as a message, without a traceback."""

    exit_status = 1


class UsageError(FedrunError):
    """A bad setting or file. The message says what is wrong, where, and what to do."""

    exit_status = 2


class Diverged(FedrunError):
    exit_status = 3


class WorkerLost(FedrunError):
    """One of the run's other processes has died."""


class Interrupted(KeyboardInterrupt):
    """SIGINT, SIGTERM or SIGHUP arrived."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_status = 128 + signal_number


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, or nothing if none is close."""
    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=0.6)
    return f" Did you mean {matches[0]}?" if matches else ""
