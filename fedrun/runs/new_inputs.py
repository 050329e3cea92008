"""Read a new file for a stored run, and feed its rows to the run's models."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import nn

from fedrun.config import values
from fedrun.config.overrides import apply_overrides
from fedrun.data.new_rows import NewRows
from fedrun.data.prepare import sequences
from fedrun.data.prepare.preparation import Preparation
from fedrun.data.prepare.unit_norm import UnitNorm
from fedrun.errors import UsageError
from fedrun.runs.stored_run import StoredRun
from fedrun.support import trees
from fedrun.support.trees import Tree

READING_SETTINGS = (
    "date_format",
    "decimal",
    "encoding",
    "missing_values",
    "sheet",
    "separator",
    "row_end",
)
_BATCH_VALUES = 2**21


def data_options(command: str, lines: Sequence[str], allowed: Sequence[str]) -> dict[str, Any]:
    """Return the data settings that follow the file. They are checked as data=table's are."""
    keys = [f"data.{name}" for name in allowed]
    if others := [line for line in lines if values.key_of(line) not in keys]:
        raise UsageError(f"{command} takes no {others[0]}, only {', '.join(keys)}.")
    table = apply_overrides({"data": {"name": "table"}}, lines).data
    names = [values.key_of(line).removeprefix("data.") for line in lines]
    return {name: getattr(table, name) for name in names}


def check_token_ids(trained: StoredRun, x: Any, file: Path) -> None:
    preparation, tokens = trained.preparation, trained.preparation.tokens
    is_encoded = preparation.tokenizer or preparation.file_format.item_inputs
    if tokens and trained.takes_ids and not is_encoded:
        last_id = max(tokens.count, trained.record["outputs"] * tokens.per_position) - 1
        if not sequences.are_token_ids(x) or x.max() > last_id:
            raise UsageError(f"{file} must hold token ids from 0 to {last_id:,}, as the run's.")


def find_owners(trained: StoredRun, rows: NewRows, client: str | None) -> np.ndarray:
    """Return whose model each row gets: a client's, None for the global one, or "" for none."""
    has_named_clients = trained.preparation.clients is not None
    is_by_row = rows.clients and has_named_clients and trained.record["keeps_parameters"]
    return np.array(rows.clients if is_by_row else [client] * len(rows), object)


def batches(rows: np.ndarray, preparation: Preparation) -> list[np.ndarray]:
    size = int(np.clip(_BATCH_VALUES // math.prod(preparation.input_shape), 1, 256))
    if preparation.tokens and preparation.tokens.per_position:
        size = 4
    return np.array_split(rows, math.ceil(len(rows) / size))


def misfit_advice(preparation: Preparation) -> str:
    if not (form := preparation.file_format.item_inputs):
        return ""
    return f"Save the inputs as your Dataset gives them, after its transforms. One row is {form}."


def to_inputs(trained: StoredRun, x: Any, rows: np.ndarray, model: nn.Module) -> Tree:
    """Return the model's inputs for some of the prepared rows."""
    preparation, dtype = trained.preparation, next(model.parameters()).dtype
    if preparation.file_format.item_inputs:
        return trees.move(trees.map_tensors(lambda part: part[rows], x), torch.device("cpu"), dtype)
    batch = torch.tensor(x[rows].toarray() if sparse.issparse(x) else x[rows])
    images = None if preparation.find(UnitNorm) else preparation.images  # That step converts them.
    batch = images(batch, torch.float64) if images else batch
    return batch.to(torch.int64 if trained.takes_ids else dtype)
