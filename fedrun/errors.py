"""Define the errors that end a run early, each with its exit status."""

import difflib
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any


class FedrunError(Exception):
    """An error that the command line shows as a message, without a traceback."""

    exit_status = 1


class UsageError(FedrunError):
    """A bad setting or file. The message says what is wrong, where, and what to do.

    `remedy` holds settings that would let the same command get past this error.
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
    """The process has received SIGINT, SIGTERM or SIGHUP."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_status = 128 + signal_number


def did_you_mean(word: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=0.6)
    return f" Did you mean {matches[0]}?" if matches else ""


def require(feature: str, extra: str, *modules: str) -> None:
    """Check that an optional library is installed, or else name the pip extra that has it."""
    if missing := [name for name in modules if find_spec(name) is None]:
        raise UsageError(f"{feature} needs {missing[0]}. Install it: pip install 'fedrun[{extra}]'")
