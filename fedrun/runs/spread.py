"""Predict with a stored run's posterior: the mean over its draws, and their spread."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fedrun.config.schema import MAX_DRAWS
from fedrun.contracts.task import Predictions
from fedrun.engine.network.derivatives import Arguments
from fedrun.engine.scoring.ensemble import Ensemble, check_predictive, draw_weights, noise_units
from fedrun.errors import UsageError
from fedrun.runs.folder import format_path, read_metrics
from fedrun.runs.stored_run import StoredRun
from fedrun.support import console

Predict = Callable[[Callable[[Arguments], Tensor]], Predictions]  # applies a model to one batch


class PosteriorPredictor:
    def __init__(self, trained: StoredRun, count: int) -> None:
        if not 2 <= count <= MAX_DRAWS:
            raise UsageError(f"The number of samples must be from 2 to {MAX_DRAWS:,}, not {count}.")
        name, task = format_path(trained.folder), trained.preparation.task
        algorithm, state = trained.algorithm_and_state()
        check_predictive(trained.settings, algorithm, task, trained.record["predicts_as"])
        draws = draw_weights(algorithm, state, trained.settings, count)
        if draws is None:
            raise UsageError(
                f"{name} holds no posterior to draw from. Train with algo=laplace, or with "
                "algo=fedpa and eval.samples past algo.burn_in_rounds."
            )
        if len(draws) < count:
            console.warn(f"{name} holds only {len(draws)} draws, and all of them are used.")
        trained.finish_weights(draws)
        self.ensemble = Ensemble(trained.model(), task, draws, algorithm.linearizes_draws)
        self._noise = None  # a regression's, in the targets' units
        if units := noise_units(trained.preparation):
            rows = (row for row in read_metrics(trained.folder)[0] if row["round"] == state.round)
            logged = next(rows, {})
            if units.keys() - logged.keys():
                raise UsageError(f"{name} has not estimated its noise yet. Resume it to its end.")
            self._noise = draws.new_tensor([logged[tag] for tag in units])
            as_trained = self._noise / draws.new_tensor(list(units.values()))
            self.ensemble = replace(self.ensemble, noise=as_trained)

    def predict(self, predict_with: Predict) -> Predictions:
        """Return the mean prediction's columns, and `std_NAME` for each column of numbers."""
        ensemble = self.ensemble
        columns = predict_with(ensemble.mean_outputs)
        by_draw = [predict_with(partial(ensemble.outputs, n)) for n in range(len(ensemble.draws))]
        for name, column in list(columns.items()):
            if isinstance(column, Tensor) and column.is_floating_point():
                columns[f"std_{name}"] = torch.stack([draw[name] for draw in by_draw]).std(0)
        if self._noise is not None and "std_prediction" in columns:
            columns["std_target"] = columns["std_prediction"].hypot(self._noise)
        return columns
