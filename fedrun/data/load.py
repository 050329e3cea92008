"""From settings to clients: read, split, encode and partition."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from fedrun.config.schema import Data, Settings
from fedrun.data import partition
from fedrun.data.cache import fingerprint
from fedrun.data.examples import Examples, FederatedData, LazyExamples, Source
from fedrun.data.labels import strata
from fedrun.data.positive import with_positive
from fedrun.data.split import split_rows
from fedrun.data.unit_norm import with_binary_targets, with_unit_norm
from fedrun.errors import UsageError
from fedrun.parts import build
from fedrun.support import console


def load_data(settings: Settings, pooled: bool = False) -> FederatedData:
    """If `pooled`, one client gets all the training rows."""
    config, seed = settings.data, settings.data_seed
    source = _read(config, seed)
    for warning in source.warnings:
        console.warn(warning)
    identity, names = source.fingerprint, None
    preparation = {"task": source.task, "labels": source.labels, **source.preparation}
    if source.images:
        preparation["images"] = asdict(source.images)

    dealing = settings.partition
    if isinstance(source.train, LazyExamples):
        _check_lazy(settings, pooled)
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
        if pooled:
            dealing = replace(dealing, name="iid", clients=1)
        elif dealing.name == "auto":
            dealing = replace(dealing, name="dirichlet" if pool.client is None else "natural")
        kept = rows["train"]
        ids = None if pool.client is None else pool.client[kept]
        indices, offsets = partition.deal(dealing, classes[kept], ids, source.coarse, seed)
        if dealing.name == "natural" and ids is not None and source.client_names:
            names = [source.client_names["train"][client] for client in np.unique(ids)]
            preparation["clients"] = names

    val = source.val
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
            **({"val": fingerprint(*vars(val).values())} if isinstance(val, Examples) else {}),
        },
        client_names=names,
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
    if "positive" in config.declaration.settings and config.positive is not None:
        by_class = config.having(task="multiclass") if config.task == "auto" else config
        return with_positive(build.call(config, config=by_class, seed=seed), config.positive)
    if config.is_built_in:
        return build.call(config, config=config, seed=seed)
    from fedrun.data.readers.arrays import from_loader

    return from_loader(config, seed)


def _check_lazy(settings: Settings, pooled: bool) -> None:
    config = settings.data
    asked = {
        f"partition={settings.partition.name}": settings.partition.name not in ("auto", "natural"),
        f"algo={settings.algo.title}": pooled,
        "data.train_size": config.train_size,
        "data.split_by=row": config.split_by == "row",
        "data.unit_norm": config.unit_norm,
        "data.binary": config.binary,
    }
    if setting := next(filter(asked.get, asked), None):
        raise UsageError(
            f"data={config.name} is read client by client and is never whole in memory, "
            f"which {setting} needs. Drop that setting."
        )
