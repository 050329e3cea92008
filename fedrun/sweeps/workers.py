"""Processes that run a sweep's jobs for it. They are forked, so they need not import torch anew."""

import multiprocessing
import os
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from fedrun.errors import Interrupted
from fedrun.support import console, signals

RESULT, LOST = "result", "lost"  # the kinds of message that end a call
_SECONDS_TO_EXIT = 5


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

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive()

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        with suppress(OSError):  # If it has died, `receive` says so.
            self.connection.send((function, arguments))

    def receive(self) -> tuple[str, tuple]:
        """Wait for the next message. Its kind is RESULT, LOST or a function of the console's."""
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self._process.join()
            return LOST, (self._process.exitcode,)

    def send_signal(self, number: int) -> None:
        if self._process.pid and self.is_alive:
            os.kill(self._process.pid, number)

    def stop(self) -> None:
        """Let an idle process flush its output and end, and kill one that does not."""
        self.call(sys.exit)
        self._process.join(_SECONDS_TO_EXIT)
        self.kill()
        self.connection.close()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(connection: Connection) -> None:
    def send(kind: str, *arguments: Any) -> None:
        with signals.uninterrupted(), lock:  # Half a message could not be read.
            connection.send((kind, arguments))

    lock = threading.Lock()
    signals.start_afresh()
    signals.exit_with_parent()
    # Only a job takes a signal. The sweep repeats it until the job has stopped.
    with signals.interruptible(lambda _number: None), console.relayed(send):
        while True:
            function, arguments = connection.recv()
            try:
                result = function(*arguments)
            except Interrupted as interrupted:
                result = Stopped(interrupted.exit_status)
            send(RESULT, result)
