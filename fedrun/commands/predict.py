"""`fedrun predict` applies a stored run's model to the rows of a new file."""

import glob
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from fedrun.config import values
from fedrun.config.overrides import apply_overrides
from fedrun.contracts.tokens import TokenSpec
from fedrun.data.examples import Matrix
from fedrun.data.new_rows import read_new_rows
from fedrun.data.prepare import sequences
from fedrun.data.prepare.preparation import Preparation
from fedrun.data.prepare.unit_norm import UnitNorm
from fedrun.errors import UsageError
from fedrun.runs import corrections
from fedrun.runs.folder import CLIENT_SCORES
from fedrun.runs.storage import write_atomically
from fedrun.runs.stored_run import StoredRun
from fedrun.support import console
from fedrun.support.spreadsheet import as_csv

_DATA_SETTINGS = ("date_format", "decimal", "encoding", "missing_values", "sheet")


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
        owners = np.array(rows.clients if is_by_row else [client] * x.shape[0], object)
        takes_ids = trained.record["takes_ids"] or preparation.tokenizer is not None
        tokens = preparation.tokens if takes_ids else None
        if tokens and not preparation.tokenizer:
            last_id = tokens.count - 1
            if not sequences.are_token_ids(x) or x.max() > last_id:
                raise UsageError(f"{file} must hold token ids from 0 to {last_id:,}, as the run's.")
        width = 2 if preparation.task == "next_token" else preparation.outputs
        outputs = torch.zeros(len(owners), width, dtype=torch.float64)
        has_model = owners != ""
        for owner in dict.fromkeys(owners[has_model]):
            indices = np.flatnonzero(owners == owner)
            model = trained.model(owner, best)
            outputs[indices] = _run_model(model, x[indices], preparation, tokens)

    predictions = _to_columns(outputs, preparation)
    if not has_model.all():
        console.warn(f"{file}: {(~has_model).sum():,} rows name no client, and get no prediction.")
        for row in np.flatnonzero(~has_model):
            for column in predictions.values():
                column[row] = ""
    inputs = {f"input_{k}" if k in predictions else k: v for k, v in rows.other_columns.items()}
    columns = inputs | predictions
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


@torch.no_grad()
def _run_model(
    model: nn.Module, x: Matrix, preparation: Preparation, tokens: TokenSpec | None
) -> Tensor:
    """Return each row's outputs or, for the next token, the likeliest id and its probability."""
    dtype = torch.int64 if tokens else next(model.parameters()).dtype
    images = None if preparation.find(UnitNorm) else preparation.images  # That step converts them.
    batch_size = 4 if tokens and tokens.per_position else 256
    parts = []
    for start in range(0, x.shape[0], batch_size):
        batch = x[start : start + batch_size]
        inputs = torch.tensor(batch.toarray() if sparse.issparse(batch) else batch)
        outputs = model((images(inputs, torch.float64) if images else inputs).to(dtype))
        if tokens and tokens.per_position:
            last = outputs[range(len(batch)), sequences.last_positions(batch, tokens.padding)]
            probability, token = last.double().softmax(1).max(1)
            outputs = torch.stack([token, probability], 1)
        parts.append(outputs.reshape(batch.shape[0], -1))
    return torch.cat(parts).double()


def _to_columns(outputs: Tensor, preparation: Preparation) -> dict[str, list[Any]]:
    labels, tokenizer = preparation.labels, preparation.tokenizer
    if preparation.task == "next_token":
        ids = outputs[:, 0].long().tolist()
        tokens = [tokenizer.decode(token) for token in ids] if tokenizer else ids
        return {"prediction": tokens, "probability": outputs[:, 1].tolist()}
    if labels is None:
        names = [f"prediction_{n + 1}" for n in range(outputs.shape[1])]
        return dict(zip(names if names[1:] else ["prediction"], outputs.T.tolist(), strict=True))
    if preparation.task == "multilabel":
        probabilities = outputs.sigmoid()
        chosen = ["|".join(str(labels[tag]) for tag in np.flatnonzero(row > 0)) for row in outputs]
    else:
        probabilities = outputs.softmax(1)
        chosen = [labels[number] for number in outputs.argmax(1).tolist()]
    by_label = zip(labels, probabilities.T.tolist(), strict=True)
    return {"prediction": chosen} | {f"p_{label}": column for label, column in by_label}
