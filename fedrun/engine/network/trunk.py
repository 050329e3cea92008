"""A frozen trunk's output for a row never changes, so it is computed once and cached."""

from dataclasses import asdict, replace
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from fedrun.config.schema import Settings
from fedrun.data import cache
from fedrun.data.examples import Examples, FederatedData
from fedrun.engine.machine import hardware, process
from fedrun.engine.network.inputs import Inputs
from fedrun.engine.network.network import used_length
from fedrun.models.pretrained import OnTrunk
from fedrun.models.small import Linear
from fedrun.support import console

_BATCH = 64


def without_trunk(
    module: OnTrunk, data: FederatedData, settings: Settings
) -> tuple[nn.Module, FederatedData]:
    """The head alone, and the data as the trunk puts it out."""
    splits = cast(dict[str, Examples], {"train": data.train, **data.held_out})
    # Distinct and in order, so that every split of these rows meets the same batches and entry.
    rows = np.concatenate([own.x for own in splits.values()])
    whole_rows = rows.reshape(len(rows), -1).view(np.dtype((np.void, rows[0].nbytes))).ravel()
    _, firsts, places = np.unique(whole_rows, return_index=True, return_inverse=True)
    outputs = _cached_outputs(module.trunk, rows[firsts], data, settings)

    ends = np.cumsum([len(own) for own in splits.values()])
    xs = dict(zip(splits, np.split(outputs[places], ends[:-1]), strict=True))
    preparation = data.preparation
    if data.are_ids:  # A text model's outputs vary little around a large mean.
        mean = xs["train"].mean(0, np.float64) * (module.bias is not None)
        std = xs["train"].std(0, np.float64)
        std = np.where(std < 1e-6, 1, std) * len(std) ** 0.5  # for rows of about norm 1
        xs = {name: ((x - mean) / std).astype(x.dtype) for name, x in xs.items()}
        preparation = preparation | {"trunk": {"mean": mean.tolist(), "std": std.tolist()}}
    held_out: dict[str, Any] = {name: replace(splits[name], x=x) for name, x in xs.items()}
    return Linear(outputs.shape[1], data.outputs, module.bias is not None), replace(
        data,
        train=held_out.pop("train"),
        held_out=held_out,
        images=None,
        preparation=preparation,
        is_past_trunk=True,
    )


def _cached_outputs(
    trunk: nn.Module, rows: np.ndarray, data: FederatedData, settings: Settings
) -> np.ndarray:
    allowance = hardware.allowance(settings)
    dtype = torch.float64 if settings.precision == "fp64" else torch.float32
    inputs = Inputs(allowance.device(0), dtype, data.images, data.outputs, data.tokens)
    threads = allowance.threads(np.inf, 1) if settings.threads == "auto" else settings.threads
    tokens = data.tokens

    @torch.no_grad()
    def computed() -> dict[str, Any]:
        lengths = (rows != tokens.padding).sum(1) if tokens else np.zeros(len(rows))
        order, parts = lengths.argsort(kind="stable"), []
        starts = range(0, len(rows), _BATCH)
        with process.configured(inputs.device, "fp32", threads):
            trunk.to(inputs.device, dtype)
            for start in console.track(starts, "running the trunk", len(starts)):
                x = inputs.features(inputs.stored(rows[order[start : start + _BATCH]]))
                parts.append(trunk(x[:, : used_length(x, tokens.padding)] if tokens else x).cpu())
        return {"outputs": torch.cat(parts).numpy()[order.argsort()]}

    form = data.images and asdict(data.images), str(dtype), inputs.device.type
    key = [data.fingerprints["pretrained"], cache.fingerprint(rows), form]
    return cache.cached("trunk", key, computed, in_turn=True)["outputs"]
