"""The ways in which a run ends early, each with its exit status."""

import difflib
from collections.abc import Iterable
from typing import Any


class FedrunError(Exception):
    """Shown as a message, without a traceback."""

    exit_status = 1


class UsageError(FedrunError):
    """A bad setting or file. The message says what is wrong, where, and what to do.

    `remedy` holds settings with which the same command would get past it.
    """

    exit_status = 2

    def __init__(self, message: str, remedy: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.remedy = remedy or {}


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
