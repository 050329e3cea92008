"""Turn signals into exceptions, and delay them during work that must not be left half done."""

import math
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fedrun.errors import Interrupted, WorkerLost

_SIGHUP = getattr(signal, "SIGHUP", None)  # Windows lacks it, but must be able to make reports.
_depth = 0  # the number of `uninterrupted` blocks that are open
_signals_left = math.inf  # how many more signals raise an exception
_pending: list[BaseException] = []


def raise_or_defer(error: BaseException) -> None:
    if not _depth:
        raise error
    _pending.append(error)


def start_as_worker() -> None:
    """Prepare a forked process, whose parent repeats a signal until this process has stopped.

    It forgets the parent's `uninterrupted` blocks, and raises only for the first signal.
    """
    global _depth, _signals_left
    _depth, _signals_left = 0, 1
    _pending.clear()


def exit_with_parent() -> None:
    """End this process, which `multiprocessing` started, as soon as its parent dies."""

    def watch() -> None:
        parent: Any = multiprocessing.parent_process()
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay the exception of any signal until this block ends."""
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
def _rescue_from_finalizers() -> Iterator[None]:
    """Raise a signal's exception later if it came during a finalizer, where Python drops it."""
    previous = sys.unraisablehook

    def rescue(dropped: "sys.UnraisableHookArgs") -> None:
        if isinstance(dropped.exc_value, Interrupted | WorkerLost):
            _pending.append(dropped.exc_value)
        else:
            previous(dropped)

    sys.unraisablehook = rescue
    try:
        yield
    finally:
        sys.unraisablehook = previous
    with uninterrupted():  # Leaving this block raises any pending error.
        pass


@contextmanager
def use_handler(number: int, handler: Callable[[int], None]) -> Iterator[None]:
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
    numbers = [signal.SIGINT]
    # SLURM announces a preemption with SIGTERM, which submitit must survive to requeue the job.
    if os.environ.get("SUBMITIT_EXECUTOR") != "slurm":
        numbers.append(signal.SIGTERM)
    if _SIGHUP and signal.getsignal(_SIGHUP) is not signal.SIG_IGN:  # nohup ignores it.
        numbers.append(_SIGHUP)
    terminals = [stream for stream in (1, 2) if os.isatty(stream)]

    def receive(number: int) -> None:
        global _signals_left
        if number == _SIGHUP:
            for stream in terminals:  # The terminal is gone, and writing to it would fail.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        if handler:
            handler(number)
        elif _signals_left:
            _signals_left -= 1
            raise_or_defer(Interrupted(number))

    with _rescue_from_finalizers(), ExitStack() as stack:
        for number in numbers:
            stack.enter_context(use_handler(number, receive))
        yield
