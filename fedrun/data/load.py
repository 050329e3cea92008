"""From settings to clients: read, split, encode and partition."""

from dataclasses import asdict, replace
from typing import Any, cast

import numpy as np

from fedrun.config.schema import Data, Partition, Settings
from fedrun.contracts.model import MODEL_FILES
from fedrun.data.clients import partition
from fedrun.data.clients.owners import Dealt, owners_of
from fedrun.data.clients.split import split_rows
from fedrun.data.examples import (
    Examples,
    FederatedData,
    LazyExamples,
    Owners,
    Source,
    learns_nothing,
    offsets_of,
)
from fedrun.data.io.cache import fingerprint
from fedrun.data.prepare.labels import strata
from fedrun.data.prepare.positive import with_positive
from fedrun.data.prepare.sequences import tokenizer_for, with_tokens
from fedrun.data.prepare.unit_norm import with_binary_targets, with_unit_norm
from fedrun.errors import UsageError
from fedrun.parts import build
from fedrun.support import console


def load_data(settings: Settings, pooled: bool = False) -> FederatedData:
    """If `pooled`, one client gets all the training rows."""
    config, seed = settings.data, settings.data_seed
    _check_sequences(settings)
    is_text = config.is_built_in and "text" in config.declaration.settings
    source = _read(
        config.having(tokenizer=_reader_tokenizer(settings)) if is_text else config, seed
    )
    if config.protect is True and source.preparation.get("bits", 16) < 16:
        raise UsageError(
            "These 16-bit images would be scaled by the brightest pixel of all clients, which "
            "privacy does not allow. Save them with 8 bits, or with the whole range of 16."
        )
    source = with_tokens(settings.model_hooks.prepare_inputs(source, settings), settings)
    for warning in source.warnings:
        console.warn(warning)
    identity = source.fingerprint
    if isinstance(source.train, LazyExamples):
        _check_lazy(settings, pooled)
        data = _as_given(source, replace(settings.partition, name="natural"))
        data = data if config.protect is True else replace(data, public=data.train)
    else:
        data = _dealt(source, settings, pooled)
    fingerprints = {
        "source": identity,
        "split": fingerprint(identity, *data.source_rows.values()),
        "partition": fingerprint(data.indices, data.offsets),
    }
    if isinstance(source.val, Examples):
        fingerprints["val"] = fingerprint(*vars(source.val).values())
    if model_files := settings.model_hooks.fingerprint_files(settings, data.preparation):
        fingerprints[MODEL_FILES] = model_files
    shapes = {"stored_shape": data.stored_shape, "input_shape": data.input_shape}
    preparation = data.preparation | shapes | {"outputs": data.outputs}
    return replace(data, fingerprints=fingerprints, preparation=preparation)


def _reader_tokenizer(settings: Settings) -> str:
    """For a bag, the reader finds the words by a pattern that it learns from all the texts."""
    tokenizer = tokenizer_for(settings)
    return "words" if tokenizer == "bag" and settings.data.protect is True else tokenizer


def _as_given(source: Source, dealing: Partition) -> FederatedData:
    train, images = source.train, {"images": asdict(source.images)} if source.images else {}
    return FederatedData(
        task=source.task,
        train=train,
        held_out={name: split for name, split in source.splits.items() if name != "train"},
        offsets=train.offsets if isinstance(train, LazyExamples) else offsets_of([len(train)]),
        images=source.images,
        preparation={"task": source.task, "labels": source.labels, **source.preparation, **images},
        partition=dealing,
        remark=source.remark,
    )


def _dealt(source: Source, settings: Settings, pooled: bool) -> FederatedData:
    config, seed, dealing = settings.data, settings.data_seed, settings.partition
    pool = cast(Examples, source.train)
    preparation = _as_given(source, dealing).preparation
    if config.val_fraction and source.val is not None:
        console.warn("data.val_fraction cuts a validation split in place of the given one.")
    if config.unit_norm:
        source = with_unit_norm(source, centred=not learns_nothing(config))
    source = with_binary_targets(source) if config.binary else source
    classes = strata(pool.y, source.task)
    rows = split_rows(config, pool, classes, source.test is None, seed)
    held_out = _encoded(source, rows, preparation)
    train = held_out.pop("train")
    public = held_out.pop("public", None if config.protect is True else train)

    has_labels = source.task != "next_token"
    classes = classes[rows["train"]] if has_labels else strata(train.y, source.task)

    if dealing.name == "auto":
        dealing = replace(dealing, name="dirichlet" if has_labels else "iid")
        dealing = dealing if pool.client is None else replace(dealing, name="natural")
    if not has_labels and dealing.name not in ("natural", "iid"):
        raise UsageError(
            f"partition={dealing.name} goes by labels, and next-token data has none.",
            {"partition": "auto"},
        )
    is_natural = dealing.name == "natural" and train.client is not None
    names = source.client_names
    names = names | (dict.fromkeys(rows, names["train"]) if "train" in names else {})
    natural: list[int] = np.unique(train.client).tolist() if is_natural else []
    if is_natural and "train" in names:
        preparation["clients"] = [names["train"][client] for client in natural]

    def deal(how: Partition) -> tuple[np.ndarray, np.ndarray]:
        return partition.deal(how, classes, train.client, source.coarse, seed)

    as_one = replace(dealing, name="iid", clients=1)
    indices, offsets = deal(as_one if pooled else dealing)

    def find_owners() -> Owners:
        """A pooled model is scored on the clients that the other algorithms have."""
        dealt = Dealt(train, *(deal(dealing) if pooled else (indices, offsets)), is_natural)
        return owners_of(dealt, held_out, names, preparation["task"], seed)

    return replace(
        _as_given(source, as_one if pooled else dealing),
        task=preparation["task"],
        train=train,
        held_out=held_out,
        public=public,
        offsets=offsets,
        indices=indices,
        preparation=preparation,
        source_rows=rows,
        client_names=None if pooled else preparation.get("clients"),
        natural_clients=len(natural),
        find_owners=find_owners,
    )


def _encoded(
    source: Source, rows: dict[str, np.ndarray], preparation: dict[str, Any]
) -> dict[str, Any]:
    """The final splits. What the encoders learn joins `preparation`."""
    pool = source.train
    splits: dict[str, Any] = source.splits
    splits |= {name: pool.take(own) for name, own in rows.items() if len(own) < len(pool)}
    for fit in source.fits:
        encode, learnt = fit(splits.get("public", splits["train"]))
        splits = {name: encode(split) for name, split in splits.items()}
        preparation |= learnt
    return splits


def _read(config: Data, seed: int) -> Source:
    if "positive" in config.declaration.settings and config.positive is not None:
        by_class = config.having(task="multiclass") if config.task == "auto" else config
        return with_positive(build.call(config, config=by_class, seed=seed), config)
    if config.is_built_in:
        return build.call(config, config=config, seed=seed)
    from fedrun.data.readers.arrays import from_loader

    return from_loader(config, seed)


def _check_sequences(settings: Settings) -> None:
    config = settings.data
    has_sequences = not config.is_built_in or "tokenizer" in config.declaration.settings
    if config.task == "next_token" and not has_sequences:
        raise UsageError(f"data={config.name} has no sequences. Use data=text or data=arrays.")
    is_ordered = config.task == "next_token" or settings.model.traits.brings_tokenizer
    if is_ordered and (config.unit_norm or (config.binary and config.task == "next_token")):
        raise UsageError("data.unit_norm and data.binary are for FL-NTK's models. Drop them.")


def _check_lazy(settings: Settings, pooled: bool) -> None:
    config = settings.data
    asked = {
        f"partition={settings.partition.name}": settings.partition.name not in ("auto", "natural"),
        f"algo={settings.algo.title}": pooled,
        "data.train_size": config.train_size,
        "data.split_by=row": config.split_by == "row",
        "data.public_fraction": config.public_fraction,
        "data.unit_norm": config.unit_norm,
        "data.binary": config.binary,
    }
    if setting := next(filter(asked.get, asked), None):
        raise UsageError(
            f"data={config.name} is read client by client and is never whole in memory, "
            f"which {setting} needs. Drop that setting."
        )
