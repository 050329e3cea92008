"""Rank 0's side of the round loop: it logs each round, and saves the last whole one at any end."""

import math
import time
from contextlib import closing, suppress
from typing import Any

from fedrun.analysis import figures
from fedrun.analysis.observer import Observer
from fedrun.config import values
from fedrun.engine.loop import rounds
from fedrun.engine.setup import Engine, Experiment
from fedrun.errors import Diverged, FedrunError, UsageError
from fedrun.runs import describe
from fedrun.runs.folder import History, Job, config_text
from fedrun.runs.recorder import Recorder
from fedrun.runs.storage import writing
from fedrun.support import console, signals

_MAIN_SETTINGS = (
    *("seed", "data.name", "model.name", "partition.name"),
    *("client.lr", "client.epochs", "server.optimizer", "server.lr"),
)


class Recording:
    def __init__(
        self,
        job: Job,
        experiment: Experiment,
        engine: Engine,
        observer: Observer,
        record: dict[str, Any],
        history: History,
    ) -> None:
        self._settings, self._experiment = job.settings, experiment
        self._engine, self._observer = engine, observer
        self._typed = set(map(values.key_of, job.overrides)) - {"name"}
        self._state, self._is_saved = engine.state, True  # the last whole round
        history = [{k: v for k, v in row.items() if not k.startswith("final/")} for row in history]
        # The runner measures a first or last round again; what else its row held is kept.
        is_repeated = history and engine.state.round in (0, job.settings.rounds)
        self._carried = history.pop() if is_repeated else {}
        self._files = Recorder(job.folder, record, history, job.settings.checkpoint.every)

    def run(self) -> History:
        with closing(self._files):
            try:
                self._open_dashboard()
                self._log_rounds()
                self._draw_pictures()
                self._files.set_status("finished")
            except BaseException as error:
                self._end_early(error)
                raise
        if remark := self._observer.conclusion(self._files.history):
            console.say(remark)
        return self._files.history

    def _log_rounds(self) -> None:
        last, algorithm = self._settings.rounds, self._experiment.algorithm
        views, attributes = self._experiment.network.layout.views, repr(vars(algorithm))
        latest: dict[str, Any] = {}
        with console.progress("round", last, self._state.round) as show:
            for state, metrics in rounds(self._experiment, self._engine):
                if not self._carried:
                    before, after = views(self._state.weights), views(state.weights)
                    seen = self._observer.measure(state.round, before, after, self._files.history)
                    metrics |= {tag: value for tag, value in seen.items() if math.isfinite(value)}
                with signals.uninterrupted():
                    self._files.log({"round": state.round, **self._carried, **metrics})
                    self._state, self._is_saved, self._carried = state, False, {}
                    if state.round == last or self._files.is_checkpoint_due(state.round):
                        self._save()
                latest |= self._files.history[-1]
                if state.round < last:
                    show(state.round, describe.headline(latest))
                is_first = state.round == self._engine.state.round + 1
                if is_first and repr(vars(algorithm)) != attributes:
                    console.warn(
                        "The algorithm changes its own attributes, which are not checkpointed or "
                        "shared between workers. Use client_state and server.state."
                    )
        console.say(f"round {last:,}/{last:,}  {describe.headline(latest)}")

    def _save(self) -> None:
        began, network = time.monotonic(), self._experiment.network
        self._files.save(self._state.stored(network.layout), network.state_dict(self._state), began)
        self._is_saved = True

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
                self._files.set_status(status, message or None)

    def _open_dashboard(self) -> None:
        settings, data, board = self._settings, self._experiment.data, self._files.board
        overview = {"loss": ["(train|val|test)/(global_)?loss"]}
        if data.task != "regression":
            overview["macro-F1"] = ["(val|test)/macro_f1"]
        updates = {"norm and drift": ["update/.*"]}
        # Every setting would push the metrics off the page, so: the main ones and those typed.
        columns = {
            key.removesuffix(".name"): value
            for key, value in values.used(settings).items()
            if key in _MAIN_SETTINGS or key in self._typed or key.startswith("algo.")
        }
        with writing(self._files.folder):
            board.charts({"Overview": overview, **self._observer.charts, "Updates": updates})
            board.hparams(columns)
            board.code_block("settings", config_text(settings))
            board.picture("partition", 0, figures.partition(data))

    def _draw_pictures(self) -> None:
        pictures = figures.of_test(self._experiment.data, self._engine.evaluator.test_counts)
        with writing(self._files.folder):
            for tag, figure in (pictures | self._observer.figures(self._files.history)).items():
                self._files.board.picture(tag, self._settings.rounds, figure)
