"""`fedrun predict` applies a stored run's model to the rows of a new file."""

import glob
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from fedrun.config import values
from fedrun.config.overrides import apply_overrides
from fedrun.contracts.task import Predictions
from fedrun.data.new_rows import read_new_rows
from fedrun.data.prepare import sequences
from fedrun.data.prepare.preparation import Preparation
from fedrun.data.prepare.unit_norm import UnitNorm
from fedrun.engine.network.fit import explain_misfit
from fedrun.engine.network.outputs import Call
from fedrun.errors import UsageError
from fedrun.runs import corrections
from fedrun.runs.folder import CLIENT_SCORES
from fedrun.runs.storage import write_atomically
from fedrun.runs.stored_run import StoredRun
from fedrun.support import console, trees
from fedrun.support.spreadsheet import as_csv
from fedrun.support.trees import Tree

_DATA_SETTINGS = ("date_format", "decimal", "encoding", "missing_values", "sheet")
_BATCH_VALUES = 2**21


def predict(
    run: Path, file: Path, settings: list[str], output: Path | None, client: str | None, best: bool
) -> None:
    allowed = [f"data.{name}" for name in _DATA_SETTINGS]
    if others := [line for line in settings if values.key_of(line) not in allowed]:
        raise UsageError(f"predict takes no {others[0]}, only {', '.join(allowed)}.")
    with console.quiet():  # Standard output is for the predictions.
        trained = StoredRun(run)
        corrections.warn_of_faults(corrections.find_faults(run, trained.record))
        if output:
            _check_output(output, file, trained)

        preparation = trained.preparation
        # Client 1 of a partition is not the data's site 1, neither for its model nor for scaling.
        has_named_clients = preparation.clients is not None
        site = client if has_named_clients else None
        # The settings are checked as those of data=table are.
        table = apply_overrides({"data": {"name": "table"}}, settings).data
        names = [values.key_of(line).removeprefix("data.") for line in settings]
        options = {name: getattr(table, name) for name in names}
        rows = read_new_rows(file, trained.settings.data, options, preparation, site)
        x = preparation.transform(rows.examples).x

        is_by_row = rows.clients and has_named_clients and trained.record["keeps_parameters"]
        takes_ids = trained.record["takes_ids"] or preparation.tokenizer is not None
        tokens = preparation.tokens if takes_ids else None
        if tokens and not preparation.tokenizer and not preparation.file_format.item_inputs:
            last_id = max(tokens.count, trained.record["outputs"] * tokens.per_position) - 1
            if not sequences.are_token_ids(x) or x.max() > last_id:
                raise UsageError(f"{file} must hold token ids from 0 to {last_id:,}, as the run's.")

        owners = np.array(rows.clients if is_by_row else [client] * len(rows), object)
        predictions = _predict_by_owner(trained, x, owners, best, are_ids=bool(tokens))

    has_model = owners != ""
    if not has_model.any():
        raise UsageError(f"No row of {file} names a client. Choose one with --client.")
    if not has_model.all():
        console.warn(f"{file}: {(~has_model).sum():,} rows name no client, and get no prediction.")
    copied = {f"input_{k}" if k in predictions else k: v for k, v in rows.other_columns.items()}
    if output and output.suffix.lower() == ".npz":
        arrays: Any = {name: np.array(column) for name, column in (copied | predictions).items()}
        write_atomically(output, lambda opened: np.savez(opened, **arrays))
        return
    flat = _one_number_per_column(predictions)
    columns = {f"input_{k}" if k in flat else k: v for k, v in copied.items()} | flat
    text = as_csv([list(columns), *zip(*columns.values(), strict=True)])
    if output:
        write_atomically(output, text)
    else:
        sys.stdout.write(text)


def _check_output(output: Path, file: Path, trained: StoredRun) -> None:
    target, data = output.resolve(), trained.settings.data.path
    if _is_part_of(target, file.resolve()):
        raise UsageError(f"--output {output} would replace a file that is read. Choose another.")
    is_table = trained.preparation.file_format.label_column is not None
    if data and _would_change_data(target, trained.workdir / data, is_table):
        raise UsageError(
            f"--output {output} would change the data that the run was trained on. Choose another."
        )
    if _is_part_of(target, trained.folder) or target == trained.folder / CLIENT_SCORES:
        raise UsageError(f"--output {output} would replace a file of the run. Choose another.")


def _is_part_of(target: Path, path: Path) -> bool:
    """Return whether writing `target` would overwrite `path`, or a file in it other than a CSV."""
    is_other_file = target.exists() and target.suffix.lower() != ".csv"
    return target == path or (target.is_relative_to(path) and is_other_file)


def _would_change_data(target: Path, data: Path, is_table: bool) -> bool:
    if not data.exists() and glob.has_magic(str(data)):
        matches = glob.glob(str(data), recursive=True)  # noqa: PTH207
        return target in {Path(match).resolve() for match in matches} or target.match(str(data))
    # In a folder of tables, a new file would be one more client.
    is_client = is_table and target.parent == data.resolve()
    return is_client or _is_part_of(target, data.resolve())


def _predict_by_owner(
    trained: StoredRun, x: Any, owners: np.ndarray, best: bool, are_ids: bool
) -> dict[str, list[Any]]:
    """Return by column a value or an array for each row, or "" where a row's owner is ""."""
    preparation, predictor = trained.preparation, trained.predictor()
    call = Call(**trained.record["call"])

    def run(model: nn.Module, rows: np.ndarray) -> Predictions:
        inputs = _to_inputs(x, rows, model, preparation, are_ids)

        def call_model(inputs: Tree) -> Tree:
            args, kwargs = call.arguments(inputs)
            return model(*args, **kwargs)

        with explain_misfit(inputs, "The model does not fit the file"), torch.no_grad():
            columns = predictor(model if call == Call() else call_model, inputs, preparation)
        return _by_row(columns, len(rows))

    predictions: dict[str, list[Any]] = {}
    for owner in dict.fromkeys(owners[owners != ""]):
        indices, model = np.flatnonzero(owners == owner), trained.model(owner, best)
        if (
            trained.record["predicts_as"] == "any"
        ):  # Its first axis might have this length by chance.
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


def _one_number_per_column(predictions: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Spread each row's array over the columns NAME_1, NAME_2 and so on."""
    columns: dict[str, list[Any]] = {}
    for name, column in predictions.items():
        rows = [
            np.ravel(x).tolist() if isinstance(x, np.ndarray | np.generic) else [x] for x in column
        ]
        width = max(map(len, rows))
        names = [f"{name}_{number + 1}" for number in range(width)] if width > 1 else [name]
        filled = (row + [""] * (width - len(row)) for row in rows)
        columns |= dict(zip(names, map(list, zip(*filled, strict=True)), strict=True))
    return columns
