"""What a pretrained trunk computes before training: a frozen one's output for every row, which
never changes, and the statistics by which a new head's inputs are standardised."""

from dataclasses import asdict, replace
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from fedrun.config.schema import Settings
from fedrun.contracts.model import MODEL_FILES
from fedrun.contracts.tokens import TokenSpec
from fedrun.data.examples import Examples, FederatedData, evenly_spaced
from fedrun.data.io import cache
from fedrun.engine.machine import hardware, process
from fedrun.engine.network.inputs import Inputs
from fedrun.engine.network.network import used_length
from fedrun.models.small import Linear
from fedrun.pretrained.modules import OnTrunk, ScaledLora
from fedrun.support import console, seeds

_BATCH = 64
_SAMPLE = 1024  # rows that are enough for a mean and a deviation


def prepare_head(
    module: nn.Module, data: FederatedData, settings: Settings
) -> tuple[nn.Module, FederatedData]:
    """The module that trains, and its data."""
    if isinstance(module, OnTrunk) and not data.is_augmented:
        return _without_trunk(module, data, settings)
    if isinstance(module, ScaledLora):
        rows = _fitting_rows(data)
        sample = rows[evenly_spaced(len(rows), min(len(rows), _SAMPLE))]
        with module.as_trunk():
            outputs = _outputs(module, sample, data, settings)
        statistics = _statistics(outputs, module.heads[0].bias is not None)
        module.cpu().standardize(**statistics)
        return module, replace(data, preparation=data.preparation | {"trunk": statistics})
    return module, data


def _fitting_rows(data: FederatedData) -> np.ndarray:
    """The rows that statistics come from. Where all are protected, random tokens stand in."""
    if data.public is not None:
        return cast(Examples, data.public).x
    tokens, [length] = cast(TokenSpec, data.tokens), data.stored_shape
    rng = seeds.generator(0, "random texts")
    ids = rng.integers(tokens.count, size=(_SAMPLE, length), dtype=np.int32)
    is_real = np.arange(length) < rng.integers(1, min(length, 32) + 1, size=(_SAMPLE, 1))
    return np.where(is_real, ids, cast(int, tokens.padding))


def _statistics(outputs: np.ndarray, has_bias: bool) -> dict[str, list[float]]:
    """For rows of about norm 1. Only a head with a bias can take in a mean later."""
    mean = outputs.mean(0, np.float64) if has_bias else np.zeros(outputs.shape[1])
    std = outputs.std(0, np.float64)
    std = np.where(std < 1e-6, 1, std) * len(std) ** 0.5
    return {"mean": mean.tolist(), "std": std.tolist()}


def _without_trunk(
    module: OnTrunk, data: FederatedData, settings: Settings
) -> tuple[nn.Module, FederatedData]:
    """The head alone, and the data as the trunk puts it out."""
    splits = cast(dict[str, Examples], {"train": data.train, **data.held_out})
    if data.public is not None and data.public is not data.train:
        splits["public"] = cast(Examples, data.public)
    inputs = {name: split.x for name, split in splits.items()}
    xs, preparation = _cached_outputs(module.trunk, inputs, data, settings), data.preparation
    if data.are_ids:  # A text model's outputs vary little around a large mean.
        fitting = xs["train"]
        if data.public is not data.train:  # Apart, since rows in one batch round each other.
            rows = {"fitting": _fitting_rows(data)}
            fitting = _cached_outputs(module.trunk, rows, data, settings)["fitting"]
        statistics = _statistics(fitting, module.bias is not None)
        mean, std = np.array(statistics["mean"]), np.array(statistics["std"])
        xs = {name: ((x - mean) / std).astype(x.dtype) for name, x in xs.items()}
        preparation = preparation | {"trunk": statistics}
    held_out: dict[str, Any] = {name: replace(splits[name], x=x) for name, x in xs.items()}
    train = held_out.pop("train")
    public = held_out.pop("public", None if data.public is None else train)
    return Linear(xs["train"].shape[1], data.outputs, module.bias is not None), replace(
        data,
        train=train,
        public=public,
        held_out=held_out,
        images=None,
        preparation=preparation,
        is_past_trunk=True,
    )


def _cached_outputs(
    trunk: nn.Module, inputs: dict[str, np.ndarray], data: FederatedData, settings: Settings
) -> dict[str, np.ndarray]:
    # Distinct and in order, so that every split of these rows meets the same batches and entry.
    rows = np.concatenate(list(inputs.values()))
    whole_rows = rows.reshape(len(rows), -1).view(np.dtype((np.void, rows[0].nbytes))).ravel()
    _, firsts, places = np.unique(whole_rows, return_index=True, return_inverse=True)
    distinct = rows[firsts]

    def compute() -> dict[str, Any]:
        return {"outputs": _outputs(trunk, distinct, data, settings)}

    key = [
        data.fingerprints[MODEL_FILES],
        data.preparation["pretrained_settings"]["pooling"],
        cache.fingerprint(distinct),
        data.images and asdict(data.images),
        settings.precision == "fp64",
        hardware.allowance(settings).device(0).type,
    ]
    outputs = cache.cached("trunk", key, compute, in_turn=True)["outputs"]
    ends = np.cumsum([len(x) for x in inputs.values()])
    return dict(zip(inputs, np.split(outputs[places], ends[:-1]), strict=True))


@torch.no_grad()
def _outputs(
    trunk: nn.Module, rows: np.ndarray, data: FederatedData, settings: Settings
) -> np.ndarray:
    allowance, tokens = hardware.allowance(settings), data.tokens
    dtype = torch.float64 if settings.precision == "fp64" else torch.float32
    inputs = Inputs(allowance.device(0), dtype, data.images, data.outputs, tokens)
    threads = allowance.threads(np.inf, 1) if settings.threads == "auto" else settings.threads
    lengths = (rows != tokens.padding).sum(1) if tokens else np.zeros(len(rows))
    order, parts = lengths.argsort(kind="stable"), []
    starts = range(0, len(rows), _BATCH)
    with process.configured(inputs.device, "fp32", threads):
        trunk.to(inputs.device, dtype)
        for start in console.track(starts, "running the trunk", len(starts)):
            x = inputs.features(inputs.stored(rows[order[start : start + _BATCH]]))
            parts.append(trunk(x[:, : used_length(x, tokens.padding)] if tokens else x).cpu())
    return torch.cat(parts).numpy()[order.argsort()]
