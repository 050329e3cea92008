"""Signals become exceptions at once, except inside work that must not be left half done."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from fedrun.errors import Interrupted, WorkerLost

_SIGHUP = getattr(signal, "SIGHUP", None)  # Windows has none, and may still make reports.
_depth = 0
_pending: list[BaseException] = []


def throw(error: BaseException) -> None:
    """Raise now, or at the end of the enclosing `uninterrupted` block."""
    if not _depth:
        raise error
    _pending.append(error)


@contextmanager
def uninterrupted() -> Iterator[None]:
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        if not _depth and _pending:
            error = _pending[0]
            _pending.clear()
            raise error


@contextmanager
def _kept_from_finalizers() -> Iterator[None]:
    """Python drops an exception that is raised while it frees an object. Raise a signal's later."""
    previous = sys.unraisablehook

    def keep(dropped: "sys.UnraisableHookArgs") -> None:
        if isinstance(dropped.exc_value, Interrupted | WorkerLost):
            _pending.append(dropped.exc_value)
        else:
            previous(dropped)

    sys.unraisablehook = keep
    try:
        yield
    finally:
        sys.unraisablehook = previous
    with uninterrupted():  # Its end raises what is still pending.
        pass


@contextmanager
def handling(number: int, handler: Callable[[int], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # Python delivers signals to the main thread only.
        return
    previous = signal.signal(number, lambda received, _frame: handler(received))
    try:
        yield
    finally:
        signal.signal(number, previous)


@contextmanager
def interruptible(handler: Callable[[int], None] | None = None) -> Iterator[None]:
    """Raise `Interrupted` on SIGINT, SIGTERM and SIGHUP, or call `handler` in its place."""
    numbers = [signal.SIGINT]
    # SLURM announces a preemption with SIGTERM, which submitit must survive to requeue the job.
    if os.environ.get("SUBMITIT_EXECUTOR") != "slurm":
        numbers.append(signal.SIGTERM)
    if _SIGHUP and signal.getsignal(_SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        numbers.append(_SIGHUP)
    terminals = [stream for stream in (1, 2) if os.isatty(stream)]

    def receive(number: int) -> None:
        if number == _SIGHUP:
            for stream in terminals:  # They are gone, and writing to them would be an error.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        if handler:
            handler(number)
        else:
            throw(Interrupted(number))

    with _kept_from_finalizers(), ExitStack() as stack:
        for number in numbers:
            stack.enter_context(handling(number, receive))
        yield
