"""Run a stored run's models on prepared rows, batch by batch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from fedrun.contracts.task import Predictions
from fedrun.data.prepare.preparation import Preparation
from fedrun.data.prepare.unit_norm import UnitNorm
from fedrun.engine.network.derivatives import Arguments
from fedrun.engine.network.fit import explain_misfit
from fedrun.engine.network.outputs import Call
from fedrun.errors import UsageError
from fedrun.runs.spread import PosteriorPredictor
from fedrun.runs.stored_run import StoredRun
from fedrun.support import trees
from fedrun.support.trees import Tree

_BATCH_VALUES = 2**21


def predict_by_owner(
    trained: StoredRun,
    x: Any,
    owners: np.ndarray,
    best: bool,
    are_ids: bool,
    posterior: PosteriorPredictor | None,
) -> dict[str, list[Any]]:
    """Return by column a value or an array for each row, or "" where a row's owner is ""."""
    preparation, predictor = trained.preparation, trained.predictor()
    call = Call(**trained.record["call"])

    def run(model: nn.Module, rows: np.ndarray) -> Predictions:
        inputs = _to_inputs(x, rows, model, preparation, are_ids)

        def call_model(inputs: Tree) -> Tree:
            args, kwargs = call.arguments(inputs)
            return model(*args, **kwargs)

        def predict_with(function: Callable[[Arguments], Tensor]) -> Predictions:
            return predictor(lambda inputs: function(call.arguments(inputs)), inputs, preparation)

        with explain_misfit(inputs, "The model does not fit the file"), torch.no_grad():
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
        for batch in np.array_split(indices, math.ceil(len(indices) / _batch_size(preparation))):
            for name, column in run(model, batch).items():
                by_row = predictions.setdefault(name, [""] * len(owners))
                for row, value in zip(batch.tolist(), column, strict=True):
                    by_row[row] = value
    return predictions


def _batch_size(preparation: Preparation) -> int:
    if preparation.tokens and preparation.tokens.per_position:
        return 4
    return int(np.clip(_BATCH_VALUES // math.prod(preparation.input_shape), 1, 256))


def _to_inputs(
    x: Any, rows: np.ndarray, model: nn.Module, preparation: Preparation, are_ids: bool
) -> Tree:
    dtype = next(model.parameters()).dtype
    if preparation.file_format.item_inputs:
        return trees.move(trees.map_tensors(lambda part: part[rows], x), torch.device("cpu"), dtype)
    batch = torch.tensor(x[rows].toarray() if sparse.issparse(x) else x[rows])
    images = None if preparation.find(UnitNorm) else preparation.images  # That step converts them.
    return (images(batch, torch.float64) if images else batch).to(torch.int64 if are_ids else dtype)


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
