"""Keep a logger's errors from ending the run."""

from typing import Any

from fedrun.contracts.logger import Logger, RunInfo
from fedrun.support import console
from fedrun.support.tags import MetricsRow


class Guarded(Logger):
    """Wraps a logger. After its first error, this warns once and stops calling it."""

    def __init__(self, logger: Logger) -> None:
        self._logger, self._has_failed = logger, False

    def open(self, run: RunInfo) -> None:
        self._call("open", run)

    def log(self, row: MetricsRow) -> None:
        self._call("log", row)

    def picture(self, tag: str, round: int, figure: Any) -> None:
        self._call("picture", tag, round, figure)

    def close(self, status: str) -> None:
        self._call("close", status)

    def _call(self, hook: str, *arguments: Any) -> None:
        if self._has_failed:
            return
        try:
            getattr(self._logger, hook)(*arguments)
        except Exception as error:
            self._has_failed = True
            console.notify(
                f"{type(self._logger).__name__}.{hook} failed with {error!r}. The run goes on "
                "without that logger, and its folder has every round."
            )
