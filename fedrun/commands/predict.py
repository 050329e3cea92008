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
from fedrun.config.compose import amended
from fedrun.data import new_rows
from fedrun.data.augment import ImageInput
from fedrun.data.examples import Matrix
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
        outputs = torch.empty(len(owners), preparation["outputs"], dtype=torch.float64)
        for owner in dict.fromkeys(owners):
            own = np.flatnonzero(owners == owner)
            outputs[own] = _outputs(trained.model(owner, best), rows.x[own], preparation)

    predictions = _columns(outputs, preparation)
    others_by_name = {f"input_{k}" if k in predictions else k: v for k, v in rows.others.items()}
    columns = others_by_name | predictions
    text = as_csv([list(columns), *zip(*columns.values(), strict=True)])
    write_atomically(output, text) if output else sys.stdout.write(text)


@torch.no_grad()
def _outputs(model: nn.Module, x: Matrix, preparation: dict[str, Any]) -> Tensor:
    dtype = next(model.parameters()).dtype
    batches = (x[start : start + _BATCH] for start in range(0, x.shape[0], _BATCH))
    parts = [model(_input(own, preparation).to(dtype)).reshape(own.shape[0], -1) for own in batches]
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
