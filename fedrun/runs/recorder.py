"""Write a running job's folder: its record (run.json), its metrics and its checkpoints.

However the job ends, its last whole round is saved.
"""

import json
import os
import platform
import subprocess
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np

from fedrun import __version__
from fedrun.config import conditions, values
from fedrun.contracts.logger import Logger, RunInfo
from fedrun.data.io.cache import fingerprint, hash_files
from fedrun.engine.setup.engine import Engine
from fedrun.engine.state import State
from fedrun.errors import Diverged, FedrunError, UsageError
from fedrun.runs import corrections
from fedrun.runs import folder as run_folder
from fedrun.runs.checkpoint import LATEST, Saver
from fedrun.runs.folder import METRICS, RECORD, Job, Record
from fedrun.runs.loggers.tensorboard import Layout, TensorBoard
from fedrun.runs.migrations import REVISION
from fedrun.runs.start import CheckedJob
from fedrun.runs.storage import FORMAT, write_atomically, write_json, writing
from fedrun.support import console, signals
from fedrun.support.tags import History, MetricsRow

_SHORTEST_INTERVAL_S = 30.0
_SAVING_SHARE = 0.01  # the largest share of the run's time that saving may take


def new_record(checked: CheckedJob, state: dict[str, Any], origin: Record | None) -> Record:
    """Return the record of a job that starts from `state`. `add_placement` completes it."""
    job, experiment, old, code = checked
    data_path = Path(job.settings.data.path or "")
    versions = {"fedrun": __version__, "torch": version("torch"), "numpy": version("numpy")}
    record = {
        "status": "running",
        "round": state["round"],
        "versions": versions | {"python": platform.python_version()},
        "git": _git_commit(),
        "data": experiment.data.fingerprints,
        "file": hash_files([data_path]) if data_path.is_file() else None,
        "code": fingerprint(code) if code else None,
        "frozen": experiment.frozen_fingerprint,
        "model_seed": experiment.model_seed,
        "revision": REVISION,
        "began_in_revision": old["began_in_revision"] if old else REVISION,
        "corrections": corrections.announce_faults(job.folder, old, experiment, state),
        **experiment.choices.record,
        "metric_directions": experiment.metric_directions,
        "stop_metric": experiment.stopping.tag,
        "clients": len(experiment.data.sizes),
        "head": experiment.network.head,
        "takes_ids": bool(experiment.network.inputs.tokens),
        "outputs": experiment.network.inputs.outputs,
        "call": vars(experiment.network.call),
        "predicts_as": experiment.predictor,
        "keeps_parameters": bool(experiment.local_parameters),
        "has_server_rows": experiment.data.server is not None,
        "workdir": str(Path.cwd()),
        "overrides": job.overrides,
        "flags": job.flags,
        "conditions": conditions.declared_by_user(job.settings, job.flags),
        "settings": values.nested(job.settings),
        "origin": origin,
    }
    if old:  # The settings were adapted when the run began, and its YAML files may be gone.
        record["adaptable"] = old["adaptable"]
        for key in ("asked", "adapted"):
            record[key] = record[key] | old[key]
        record["conditions"] = old["conditions"] | record["conditions"]
    return record


def _git_commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.SubprocessError):
        output = subprocess.check_output(command, stderr=subprocess.PIPE, text=True, timeout=5)
        return output.strip()
    return None


def add_placement(record: Record, old: Record | None, placement: dict[str, Any]) -> None:
    """Record the device, workers, threads and path. Warn if these or torch's version changed."""
    record |= placement
    if old:
        was = old | {"torch": old["versions"]["torch"]}
        now = placement | {"torch": record["versions"]["torch"]}
        if changes := "; ".join(f"{key} was {was[key]}" for key in now if was[key] != now[key]):
            console.notify(f"Rounding will differ from an unbroken run's: {changes}.")


def write_setup(checked: CheckedJob, record: Record, engine: Engine) -> None:
    """Write the files that describe the run. The record is first, as it marks a run's folder."""
    folder, data = checked.job.folder, checked.experiment.data
    write_json(folder / RECORD, record)
    write_json(folder / run_folder.CODE, {"sources": checked.code})
    write_atomically(folder / run_folder.CONFIG, run_folder.config_text(checked.job.settings))
    write_json(folder / run_folder.PREPARATION, data.preparation.stored())
    if data.indices is not None:
        arrays: dict[str, Any] = {f"{name}_rows": rows for name, rows in data.source_rows.items()}
        arrays |= {"indices": data.indices, "offsets": data.offsets, "format": FORMAT}
        arrays["rows_read"] = data.rows_read
        write_atomically(folder / run_folder.PARTITION, lambda file: np.savez(file, **arrays))
    for group, facts in engine.facts.items():
        write_json(folder / f"{group}.json", facts)


@dataclass
class Recorder:
    """Logs the rounds and saves checkpoints, as a context manager that sets the run's status."""

    job: Job
    record: Record
    saver: Saver
    state: State  # after the last whole round
    history: History  # the metrics up to that round
    layout: Layout  # for TensorBoard, which is always written
    logger: Logger | None  # the logger that the user chose, until its first error

    def __enter__(self) -> Self:
        job, path = self.job, self.job.folder / METRICS
        self._is_saved = True
        self._due_at = time.monotonic() + _SHORTEST_INTERVAL_S
        self._closing = ExitStack()
        try:
            best = self.state.best
            self.record["best_round"] = best.round if best else None
            self._set_status("running")
            has_checkpoint = (job.folder / LATEST).exists()
            # Restore the models first, since a run that diverges again saves no checkpoint.
            if has_checkpoint and not run_folder.has_intact_models(job.folder, self.record):
                self.saver.save_models(self.state)
            write_atomically(path, run_folder.metrics_lines(self.history))
            with writing(path):
                self._metrics = path.open("a")
            self._closing.enter_context(suppress(OSError))  # A full disk has been reported already.
            self._closing.enter_context(self._metrics)

            settings, sweep = values.used(job.settings), run_folder.sweep_name(job.folder)
            run = RunInfo(job.folder, settings, job.overrides, list(self.history), sweep)
            self._tensorboard = TensorBoard(run, self.layout)
            self._closing.callback(self._tensorboard.close)
            self._call_logger("open", run)
            self._closing.callback(lambda: self._call_logger("close", self.record["status"]))
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with self._closing:
            if error is None:
                self._set_status("finished")
                return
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

    def log(self, state: State, row: MetricsRow) -> None:
        with signals.uninterrupted():
            self.history.append(row)
            with writing(self.job.folder / METRICS):
                self._metrics.write(json.dumps(row) + "\n")
                self._metrics.flush()
            self.saver.note_trained_clients(self.state, state)
            self.state, self._is_saved = state, False
            self._tensorboard.log(row)
            self._call_logger("log", dict(row))
            if self._is_checkpoint_due(state):
                self._save()

    def picture(self, tag: str, round: int, figure: Any) -> None:
        self._tensorboard.picture(tag, round, figure)
        self._call_logger("picture", tag, round, figure)

    def _call_logger(self, hook: str, *arguments: Any) -> None:
        if self.logger is None:
            return
        try:
            getattr(self.logger, hook)(*arguments)
        except Exception as error:
            name = type(self.logger).__name__
            self.logger = None
            console.notify(
                f"{name}.{hook} failed with {error!r}. The run goes on without that logger, and "
                "its folder has every round."
            )

    def _is_checkpoint_due(self, state: State) -> bool:
        every, round = self.job.settings.checkpoint.every, state.round
        if round == 0 or state.is_last(self.job.settings):
            return True
        return round % every == 0 if isinstance(every, int) else time.monotonic() >= self._due_at

    def _save(self) -> None:
        began = time.monotonic()
        state, folder = self.state, self.job.folder
        with writing(folder / METRICS):
            os.fsync(self._metrics.fileno())
        rows = [row for row in self.history if row["round"] <= state.round]
        self.saver.save(state, rows)
        self.record |= {
            "round": state.round,
            "stopped_at": state.round if state.has_stopped else None,
            "best_round": state.best.round if state.best else None,
            "adapter": None,  # The checksums are added when the adapter is exported.
        }
        self._set_status("running")
        now = time.monotonic()
        self._is_saved = True
        self._due_at = now + max(_SHORTEST_INTERVAL_S, (now - began) / _SAVING_SHARE)

    def _set_status(self, status: str, message: str | None = None) -> None:
        self.record |= {"status": status, "message": message}
        write_json(self.job.folder / RECORD, self.record)
