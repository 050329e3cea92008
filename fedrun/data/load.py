"""Load a run's data: read it, split it, fit and apply the preparation, and partition it."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedrun.config.schema import Data, Settings
from fedrun.contracts.model import MODEL_FILES
from fedrun.data import checks
from fedrun.data.clients import partition
from fedrun.data.clients.divide import divide_among_clients
from fedrun.data.clients.overlap import find_overlap
from fedrun.data.clients.partition import Assignment
from fedrun.data.clients.split import split_source
from fedrun.data.examples import Examples, LazyExamples, Source, cuts_rows, forbids_fitting
from fedrun.data.federated import FederatedData
from fedrun.data.io.cache import fingerprint
from fedrun.data.prepare import sequences, targets
from fedrun.data.prepare.label_noise import with_label_noise
from fedrun.data.prepare.labels import strata
from fedrun.data.prepare.preparation import Preparation
from fedrun.data.prepare.unit_norm import UnitNorm
from fedrun.data.sheets.windows import Window
from fedrun.errors import UsageError
from fedrun.parts import build
from fedrun.support import console


def load_data(settings: Settings, pooled: bool = False) -> FederatedData:
    """Return the data that the settings describe. If `pooled`, one client has all training rows."""
    source = read_source(settings)
    settings = replace(settings, data=build.as_applied_by_fedrun(settings.data))
    checks.check_split_settings(settings.data, source)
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
        checks.check_lazy_settings(settings, pooled)
        natural = partition.resolve(settings.partition, has_labels=True, has_clients=True)
        data = replace(data, offsets=source.train.offsets, partition=natural)
        data = replace(data, partition_remark=natural.title)
    else:
        checks.check_streamed_settings(data, settings)
        classes = strata(source.train.y, source.task)
        fixed = None
        if settings.partition.traits.comes_before_split:
            arguments = classes, source.train.client, source.coarse, settings.data_seed
            fixed = partition.assign_rows(settings.partition, *arguments, source.has_dropped_rows)
        data = _split_and_prepare(data, source, classes, fixed, settings)
        data = divide_among_clients(data, source, classes, fixed, settings, pooled)
    if settings.data.label_noise:
        data = with_label_noise(data, settings.data, settings.data_seed)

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
    checks.check_sequences(settings)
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
    source = _with_overlap(source, build.as_applied_by_fedrun(config))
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


def _with_overlap(source: Source, config: Data) -> Source:
    """Note whether the rows are sliding windows, unless the user has said how they are ordered."""
    is_split_here = cuts_rows(config, source.test is not None)
    if config.time is False or source.file_format.window or not is_split_here:
        return replace(source, overlap=0)
    if source.overlap or source.images or not isinstance(source.train, Examples):
        return source
    return replace(source, overlap=find_overlap(source.train, source.texts))


def _split_and_prepare(
    data: FederatedData,
    source: Source,
    classes: np.ndarray,
    fixed: Assignment | None,
    settings: Settings,
) -> FederatedData:
    """Cut the splits out of the source's training rows, and fit and apply the steps."""
    config = settings.data
    if config.unit_norm:
        source = source.with_step(UnitNorm(source.images, centred=not forbids_fitting(config)))
    if config.binary:
        source = targets.with_binary_targets(source)

    split = split_source(config, source, classes, fixed, settings.data_seed)
    splits = split.examples
    data = replace(data, source_rows=split.rows, rows_read=len(classes), split_remark=split.remark)
    if source.texts is not None:
        splits = {name: source.look_up_texts(examples) for name, examples in splits.items()}
    if window := source.file_format.window:
        data = replace(data, last_value_errors=Window(**window).last_value_errors(splits))
    data = data.with_splits(splits)
    del split, splits  # Each step's input is freed once the step has run.
    for step in source.steps:
        data = data.transformed_by(step)
    return data
