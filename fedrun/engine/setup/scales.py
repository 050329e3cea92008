"""Decide whether the rows are protected, and whether the features and the targets are scaled."""

from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from fedrun.config import values
from fedrun.config.schema import Settings
from fedrun.contracts.task import Task
from fedrun.data.examples import Examples, evenly_spaced
from fedrun.data.federated import FederatedData
from fedrun.data.prepare import scaling, table, unit_norm, words
from fedrun.data.prepare.tokenizers import HashingTokenizer, Vocabulary
from fedrun.engine.network.network import Network
from fedrun.engine.setup.choices import Choices
from fedrun.errors import UsageError

_NOT_PUBLIC = "Under privacy, that takes public rows: set data.public_fraction"


def choose_protection(choices: Choices, is_private: bool, is_personal: bool) -> None:
    """Resolve data.protect and the settings that follow from it, before the data is read."""
    if choices.settings.data.protect == "auto":
        choices.choose("data.protect", is_private)
    config = choices.settings.data
    if config.protect and not config.public_fraction:
        # `periodic` adds features, and a user's model may expect exactly one for each column.
        keeps_width = not choices.settings.model.is_built_in or config.options.get("shape")
        scale = "log" if keeps_width else "periodic"
        choices.adapt("data.scale", scale, "no statistics may be taken of protected rows")
    needs_local_rows = is_personal or config.options.get("scale") == "client"
    if config.protect and needs_local_rows and config.split_by == "auto":
        choices.choose("data.split_by", "row")


def scale_data(
    choices: Choices, data: FederatedData, network: Network, task: Task
) -> FederatedData:
    config = choices.settings.data
    if values.used(choices.settings).get("data.read_whole") == "auto":
        choices.choose("data.read_whole", data.items is None)
    tokens = network.inputs.tokens
    if config.protect and tokens and tokens.padding is None and config.padding == "auto":
        problem = "Under privacy, the rows must not decide which id pads them."
        raise UsageError(problem, {"data.padding": None})
    tokenizer = data.preparation.tokenizer
    is_by_letter = isinstance(tokenizer, Vocabulary | HashingTokenizer) and not tokenizer.pattern
    if is_by_letter and data.task_traits.has_labels:
        choices.adapt("data.tokenizer", "chars", "the texts are runs of letters")
    data = _scale_targets(choices, data, network, task)
    has_scale = config.is_built_in and "scale" in config.declaration.settings
    if has_scale and not data.preparation.find(table.TableScaling):  # A table is scaled already.
        return _scale_features(choices, data, network, task)
    has_only_logarithms = "data.scale" in choices.reasons and config.scale == "log"
    if has_only_logarithms and scaling.features_need_scaling(_rows_to_check(data).x):
        raise UsageError(
            f"The features need to be standardised. {_NOT_PUBLIC}. data.scale=periodic needs none, "
            "but gives the model six features for each number.",
            {"data.public_fraction": 0.1},
        )
    return data


def _scale_targets(
    choices: Choices, data: FederatedData, network: Network, task: Task
) -> FederatedData:
    settings = choices.settings
    # A user's loss or metrics would get other targets than it was written for.
    is_built_in = settings.task.is_built_in and settings.task.metrics is None
    is_possible = data.task_traits.predicts_quantities and is_built_in and not data.has_live_targets
    if settings.data.scale_targets == "auto":
        is_sgd = settings.client.optimizer == settings.server.optimizer == "sgd"
        is_linear_sgd = is_sgd and network.is_built_in_linear and settings.client.clip_norm is None
        is_wanted = (
            is_possible
            and not (settings.data.is_built_in and settings.data.scale == "none")
            and (network.is_trusted or network.behaviour.last_function in ("Addmm", "Mm"))
            and scaling.targets_need_scaling(_rows_to_check(data).y, is_linear_sgd)
            and _may_be_scaled(settings, network, data, task)
        )
        reason = "the targets are far from order 1" if is_wanted else None
        choices.choose("data.scale_targets", is_wanted, reason)
    if not choices.settings.data.scale_targets:
        return data
    if not is_possible:
        raise UsageError(
            "data.scale_targets=true is for quantities in memory, under the built-in loss and "
            "metrics. Drop it."
        )
    if data.public is None:
        raise UsageError(
            f"The targets need to be standardised. {_NOT_PUBLIC}. Or bring them to order 1 in the "
            "file, or train on them as they are with data.scale_targets=false.",
            {"data.public_fraction": 0.1},
        )
    return data.transformed_by(scaling.TargetScaling(centred=_has_bias(network)))


def _scale_features(
    choices: Choices, data: FederatedData, network: Network, task: Task
) -> FederatedData:
    config, preparation = choices.settings.data, data.preparation
    is_prepared = preparation.find(words.HashedWords) or preparation.find(unit_norm.UnitNorm)
    is_unscalable = is_prepared or preparation.pretrained or data.images or network.inputs.tokens
    if config.scale == "auto":
        is_wanted = (
            not is_unscalable
            and scaling.features_need_scaling(_rows_to_check(data).x)
            and (network.is_trusted or _takes_rows_as_they_are(network, data))
            and _may_be_scaled(choices.settings, network, data, task)
        )
        reason = "the features are far from order 1" if is_wanted else None
        choices.choose("data.scale", "pooled" if is_wanted else "none", reason)
    scale = choices.settings.data.scale
    if scale == "none":
        return data
    if is_unscalable:
        raise UsageError(f"data.scale={scale} is for rows of plain numbers. Drop it.")
    if scale == "pooled" and data.public is None:
        raise UsageError(
            f"The features need to be standardised. {_NOT_PUBLIC}. data.scale=log needs none, and "
            "data.scale=none leaves the features as they are.",
            {"data.scale": "log"},
        )
    step = scaling.FeatureScaling(log=scale != "pooled", centred=_has_bias(network))
    return data.transformed_by(step)


def _has_bias(network: Network) -> bool:
    """Return whether the model has a bias. Without one, centring would add an intercept."""
    return any(parameter.ndim == 1 for parameter in network.parameters)


def _rows_to_check(data: FederatedData) -> Examples:
    """Return the rows whose scale is checked: the public rows, or else the training rows.

    A check of protected rows may stop the run with an error, but must never change how it trains.
    """
    rows = data.public or data.train
    return rows if isinstance(rows, Examples) else rows.take(np.arange(min(len(rows), 1000)))


@torch.no_grad()
def _may_be_scaled(settings: Settings, network: Network, data: FederatedData, task: Task) -> bool:
    """Return False for FL-NTK's theorem and for a trained model, which need unscaled data."""
    if settings.ntk.follows_theorem:
        return False
    if network.is_trusted or data.images or data.are_token_ids:
        return True
    # A user's model counts as trained if it predicts the raw rows clearly better than a constant.
    if network.output_format.is_untouched:
        return False  # There is no constant to compare with, so nothing shows that it is untrained.
    checked = _rows_to_check(data)
    rows = checked.take(evenly_spaced(len(checked), min(len(checked), 64)))
    network.module.eval()
    x, labels = network.inputs.load(rows)
    outputs, targets = network(x.clone()), network.targets(labels)
    constant = torch.zeros_like(outputs)
    if data.task_traits.predicts_quantities:
        constant += targets.mean(0)
    return not task.loss(outputs, targets).mean() < 0.8 * task.loss(constant, targets).mean()


@torch.no_grad()
def _takes_rows_as_they_are(network: Network, data: FederatedData) -> bool:
    """Return whether a user's model gives the rows to its first layer and uses them nowhere else.

    A model may instead scale them itself, look some columns up as ids, or add them to its output.
    """
    layers = [layer for layer in network.module.modules() if list(layer.parameters(recurse=False))]
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in layers):  # These allow no hooks.
        return False
    rows = evenly_spaced(len(data.train), 16)
    x = network.inputs.upload_rows(data.train.take(rows).x)
    first_layer: nn.Module | None = None
    first_inputs: tuple = ()

    def repeat_first_inputs(layer: nn.Module, inputs: tuple) -> tuple | None:
        nonlocal first_layer, first_inputs
        if first_layer is None:
            first_layer, first_inputs = layer, inputs
        return first_inputs if layer is first_layer else None

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(repeat_first_inputs))
        network.module.eval()
        outputs = network(x.clone())
        first_input = first_inputs[0] if first_inputs else None
        if first_layer is None or not type(first_layer).__module__.startswith("torch.nn"):
            return False
        if not (isinstance(first_input, Tensor) and first_input.is_floating_point()):
            return False
        if not all(weights.requires_grad for weights in first_layer.parameters()):
            return False  # A frozen layer could not follow another scale.
        are_same_values = first_input.flatten().sort().values.equal(x.flatten().sort().values)
        return are_same_values and outputs.equal(network(x.roll(1, 0)))
