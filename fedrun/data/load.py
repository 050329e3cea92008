"""Load a run's data: read it, split it, fit and apply the preparation, and partition it."""

from dataclasses import replace
from typing import cast

import numpy as np

from fedrun.config.schema import Data, Partition, Settings
from fedrun.contracts.model import MODEL_FILES
from fedrun.data.clients import partition
from fedrun.data.clients.owners import PartitionedRows, assign_held_out_rows
from fedrun.data.clients.split import split_rows
from fedrun.data.examples import (
    Examples,
    FederatedData,
    LazyExamples,
    Owners,
    Source,
    forbids_fitting,
)
from fedrun.data.io.cache import fingerprint
from fedrun.data.prepare.labels import strata
from fedrun.data.prepare.preparation import Preparation
from fedrun.data.prepare.sequences import choose_tokenizer, with_tokens
from fedrun.data.prepare.targets import with_binary_targets, with_positive
from fedrun.data.prepare.unit_norm import UnitNorm
from fedrun.errors import UsageError
from fedrun.parts import build
from fedrun.support import console


def load_data(settings: Settings, pooled: bool = False) -> FederatedData:
    """Return the data that the settings describe. If `pooled`, one client has all training rows."""
    source = read_source(settings)
    for warning in source.warnings:
        console.warn(warning)
    identity = source.fingerprint
    if isinstance(source.train, LazyExamples):
        data = _keep_lazy_clients(source, source.train, settings, pooled)
    else:
        data = _split_and_partition(source, settings, pooled)
    fingerprints = {
        "source": identity,
        "split": fingerprint(identity, *data.source_rows.values()),
        "partition": fingerprint(data.indices, data.offsets),
    }
    if isinstance(source.val, Examples):
        fingerprints["val"] = fingerprint(*source.val.arrays)
    if model_files := settings.model_hooks.fingerprint_files(settings, data.preparation):
        fingerprints[MODEL_FILES] = model_files
    preparation = replace(
        data.preparation,
        stored_shape=data.stored_shape,
        input_shape=data.input_shape,
        outputs=data.outputs,
    )
    return replace(data, fingerprints=fingerprints, preparation=preparation)


def read_source(settings: Settings) -> Source:
    """Read the data set, in the form that the model needs. No step is fitted yet."""
    _check_sequences(settings)
    config = settings.data
    if config.is_built_in and "text" in config.declaration.settings:
        tokenizer = choose_tokenizer(settings)
        if tokenizer == "bag" and config.protect is True:
            tokenizer = "words"  # For a bag, the reader would fit its word pattern on all texts.
        config = config.with_options(tokenizer=tokenizer)
    source = _call_reader(config, settings.data_seed)
    if config.protect is True and (source.file_format.bits or 16) < 16:
        raise UsageError(
            "These 16-bit images would be scaled by the brightest pixel of all clients, which "
            "privacy does not allow. Save them with 8 bits, or with the whole range of 16."
        )
    return with_tokens(settings.model_hooks.prepare_inputs(source, settings), settings)


def _call_reader(config: Data, seed: int) -> Source:
    if "positive" in config.declaration.settings and config.positive is not None:
        by_class = config.with_options(task="multiclass") if config.task == "auto" else config
        return with_positive(build.call(config, config=by_class, seed=seed), config)
    if config.is_built_in:
        return build.call(config, config=config, seed=seed)
    from fedrun.data.readers.arrays import from_loader

    return from_loader(config, seed)


def _keep_lazy_clients(
    source: Source, train: LazyExamples, settings: Settings, pooled: bool
) -> FederatedData:
    """Return data that is read client by client, with the splits and clients that it has."""
    config = settings.data
    needs_all_rows = {
        f"partition={settings.partition.name}": settings.partition.name not in ("auto", "natural"),
        f"algo={settings.algo.title}": pooled,
        "data.train_size": config.train_size,
        "data.split_by=row": config.split_by == "row",
        "data.public_fraction": config.public_fraction,
        "data.unit_norm": config.unit_norm,
        "data.binary": config.binary,
    }
    for setting, is_set in needs_all_rows.items():
        if is_set:
            raise UsageError(
                f"data={config.name} is read client by client and is never whole in memory, "
                f"which {setting} needs. Drop that setting."
            )
    return FederatedData(
        task=source.task,
        train=train,
        held_out={name: split for name, split in source.splits.items() if name != "train"},
        public=None if config.protect is True else train,
        offsets=train.offsets,
        images=source.images,
        preparation=Preparation.of_source(source),
        partition=replace(settings.partition, name="natural"),
        remark=source.remark,
    )


def _split_and_partition(source: Source, settings: Settings, pooled: bool) -> FederatedData:
    config, seed = settings.data, settings.data_seed
    pool = cast(Examples, source.train)
    if config.val_fraction and source.val is not None:
        console.warn("data.val_fraction cuts a validation split in place of the given one.")
    if config.unit_norm:
        source = source.with_step(UnitNorm(source.images, centred=not forbids_fitting(config)))
    if config.binary:
        source = with_binary_targets(source)
    classes = strata(pool.y, source.task)
    rows = split_rows(config, pool, classes, source.test is None, seed)
    held_out, preparation = _prepare_splits(source, rows)
    train = held_out.pop("train")
    public = held_out.pop("public", None if config.protect is True else train)

    has_labels = source.task != "next_token"
    classes = classes[rows["train"]] if has_labels else strata(train.y, source.task)
    method = _resolve_partition(settings.partition, has_labels, train.client is not None)
    is_natural = method.name == "natural" and train.client is not None
    natural = np.unique(cast(np.ndarray, train.client)).tolist() if is_natural else []
    if is_natural and train.client_names:
        preparation = replace(preparation, clients=[train.client_names[n] for n in natural])

    def deal(method: Partition) -> tuple[np.ndarray, np.ndarray]:
        return partition.partition_rows(method, classes, train.client, source.coarse, seed)

    training_method = replace(method, name="iid", clients=1) if pooled else method
    indices, offsets = deal(training_method)

    def find_owners() -> Owners:
        # A pooled model is scored on the clients that the other algorithms have.
        dealt = PartitionedRows(
            train, *(deal(method) if pooled else (indices, offsets)), is_natural
        )
        splits = held_out | {"train": train}
        names = {name: split.client_names for name, split in splits.items() if split.client_names}
        return assign_held_out_rows(dealt, held_out, names, preparation.task, seed)

    return FederatedData(
        task=preparation.task,
        train=train,
        held_out=dict(held_out),
        public=public,
        offsets=offsets,
        indices=indices,
        images=None if config.unit_norm else source.images,
        preparation=preparation,
        partition=training_method,
        remark=source.remark,
        source_rows=rows,
        client_names=None if pooled else preparation.clients,
        natural_clients=len(natural),
        find_owners=find_owners,
    )


def _prepare_splits(
    source: Source, rows: dict[str, np.ndarray]
) -> tuple[dict[str, Examples], Preparation]:
    """Cut the splits out of the source's training rows, and fit and apply the source's steps."""
    pool, splits = source.train, source.loaded_splits
    splits |= {name: pool.take(chosen) for name, chosen in rows.items() if len(chosen) < len(pool)}
    if source.texts is not None:
        splits = {name: source.look_up_texts(split) for name, split in splits.items()}
    preparation = Preparation.of_source(source)
    for step in source.steps:
        splits = step.fit_transform(splits)
        preparation = preparation.with_step(step)
    return splits, preparation


def _resolve_partition(method: Partition, has_labels: bool, has_clients: bool) -> Partition:
    if method.name == "auto" and has_clients:
        return replace(method, name="natural")
    if method.name == "auto":
        return replace(method, name="dirichlet" if has_labels else "iid")
    if not has_labels and method.name not in ("natural", "iid"):
        raise UsageError(
            f"partition={method.name} goes by labels, and next-token data has none.",
            {"partition": "auto"},
        )
    return method


def _check_sequences(settings: Settings) -> None:
    config = settings.data
    has_sequences = not config.is_built_in or "tokenizer" in config.declaration.settings
    if config.task == "next_token" and not has_sequences:
        raise UsageError(f"data={config.name} has no sequences. Use data=text or data=arrays.")
    is_ordered = config.task == "next_token" or settings.model.traits.brings_tokenizer
    if is_ordered and (config.unit_norm or (config.binary and config.task == "next_token")):
        raise UsageError("data.unit_norm and data.binary are for FL-NTK's models. Drop them.")
