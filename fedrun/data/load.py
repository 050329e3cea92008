"""Load a run's data: read it, split it, fit and apply the preparation, and partition it."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from fedrun.config.schema import Data, Partition, Settings
from fedrun.contracts.model import MODEL_FILES
from fedrun.data.clients.partition import find_owners, partition_rows
from fedrun.data.clients.split import split_rows
from fedrun.data.examples import Examples, LazyExamples, Source, forbids_fitting
from fedrun.data.federated import FederatedData
from fedrun.data.io.cache import fingerprint
from fedrun.data.prepare import sequences, targets
from fedrun.data.prepare.labels import strata
from fedrun.data.prepare.preparation import Preparation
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
    data = FederatedData(
        train=source.train,
        held_out={name: rows for name, rows in source.splits.items() if name != "train"},
        public=None if settings.data.protect is True else source.train,
        offsets=np.array([0, len(source.train)]),  # The rows are divided among clients below.
        images=None if settings.data.unit_norm else source.images,
        preparation=Preparation.of_source(source),
        partition=settings.partition,
        remark=source.remark,
    )
    if isinstance(source.train, LazyExamples):
        _check_lazy_settings(settings, pooled)
        natural = replace(settings.partition, name="natural")
        data = replace(data, offsets=source.train.offsets, partition=natural)
    else:
        _check_streamed_settings(data, settings)
        classes = strata(source.train.y, source.task)
        data = _split_and_prepare(data, source, classes, settings)
        data = _partition(data, source, classes, settings, pooled)

    fingerprints = {
        "source": identity,
        "split": fingerprint(identity, *data.source_rows.values()),
        "partition": fingerprint(data.indices, data.offsets),
    }
    if isinstance(source.val, Examples):
        fingerprints["val"] = fingerprint(*source.val.arrays)
    if model_files := settings.model_hooks.fingerprint_files(settings, data.preparation):
        fingerprints[MODEL_FILES] = model_files
    shapes: dict[str, Any] = {"stored_shape": data.stored_shape, "input_shape": data.input_shape}
    preparation = replace(data.preparation, outputs=data.outputs, **shapes)
    return replace(data, fingerprints=fingerprints, preparation=preparation)


def read_source(settings: Settings) -> Source:
    """Read the data set, in the form that the model needs. No step is fitted yet."""
    _check_sequences(settings)
    config = settings.data
    if config.task == "any" and not config.traits.holds_any_targets:
        config = config.with_options(task="auto")
    if config.is_built_in and "text" in config.declaration.settings:
        tokenizer = sequences.choose_tokenizer(settings)
        if tokenizer == "bag" and config.protect is True:
            tokenizer = "words"  # For a bag, the reader would fit its word pattern on all texts.
        config = config.with_options(tokenizer=tokenizer)
    source = _call_reader(config, settings.data_seed, settings.engine.loaders)
    if config.protect is True and (source.file_format.bits or 16) < 16:
        raise UsageError(
            "These 16-bit images would be scaled by the brightest pixel of all clients, which "
            "privacy does not allow. Save them with 8 bits, or with the whole range of 16."
        )
    return sequences.with_tokens(settings.model_hooks.prepare_inputs(source, settings), settings)


def _call_reader(config: Data, seed: int, loaders: int | str) -> Source:
    if "positive" in config.declaration.settings and config.positive is not None:
        by_class = (
            config.with_options(task="multiclass") if config.task in ("auto", "any") else config
        )
        return targets.with_positive(build.call(config, config=by_class, seed=seed), config)
    if config.is_built_in:
        return build.call(config, config=config, seed=seed)
    from fedrun.data.readers.custom import from_loader

    return from_loader(config, seed, loaders)


def _check_lazy_settings(settings: Settings, pooled: bool) -> None:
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


def _check_streamed_settings(data: FederatedData, settings: Settings) -> None:
    if data.items is None:
        return
    if settings.data.unit_norm or settings.data.binary or settings.ntk.enabled:
        raise UsageError(
            "data.unit_norm, data.binary and ntk.enabled need all rows in memory, and these are "
            "read as needed. Give arrays as x_train and y_train, with data.read_whole=true."
        )
    if (error := data.items.reader.shape_error) and settings.client.batch_size != 1:
        raise UsageError(f"{error} With client.batch_size=1, items may differ in shape.")


def _split_and_prepare(
    data: FederatedData, source: Source, classes: np.ndarray, settings: Settings
) -> FederatedData:
    """Cut the splits out of the source's training rows, and fit and apply the steps."""
    config, pool = settings.data, cast(Examples, source.train)
    if config.val_fraction and source.val is not None:
        console.warn("data.val_fraction cuts a validation split in place of the given one.")
    if source.holds_out_clients and config.split_by == "auto":
        config = replace(config, split_by="client")
    if config.unit_norm:
        source = source.with_step(UnitNorm(source.images, centred=not forbids_fitting(config)))
    if config.binary:
        source = targets.with_binary_targets(source)

    rows = split_rows(config, pool, classes, source.test is None, settings.data_seed)
    splits = source.splits
    splits |= {name: pool.take(chosen) for name, chosen in rows.items() if len(chosen) < len(pool)}
    if source.texts is not None:
        splits = {name: source.look_up_texts(examples) for name, examples in splits.items()}
    data = data.with_splits(splits)
    del splits  # Each step's input is freed once the step has run.
    for step in source.steps:
        data = data.transformed_by(step)
    return replace(data, source_rows=rows)


def _partition(
    data: FederatedData, source: Source, classes: np.ndarray, settings: Settings, pooled: bool
) -> FederatedData:
    """Divide the training rows among the clients. `classes` has an entry for each source row."""
    train, seed = cast(Examples, data.train), settings.data_seed
    has_labels = data.has_labels
    classes = classes[data.source_rows["train"]] if has_labels else strata(train.y, source.task)
    method = _resolve_partition(settings.partition, has_labels, train.client is not None)
    if method.name == "natural" and train.client is not None:
        numbers = np.unique(train.client).tolist()
        names = [train.client_names[n] for n in numbers] if train.client_names else None
        data = replace(data, preparation=replace(data.preparation, clients=names))
        data = replace(data, natural_clients=len(numbers), client_names=None if pooled else names)

    def divide(method: Partition) -> FederatedData:
        indices, offsets = partition_rows(method, classes, train.client, source.coarse, seed)
        return replace(data, partition=method, indices=indices, offsets=offsets)

    if pooled:  # A pooled model is scored on the clients that the other algorithms have.
        one_client = divide(replace(method, name="iid", clients=1))
        return replace(one_client, find_owners=lambda: find_owners(divide(method), seed))
    divided = divide(method)
    return replace(divided, find_owners=lambda: find_owners(divided, seed))


def _resolve_partition(method: Partition, has_labels: bool, has_clients: bool) -> Partition:
    if method.name == "auto" and has_clients:
        return replace(method, name="natural")
    if method.name == "auto":
        return replace(method, name="dirichlet" if has_labels else "iid")
    if not has_labels and method.name not in ("natural", "iid"):
        raise UsageError(
            f"partition={method.name} goes by labels, and this data has none to go by.",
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
