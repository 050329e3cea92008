"""From settings to clients: read, split, encode and partition."""

from dataclasses import asdict, replace
from importlib import import_module
from typing import Any

import numpy as np

from fedrun.config.schema import Data, Settings
from fedrun.data import partition
from fedrun.data.cache import fingerprint
from fedrun.data.examples import FederatedData, LazyExamples, Source
from fedrun.data.labels import strata
from fedrun.data.split import split_rows
from fedrun.data.unit_norm import with_binary_targets, with_unit_norm
from fedrun.errors import UsageError, nearest
from fedrun.support import console

# Each data set is read by the function of its name in one of these modules.
_READERS = {
    "arrays": ["arrays", "custom", "digits", "leaf"],
    "cifar": ["cifar10", "cifar100"],
    "generated": ["least_squares", "synthetic_tags"],
    "images": ["images"],
    "mnist": ["mnist", "fashion_mnist"],
    "table": ["table"],
    "text": ["text"],
    "tff": ["fed_cifar100", "femnist", "stackoverflow"],
}


def load_data(settings: Settings) -> FederatedData:
    config, seed = settings.data, settings.data_seed
    source = _read(config, seed)
    for warning in source.warnings:
        console.warn(warning)
    identity = source.identity or fingerprint(
        source.labels, *(part for split in source.splits.values() for part in vars(split).values())
    )
    preparation = {"task": source.task, "labels": source.labels, **source.preparation}
    if source.images:
        preparation["images"] = asdict(source.images)

    dealing = settings.partition
    if isinstance(source.train, LazyExamples):
        _check_lazy(settings)
        dealing, rows, splits = replace(dealing, name="natural"), {}, source.splits
        indices, offsets = None, source.train.offsets
    else:
        pool = source.train
        if config.val_fraction and source.val is not None:
            console.warn("data.val_fraction cuts a validation split in place of the given one.")
        source = with_unit_norm(source) if config.unit_norm else source
        source = with_binary_targets(source) if config.binary else source
        classes = strata(pool.y, source.task)
        rows = split_rows(config, pool, classes, source.test is None, seed)
        splits = _encoded(source, rows, preparation)
        if settings.algo.name == "centralized":
            dealing = replace(dealing, name="iid", clients=1)
        elif dealing.name == "auto":
            dealing = replace(dealing, name="dirichlet" if pool.client is None else "natural")
        kept = rows["train"]
        ids = None if pool.client is None else pool.client[kept]
        indices, offsets = partition.deal(dealing, classes[kept], ids, source.coarse, seed)

    return FederatedData(
        task=preparation["task"],
        train=splits["train"],
        held_out={name: split for name, split in splits.items() if name != "train"},
        offsets=offsets,
        indices=indices,
        images=source.images,
        preparation=preparation,
        source_rows=rows,
        partition=dealing,
        remark=source.remark,
        fingerprints={
            "source": identity,
            "split": fingerprint(identity, *rows.values()),
            "partition": fingerprint(indices, offsets),
        },
    )


def _encoded(
    source: Source, rows: dict[str, np.ndarray], preparation: dict[str, Any]
) -> dict[str, Any]:
    """The final splits. What the encoders learn from the training rows joins `preparation`."""
    pool = source.train
    splits: dict[str, Any] = source.splits
    splits |= {name: pool.take(own) for name, own in rows.items() if len(own) < len(pool)}
    for fit in source.fits:
        encode, learnt = fit(splits["train"])
        splits = {name: encode(split) for name, split in splits.items()}
        preparation |= learnt
    return splits


def _read(config: Data, seed: int) -> Source:
    homes = {name: module for module, names in _READERS.items() for name in names}
    if config.name not in homes:
        raise UsageError(f"data.name={config.name} is not known.{nearest(config.name, homes)}")
    module = import_module(f"fedrun.data.readers.{homes[config.name]}")
    return getattr(module, config.name)(config, seed)


def _check_lazy(settings: Settings) -> None:
    config = settings.data
    asked = {
        f"partition={settings.partition.name}": settings.partition.name not in ("auto", "natural"),
        "algo=centralized": settings.algo.name == "centralized",
        "data.train_size": config.train_size,
        "data.split_by=row": config.split_by == "row",
        "data.unit_norm": config.unit_norm,
        "data.binary": config.binary,
    }
    for setting in filter(asked.get, asked):
        raise UsageError(
            f"data={config.name} is read client by client and is never whole in memory, "
            f"which {setting} needs. Drop that setting."
        )
