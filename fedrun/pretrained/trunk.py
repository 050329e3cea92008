"""Run a pretrained trunk, which is the model without its head, once before training.

A frozen trunk's outputs never change, so they replace the rows. The outputs also give the
statistics by which a new head's inputs are standardised.
"""

from dataclasses import asdict, replace
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from fedrun.config.schema import Settings
from fedrun.contracts.model import MODEL_FILES
from fedrun.contracts.tokens import TokenSpec
from fedrun.data.examples import Examples, evenly_spaced
from fedrun.data.federated import FederatedData
from fedrun.data.io import cache
from fedrun.engine.machine import hardware, process
from fedrun.engine.network.inputs import Inputs
from fedrun.engine.network.network import unpadded_length
from fedrun.models.small import Linear
from fedrun.pretrained.modules import HeadOnTrunk, ScaledLora
from fedrun.support import console, seeds

_BATCH = 64
_SAMPLE = 1024  # rows that are enough for a mean and a deviation


def prepare_head(
    module: nn.Module, data: FederatedData, settings: Settings
) -> tuple[nn.Module, FederatedData]:
    if isinstance(module, HeadOnTrunk) and not data.is_augmented and data.items is None:
        return _without_trunk(module, data, settings)
    if isinstance(module, ScaledLora):
        rows = _fitting_rows(data)
        sample = rows[evenly_spaced(len(rows), min(len(rows), _SAMPLE))]
        for head in module.heads:  # The module then returns the head's inputs.
            head.is_bypassed = True
        outputs = _run_trunk(module, sample, data, settings)
        statistics = _statistics(outputs, module.heads[0].bias is not None)
        for head in module.cpu().heads:
            head.is_bypassed = False
            head.mean = torch.tensor(statistics["mean"], dtype=torch.float64)
            head.std = torch.tensor(statistics["std"], dtype=torch.float64)
        return module, replace(data, preparation=replace(data.preparation, trunk=statistics))
    return module, data


def _fitting_rows(data: FederatedData) -> np.ndarray:
    """Return the rows to compute statistics on, or random tokens if all the rows are protected."""
    if data.public is not None:
        return cast(Examples, data.public).x
    tokens, length = cast(TokenSpec, data.tokens), data.stored_shape[0]
    rng = seeds.generator(0, "random texts")
    ids = rng.integers(tokens.count, size=(_SAMPLE, length), dtype=np.int32)
    is_real = np.arange(length) < rng.integers(1, min(length, 32) + 1, size=(_SAMPLE, 1))
    return np.where(is_real, ids, cast(int, tokens.padding))


def _statistics(outputs: np.ndarray, has_bias: bool) -> dict[str, list[float]]:
    """Return a mean and a deviation that give the rows a norm of about 1.

    The mean is 0 unless the head has a bias, into which the mean can be folded after training.
    """
    mean = outputs.mean(0, np.float64) if has_bias else np.zeros(outputs.shape[1])
    std = outputs.std(0, np.float64)
    std = np.where(std < 1e-6, 1, std) * len(std) ** 0.5
    return {"mean": mean.tolist(), "std": std.tolist()}


def _without_trunk(
    module: HeadOnTrunk, data: FederatedData, settings: Settings
) -> tuple[nn.Module, FederatedData]:
    """Return the head alone, and the data with the trunk's outputs as its rows."""
    splits, preparation = data.loaded_splits, data.preparation
    inputs = {name: split.x for name, split in splits.items()}
    xs = _cached_outputs(module.trunk, inputs, data, settings)
    if data.are_token_ids:  # A text model's outputs vary little around a large mean.
        fitting = xs["train"]
        if data.public is not data.train:  # A row's rounding depends on its batch, so run apart.
            rows = {"fitting": _fitting_rows(data)}
            fitting = _cached_outputs(module.trunk, rows, data, settings)["fitting"]
        statistics = _statistics(fitting, module.bias is not None)
        mean, std = np.array(statistics["mean"]), np.array(statistics["std"])
        xs = {name: ((x - mean) / std).astype(x.dtype) for name, x in xs.items()}
        preparation = replace(preparation, trunk=statistics)
    data = data.with_splits({name: replace(splits[name], x=x) for name, x in xs.items()})
    head = Linear(xs["train"].shape[1], data.outputs, module.bias is not None)
    return head, replace(data, images=None, preparation=preparation, is_past_trunk=True)


def _cached_outputs(
    trunk: nn.Module, inputs: dict[str, np.ndarray], data: FederatedData, settings: Settings
) -> dict[str, np.ndarray]:
    # The rows are sorted and made unique, so that any split gives the same batches and cache entry.
    rows = np.concatenate(list(inputs.values()))
    whole_rows = rows.reshape(len(rows), -1).view(np.dtype((np.void, rows[0].nbytes))).ravel()
    _, first_rows, inverse = np.unique(whole_rows, return_index=True, return_inverse=True)
    distinct = rows[first_rows]

    def compute() -> dict[str, Any]:
        return {"outputs": _run_trunk(trunk, distinct, data, settings)}

    key = [
        data.fingerprints[MODEL_FILES],
        data.preparation.pretrained_settings["pooling"],
        cache.fingerprint(distinct),
        asdict(data.images) if data.images else None,
        settings.precision == "fp64",
        hardware.find_resources(settings).device(0).type,
    ]
    outputs = cache.cached("trunk", key, compute, exclusive=True)["outputs"]
    ends = np.cumsum([len(x) for x in inputs.values()])
    return dict(zip(inputs, np.split(outputs[inverse], ends[:-1]), strict=True))


@torch.no_grad()
def _run_trunk(
    trunk: nn.Module, rows: np.ndarray, data: FederatedData, settings: Settings
) -> np.ndarray:
    resources, tokens = hardware.find_resources(settings), data.tokens
    dtype = torch.float64 if settings.precision == "fp64" else torch.float32
    inputs = Inputs(resources.device(0), dtype, data.images, data.outputs, tokens)
    threads = resources.threads(np.inf, 1) if settings.threads == "auto" else settings.threads
    lengths = (rows != tokens.padding).sum(1) if tokens else np.zeros(len(rows))
    order = lengths.argsort(kind="stable")
    parts = []
    starts = range(0, len(rows), _BATCH)
    with process.torch_settings(inputs.device, "fp32", threads):
        trunk.to(inputs.device, dtype)
        for start in console.track(starts, "running the trunk", len(starts)):
            x = inputs.features(inputs.upload_rows(rows[order[start : start + _BATCH]]))
            parts.append(trunk(x[:, : unpadded_length(x, tokens.padding)] if tokens else x).cpu())
    return torch.cat(parts).numpy()[order.argsort()]
