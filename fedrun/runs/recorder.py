"""Keep a running job's folder up to date, and save the last whole round however the job ends."""

import json
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self

from fedrun.config import values
from fedrun.contracts.logger import Logger, RunInfo
from fedrun.engine.state import State
from fedrun.errors import Diverged, FedrunError, UsageError
from fedrun.runs import folder as run_folder
from fedrun.runs.checkpoint import LATEST, Saver
from fedrun.runs.folder import METRICS, RECORD, Job, Record, has_intact_models, metrics_lines
from fedrun.runs.storage import write_atomically, write_json, writing
from fedrun.support import signals
from fedrun.support.tags import History, MetricsRow

_SHORTEST_INTERVAL_S = 30.0
_SAVING_SHARE = 0.01  # the largest share of the run's time that saving may take


class Recorder:
    """Logs the rounds and saves checkpoints, as a context manager that sets the run's status.

    `state` is the state after the last whole round, and `history` has the metrics up to it.
    """

    def __init__(
        self,
        job: Job,
        record: Record,
        saver: Saver,
        state: State,
        history: History,
        loggers: Sequence[Logger],
    ) -> None:
        self._job, self._record, self._saver, self._loggers = job, record, saver, loggers
        self.state, self.history = state, history
        self._is_saved = True
        self._due_at = time.monotonic() + _SHORTEST_INTERVAL_S
        self._closing = ExitStack()

    def __enter__(self) -> Self:
        job, path = self._job, self._job.folder / METRICS
        try:
            best = self.state.best
            self._record["best_round"] = best.round if best else None
            self._set_status("running")
            has_checkpoint = (job.folder / LATEST).exists()
            # Restore the models first, since a run that diverges again saves no checkpoint.
            if has_checkpoint and not has_intact_models(job.folder, self._record):
                self._saver.save_models(self.state)
            write_atomically(path, metrics_lines(self.history))
            with writing(path):
                self._metrics = path.open("a")
            self._closing.enter_context(suppress(OSError))  # A full disk has been reported already.
            self._closing.enter_context(self._metrics)
            sweep = run_folder.sweep_name(job.folder)
            for logger in self._loggers:
                settings, history = values.used(job.settings), list(self.history)
                logger.open(RunInfo(job.folder, settings, job.overrides, history, sweep))
                self._closing.callback(self._close, logger)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with self._closing:
            if error is None:
                self._set_status("finished")
            else:
                self._end_early(error)

    def log(self, state: State, row: MetricsRow) -> None:
        with signals.uninterrupted():
            self.history.append(row)
            with writing(self._job.folder / METRICS):
                self._metrics.write(json.dumps(row) + "\n")
                self._metrics.flush()
            self._saver.note_trained_clients(self.state, state)
            self.state, self._is_saved = state, False
            for logger in self._loggers:
                logger.log(dict(row))
            if self._is_checkpoint_due(state):
                self._save()

    def picture(self, tag: str, round: int, figure: Any) -> None:
        for logger in self._loggers:
            logger.picture(tag, round, figure)

    def _is_checkpoint_due(self, state: State) -> bool:
        every, round = self._job.settings.checkpoint.every, state.round
        if round == 0 or state.is_last(self._job.settings):
            return True
        return round % every == 0 if isinstance(every, int) else time.monotonic() >= self._due_at

    def _save(self) -> None:
        began = time.monotonic()
        state, folder = self.state, self._job.folder
        with writing(folder / METRICS):
            os.fsync(self._metrics.fileno())
        rows = [row for row in self.history if row["round"] <= state.round]
        self._saver.save(state, rows)
        self._record |= {
            "round": state.round,
            "stopped_at": state.round if state.has_stopped else None,
            "best_round": state.best.round if state.best else None,
            "adapter": None,  # The checksums are added when the adapter is exported.
        }
        self._set_status("running")
        now = time.monotonic()
        self._is_saved = True
        self._due_at = now + max(_SHORTEST_INTERVAL_S, (now - began) / _SAVING_SHARE)

    def _end_early(self, error: BaseException) -> None:
        status = "diverged" if isinstance(error, Diverged) else "failed"
        message = str(error) if isinstance(error, FedrunError) else repr(error)
        if isinstance(error, KeyboardInterrupt | SystemExit):
            status, message = "interrupted", ""
        with signals.uninterrupted(), suppress(UsageError):  # A full disk fails again here.
            try:
                if not self._is_saved:
                    self._save()
            finally:
                self._set_status(status, message or None)

    def _set_status(self, status: str, message: str | None = None) -> None:
        self._record |= {"status": status, "message": message}
        write_json(self._job.folder / RECORD, self._record)

    def _close(self, logger: Logger) -> None:
        logger.close(self._record["status"])
