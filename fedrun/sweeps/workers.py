"""Processes that run a sweep's jobs for it. They are forked, so they need not import torch anew."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from fedrun.errors import FedrunError, Interrupted
from fedrun.support import console, round_progress, signals

RESULT, LOST = "result", "lost"  # the kinds of message that end a call
_SECONDS_TO_EXIT = 10


class Stopped(int):
    """The result of a call that a signal has ended: its exit status."""


class Worker:
    """Calls one function at a time. Its messages are the console's, and then the result."""

    def __init__(self) -> None:
        self.connection, other_end = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=[other_end])
        # OpenMP hangs in a fork of a thread that has used it, so a new thread forks.
        starter = threading.Thread(target=self._process.start)
        with signals.uninterrupted(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This process .* is multi-threaded")
            starter.start()
            starter.join()
        other_end.close()
        self._is_busy = False
        if self._process.pid is None:
            raise FedrunError("No further process could be started. Set engine.jobs=1.")

    @property
    def is_lost(self) -> bool:
        """Whether the process has died, and no message of it is still to be received."""
        return not (self._is_busy or self._process.is_alive())

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._is_busy = True
        with suppress(OSError):  # If it has died, `receive` says so.
            self.connection.send((function, arguments))

    def receive(self) -> tuple[str, tuple]:
        """Wait for the next message. Its kind is RESULT, LOST, "progress" or the console's."""
        self.connection.poll(None)
        with signals.uninterrupted():  # The rest of half a message could not be read.
            try:
                kind, arguments = self.connection.recv()
            except (EOFError, OSError):
                self._process.join()
                kind, arguments = LOST, (self._process.exitcode,)
            self._is_busy = kind not in (RESULT, LOST)
        return kind, arguments

    def interrupt(self, signal_number: int) -> None:
        if self._process.pid and self._is_busy and self._process.is_alive():
            os.kill(self._process.pid, signal_number)

    def ask_to_end(self) -> None:
        """Interrupt its job if it runs one, and otherwise tell it to exit."""
        self.interrupt(signal.SIGTERM)
        if not self._is_busy:
            with suppress(OSError):
                self.connection.send((sys.exit, ()))

    def stop(self) -> None:
        """End the process. If it runs a job, that gets a few seconds to save its last round."""
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        while self._is_busy and time.monotonic() < deadline:
            self.ask_to_end()
            if self.connection.poll(0.1):
                self.receive()
        self.ask_to_end()
        self._process.join(max(deadline - time.monotonic(), 0))
        self._process.kill()
        self._process.join()
        self.connection.close()


def _serve(connection: Connection) -> None:
    def send(kind: str, *arguments: Any) -> None:
        with signals.uninterrupted(), lock:  # Half a message could not be read.
            connection.send((kind, arguments))

    lock = threading.Lock()
    signals.start_as_worker()
    signals.exit_with_parent()
    # Only a job takes a signal. The sweep repeats it until the job has stopped.
    with (
        signals.interruptible(lambda _number: None),
        console.relayed(send),
        round_progress.watched(partial(send, "progress")),
    ):
        while True:
            function, arguments = connection.recv()
            try:
                result = function(*arguments)
            except Interrupted as interrupted:
                result = Stopped(interrupted.exit_status)
            send(RESULT, result)
