"""Run a stored run's models on prepared rows, batch by batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedrun.contracts.task import Predictions
from fedrun.engine.network.derivatives import Arguments
from fedrun.engine.network.fit import explain_misfit
from fedrun.engine.network.outputs import Call
from fedrun.errors import UsageError
from fedrun.runs import new_inputs
from fedrun.runs.spread import PosteriorPredictor
from fedrun.runs.stored_run import StoredRun
from fedrun.support import trees
from fedrun.support.trees import Tree


def predict_by_owner(
    trained: StoredRun,
    x: Any,
    owners: np.ndarray,
    best: bool,
    posterior: PosteriorPredictor | None,
) -> dict[str, list[Any]]:
    """Return by column a value or an array for each row, or "" where a row's owner is ""."""
    preparation, predictor = trained.preparation, trained.predictor()
    call = Call(**trained.record["call"])

    def run(model: nn.Module, rows: np.ndarray) -> Predictions:
        inputs = new_inputs.to_inputs(trained, x, rows, model)

        def call_model(inputs: Tree) -> Tree:
            args, kwargs = call.arguments(inputs)
            return model(*args, **kwargs)

        def predict_with(function: Callable[[Arguments], Tensor]) -> Predictions:
            return predictor(lambda inputs: function(call.arguments(inputs)), inputs, preparation)

        advice = new_inputs.misfit_advice(preparation)
        with explain_misfit(inputs, "The model does not fit the file", advice), torch.no_grad():
            if posterior:
                columns = posterior.predict(predict_with)
            else:
                columns = predictor(model if call == Call() else call_model, inputs, preparation)
        return _by_row(columns, len(rows))

    predictions: dict[str, list[Any]] = {}
    for owner in dict.fromkeys(owners[owners != ""]):
        indices, model = np.flatnonzero(owners == owner), trained.model(owner, best)
        if trained.record["predicts_as"] == "any":
            # Two sizes of batch show whether the outputs' first axis really holds the rows.
            run(model, indices[[0, 0]])
            run(model, indices[[0, 0, 0]])
        for batch in new_inputs.batches(indices, preparation):
            for name, column in run(model, batch).items():
                by_row = predictions.setdefault(name, [""] * len(owners))
                for row, value in zip(batch.tolist(), column, strict=True):
                    by_row[row] = value
    return predictions


def _by_row(columns: Predictions, rows: int) -> Predictions:
    """Check that each column has an entry for each row, and turn tensors into arrays."""
    advice = "Give your fedrun.Task a `predict`, or call result.model() in Python."
    if not columns:
        raise UsageError(f"The model's outputs hold no tensor to write. {advice}")
    for name, column in columns.items():
        if isinstance(column, Tensor):
            if rows == 1 and column.shape[:1] != (1,):  # The model has squeezed its outputs.
                column = column[None]
            if len(column) != rows:
                raise UsageError(
                    f"The model gives {trees.describe(column)} for {rows} rows. {advice}"
                )
            columns[name] = (column.double() if column.is_floating_point() else column).numpy()
    return columns
