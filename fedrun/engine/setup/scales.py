"""Whether the features and the targets are scaled, and whether anything may be learnt for that."""

from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from fedrun.config.schema import Settings
from fedrun.contracts.task import Task
from fedrun.data.examples import Examples, FederatedData, evenly_spaced
from fedrun.data.prepare import scaling
from fedrun.engine.network.network import Network
from fedrun.engine.setup.choices import Choices
from fedrun.errors import UsageError

_NOT_PUBLIC = "Under privacy, that takes public rows: set data.public_fraction"


def choose_protection(choices: Choices, is_private: bool, is_personal: bool) -> None:
    """Before the data is read."""
    if choices.settings.data.protect == "auto":
        choices.choose("data.protect", is_private)
    config = choices.settings.data
    if config.protect and not config.public_fraction:
        # `periodic` adds features, and a user's model may expect exactly one for each column.
        keeps_width = not choices.settings.model.is_built_in or config.options.get("shape")
        scale = "log" if keeps_width else "periodic"
        choices.adapt("data.scale", scale, "no statistics may be taken of protected rows")
    needs_own_rows = is_personal or config.options.get("scale") == "client"
    if config.protect and needs_own_rows and config.split_by == "auto":
        choices.choose("data.split_by", "row")


def scaled(choices: Choices, data: FederatedData, network: Network, task: Task) -> FederatedData:
    config = choices.settings.data
    tokens = network.inputs.tokens
    if config.protect and tokens and tokens.padding is None and config.padding == "auto":
        problem = "Under privacy, the rows must not decide which id pads them."
        raise UsageError(problem, {"data.padding": None})
    is_by_letter = data.preparation.get("tokenizer", {}).get("pattern", "") is None
    if is_by_letter and data.task != "next_token":
        choices.adapt("data.tokenizer", "chars", "the texts are runs of letters")
    data = _with_targets_scaled(choices, data, network, task)
    has_scale = config.is_built_in and "scale" in config.declaration.settings
    is_table = "features" in data.preparation  # whose reader knows which features are numbers
    if has_scale and not is_table:
        return _with_features_scaled(choices, data, network, task)
    has_only_logarithms = "data.scale" in choices.reasons and config.scale == "log"
    if has_only_logarithms and scaling.features_are_far(_judged_rows(data).x):
        raise UsageError(
            f"The features need to be standardised. {_NOT_PUBLIC}. data.scale=periodic needs none, "
            "but gives the model six features for each number.",
            {"data.public_fraction": 0.1},
        )
    return data


def _with_targets_scaled(
    choices: Choices, data: FederatedData, network: Network, task: Task
) -> FederatedData:
    settings = choices.settings
    # A user's loss would get other targets than it was written for.
    is_possible = data.task == "regression" and settings.task.is_built_in
    if settings.data.scale_targets == "auto":
        is_sgd = settings.client.optimizer == settings.server.optimizer == "sgd"
        is_linear_sgd = is_sgd and network.is_linear and settings.client.clip_norm is None
        is_wanted = (
            is_possible
            and not (settings.data.is_built_in and settings.data.scale == "none")
            and (network.is_trusted or network.habits.last_function in ("Addmm", "Mm"))
            and scaling.targets_are_far(_judged_rows(data).y, is_linear_sgd)
            and _may_be_scaled(settings, network, data, task)
        )
        reason = "the targets are far from order 1" if is_wanted else None
        choices.choose("data.scale_targets", is_wanted, reason)
    if not choices.settings.data.scale_targets:
        return data
    if not is_possible:
        raise UsageError("data.scale_targets=true is for task=regression alone. Drop it.")
    if data.public is None:
        raise UsageError(
            f"The targets need to be standardised. {_NOT_PUBLIC}. Or bring them to order 1 in the "
            "file, or train on them as they are with data.scale_targets=false.",
            {"data.public_fraction": 0.1},
        )
    return scaling.with_scaled_targets(data, centred=_has_bias(network))


def _with_features_scaled(
    choices: Choices, data: FederatedData, network: Network, task: Task
) -> FederatedData:
    config = choices.settings.data
    is_prepared = {"word_buckets", "unit_norm_centre", "pretrained"} & data.preparation.keys()
    are_numbers = not (is_prepared or data.images or network.inputs.tokens)
    if config.scale == "auto":
        is_wanted = (
            are_numbers
            and scaling.features_are_far(_judged_rows(data).x)
            and (network.is_trusted or _takes_rows_as_they_are(network, data))
            and _may_be_scaled(choices.settings, network, data, task)
        )
        reason = "the features are far from order 1" if is_wanted else None
        choices.choose("data.scale", "pooled" if is_wanted else "none", reason)
    scale = choices.settings.data.scale
    if scale == "none":
        return data
    if not are_numbers:
        raise UsageError(f"data.scale={scale} is for rows of plain numbers. Drop it.")
    if scale == "pooled" and data.public is None:
        raise UsageError(
            f"The features need to be standardised. {_NOT_PUBLIC}. data.scale=log needs none, and "
            "data.scale=none leaves the features as they are.",
            {"data.scale": "log"},
        )
    return scaling.with_scaled_features(data, scale, centred=_has_bias(network))


def _has_bias(network: Network) -> bool:
    """Centring would give a model without a bias an intercept."""
    return any(parameter.ndim == 1 for parameter in network.parameters)


def _judged_rows(data: FederatedData) -> Examples:
    """Protected rows may only lead to a refusal, and never to another way of training."""
    rows = data.public or data.train
    return rows if isinstance(rows, Examples) else rows.take(np.arange(min(len(rows), 1000)))


def _may_be_scaled(settings: Settings, network: Network, data: FederatedData, task: Task) -> bool:
    """The NTK diagnostics and a model that is already trained both need the unscaled data."""
    return not settings.ntk.enabled and (
        network.is_trusted or not _fits_already(network, data, task)
    )


@torch.no_grad()
def _fits_already(network: Network, data: FederatedData, task: Task) -> bool:
    """Whether a user's model already predicts the raw rows clearly better than a constant does."""
    if data.images or data.are_ids:
        return False
    judged = _judged_rows(data)
    rows = judged.take(evenly_spaced(len(judged), min(len(judged), 64)))
    network.module.eval()
    outputs, targets = (
        network(network.inputs.stored(rows.x).clone()),
        network.inputs.targets(rows.y),
    )
    constant = torch.zeros_like(outputs)
    if data.task == "regression":
        constant += targets.mean(0)
    return bool(task.loss(outputs, targets).mean() < 0.8 * task.loss(constant, targets).mean())


@torch.no_grad()
def _takes_rows_as_they_are(network: Network, data: FederatedData) -> bool:
    """Whether a user's model gives the rows to its first layer, and makes no other use of them.

    It may instead scale them itself, look some columns up as ids, or add them to its output.
    """
    layers = [layer for layer in network.module.modules() if list(layer.parameters(recurse=False))]
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in layers):  # It takes no hooks.
        return False
    rows = evenly_spaced(len(data.train), 16)
    x = network.inputs.stored(data.train.take(rows).x)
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
        given = first_inputs[0] if first_inputs else None
        if first_layer is None or not type(first_layer).__module__.startswith("torch.nn"):
            return False
        if not (isinstance(given, Tensor) and given.is_floating_point()):
            return False
        if not all(weights.requires_grad for weights in first_layer.parameters()):
            return False  # A frozen layer could not follow another scale.
        are_same_values = given.flatten().sort().values.equal(x.flatten().sort().values)
        return are_same_values and outputs.equal(network(x.roll(1, 0)))
