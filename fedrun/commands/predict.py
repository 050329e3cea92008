"""fedrun predict: a stored run's model on new rows."""

import glob
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from fedrun.config import values
from fedrun.config.overrides import amended
from fedrun.contracts.tokens import TokenSpec
from fedrun.data import new_rows
from fedrun.data.augment import ImageInput
from fedrun.data.examples import Matrix, token_spec
from fedrun.data.prepare import sequences, tokenizers
from fedrun.errors import UsageError
from fedrun.runs import corrections
from fedrun.runs import folder as run_folder
from fedrun.runs.storage import write_atomically
from fedrun.runs.stored_run import StoredRun
from fedrun.support import console
from fedrun.support.spreadsheet import as_csv

_READING = [
    f"data.{name}" for name in ("date_format", "decimal", "encoding", "missing_values", "sheet")
]
_BATCH = 256


def predict(
    run: Path,
    file: Path,
    settings: Sequence[str] = (),
    output: Path | None = None,
    client: str | None = None,
    best: bool = False,
) -> None:
    if others := [line for line in settings if values.key_of(line) not in _READING]:
        raise UsageError(f"predict takes no {others[0]}, only {', '.join(_READING)}.")
    with console.quiet():  # Standard output is for the predictions.
        trained = StoredRun(run)
        corrections.announce(corrections.of_run(run, run_folder.read_record(run) or {}))
        if output:
            _check_output(output, file, trained)
        preparation = trained.preparation
        # Client 1 of a partition is not the data's site 1, neither for its model nor for scaling.
        site = None if trained.has_dealt_clients else client
        rows = new_rows.read(file, trained.settings.data, _given(settings), preparation, site)
        is_by_row = rows.clients and not (trained.has_global_model or trained.has_dealt_clients)
        owners = np.array(rows.clients if is_by_row else [client] * rows.x.shape[0], object)
        tokens = token_spec(preparation) if trained.takes_ids else None
        if tokens and "tokenizer" not in preparation:
            _check_ids(rows.x, tokens, file)
        width = 2 if preparation["task"] == "next_token" else preparation["outputs"]
        outputs = torch.zeros(len(owners), width, dtype=torch.float64)
        has_model = owners != ""
        for owner in dict.fromkeys(owners[has_model]):
            places = np.flatnonzero(owners == owner)
            model = trained.model(owner, best)
            outputs[places] = _outputs(model, rows.x[places], preparation, tokens)

    predictions = _columns(outputs, preparation)
    if not has_model.all():
        console.warn(f"{file}: {(~has_model).sum():,} rows name no client, and get no prediction.")
        for row in np.flatnonzero(~has_model):
            for column in predictions.values():
                column[row] = ""
    others_by_name = {f"input_{k}" if k in predictions else k: v for k, v in rows.others.items()}
    columns = others_by_name | predictions
    text = as_csv([list(columns), *zip(*columns.values(), strict=True)])
    write_atomically(output, text) if output else sys.stdout.write(text)


def _given(settings: Sequence[str]) -> dict[str, Any]:
    """The values of these data settings, checked as a table's are."""
    table = amended({"data": {"name": "table"}}, settings).data
    names = [values.key_of(line).removeprefix("data.") for line in settings]
    return {name: getattr(table, name) for name in names}


def _check_output(output: Path, file: Path, trained: StoredRun) -> None:
    target, data = output.resolve(), trained.data_path
    if _is_part_of(target, file.resolve()):
        raise UsageError(f"--output {output} would replace a file that is read. Choose another.")
    if data and _would_change_data(target, data, "label_column" in trained.preparation):
        raise UsageError(
            f"--output {output} would change the data that the run was trained on. Choose another."
        )
    if _is_part_of(target, trained.folder) or target == trained.folder / run_folder.CLIENT_SCORES:
        raise UsageError(f"--output {output} would replace a file of the run. Choose another.")


def _is_part_of(target: Path, path: Path) -> bool:
    """A CSV file in a folder is taken for earlier predictions, which may be replaced."""
    is_other_file = target.exists() and target.suffix.lower() != ".csv"
    return target == path or (target.is_relative_to(path) and is_other_file)


def _would_change_data(target: Path, data: Path, is_file_of_rows: bool) -> bool:
    if not data.exists() and glob.has_magic(str(data)):
        matches = glob.glob(str(data), recursive=True)  # noqa: PTH207
        return target in {Path(match).resolve() for match in matches} or target.match(str(data))
    # In a folder of tables, a new file would be one more client.
    is_client = is_file_of_rows and target.parent == data.resolve()
    return is_client or _is_part_of(target, data.resolve())


def _check_ids(x: Matrix, tokens: TokenSpec, file: Path) -> None:
    if not sequences.are_ids(x) or x.max() >= tokens.count:
        raise UsageError(
            f"{file} must hold token ids from 0 to {tokens.count - 1:,}, as the run's."
        )


@torch.no_grad()
def _outputs(
    model: nn.Module, x: Matrix, preparation: dict[str, Any], tokens: TokenSpec | None
) -> Tensor:
    """For the next token: the most likely id after each row's last token, and its probability."""
    dtype = torch.int64 if tokens else next(model.parameters()).dtype
    rows, parts = 4 if tokens and tokens.per_position else _BATCH, []
    for batch in (x[start : start + rows] for start in range(0, x.shape[0], rows)):
        outputs = model(_input(batch, preparation).to(dtype))
        if tokens and tokens.per_position:
            last = outputs[range(len(batch)), sequences.last_places(batch, tokens.padding)]
            chance, token = last.double().softmax(1).max(1)
            outputs = torch.stack([token, chance], 1)
        parts.append(outputs.reshape(batch.shape[0], -1))
    return torch.cat(parts).double()


def _input(stored: Matrix, preparation: dict[str, Any]) -> Tensor:
    x = torch.tensor(stored.toarray() if sparse.issparse(stored) else stored)
    if images := preparation.get("images"):
        hashable: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in images.items()}
        x = ImageInput(**hashable)(x, torch.float64)
    if centre := preparation.get("unit_norm_centre"):
        x = x.flatten(1) - torch.tensor(centre, dtype=torch.float64)
        x = x / x.norm(dim=1, keepdim=True)
    return x


def _columns(outputs: Tensor, preparation: dict[str, Any]) -> dict[str, list[Any]]:
    labels = preparation["labels"]
    if preparation["task"] == "next_token":
        ids: list[Any] = outputs[:, 0].long().tolist()
        if "tokenizer" in preparation:
            ids = [*map(tokenizers.restored(preparation["tokenizer"]).spelled, ids)]
        return {"prediction": ids, "probability": outputs[:, 1].tolist()}
    if labels is None:
        names = [f"prediction_{n + 1}" for n in range(outputs.shape[1])]
        return dict(zip(names if names[1:] else ["prediction"], outputs.T.tolist(), strict=True))
    if preparation["task"] == "multilabel":
        chances = outputs.sigmoid()
        chosen = ["|".join(str(labels[tag]) for tag in np.flatnonzero(row > 0)) for row in outputs]
    else:
        chances, chosen = outputs.softmax(1), [labels[own] for own in outputs.argmax(1).tolist()]
    by_label = zip(labels, chances.T.tolist(), strict=True)
    return {"prediction": chosen} | {f"p_{label}": column for label, column in by_label}
