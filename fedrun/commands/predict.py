"""fedrun predict: a stored run's model on new rows."""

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
from fedrun.data import new_rows, sequences, tokenizers
from fedrun.data.augment import ImageInput
from fedrun.data.examples import Matrix, token_spec
from fedrun.errors import UsageError
from fedrun.runs.storage import write_atomically
from fedrun.runs.trained import Trained
from fedrun.support import console
from fedrun.support.spreadsheet import as_csv

_READING = ["data.decimal", "data.encoding", "data.missing_values", "data.sheet"]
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
    if output and output.resolve() == file.resolve():
        raise UsageError(f"--output {output} would replace the file that is read.")
    with console.quiet():  # Standard output is for the predictions.
        trained = Trained(run)
        config, preparation = (
            amended(values.nested(trained.settings), settings).data,
            trained.preparation,
        )
        rows = new_rows.read(file, config, preparation, client)
        is_by_row = rows.clients is not None and not trained.has_global_model
        owners = np.array(rows.clients if is_by_row else [client] * rows.x.shape[0], object)
        tokens = token_spec(preparation) if trained.takes_ids else None
        if tokens and "tokenizer" not in preparation:
            _check_ids(rows.x, tokens, file)
        width = 2 if preparation["task"] == "next_token" else preparation["outputs"]
        outputs = torch.empty(len(owners), width, dtype=torch.float64)
        for owner in dict.fromkeys(owners):
            own = np.flatnonzero(owners == owner)
            outputs[own] = _outputs(trained.model(owner, best), rows.x[own], preparation, tokens)

    predictions = _columns(outputs, preparation)
    others_by_name = {f"input_{k}" if k in predictions else k: v for k, v in rows.others.items()}
    columns = others_by_name | predictions
    text = as_csv([list(columns), *zip(*columns.values(), strict=True)])
    write_atomically(output, text) if output else sys.stdout.write(text)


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
