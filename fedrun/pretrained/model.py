"""A pretrained classifier or language model, of which the head, LoRA's matrices or all train."""

import math
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from fedrun.contracts.tokens import TokenSpec
from fedrun.errors import UsageError
from fedrun.pretrained.hooks import what_trains
from fedrun.pretrained.modules import FineTuned, OnTrunk, ScaledLora, StandardizingHead
from fedrun.pretrained.pooling import pooling_for
from fedrun.support import hub

_AUTO_CLASSES = {
    "images": "AutoModelForImageClassification",
    "text": "AutoModelForSequenceClassification",
    "next_token": "AutoModelForCausalLM",
}


def pretrained(
    outputs: int,
    token_spec: TokenSpec | None,
    *,
    is_multilabel: bool,
    source: str | None,
    tune: str,
    pooling: str,
    lora_scale: float | None,
    rank: int,
    alpha: float,
    freeze_a: bool,
) -> nn.Module:
    kind = "images" if token_spec is None else "next_token" if token_spec.per_position else "text"
    source = hub.pinned(source or hub.DEFAULTS[kind])
    tune = what_trains(tune, kind == "next_token")
    if kind == "next_token":
        if tune == "head":
            raise UsageError("A language model has its head already.", {"model.tune": "lora"})
        model, new = _language_model(source)
        if tune == "lora":
            model = _with_lora(model, source, new, rank, alpha, freeze_a)
        return FineTuned(model, token_spec)

    # Other new layers than the last stay frozen under the head, so all seeds can share a trunk.
    with torch.random.fork_rng([], enabled=tune == "head"):
        if tune == "head":
            torch.default_generator.manual_seed(0)
        if kind == "text":
            model, new = _text_classifier(source, outputs, pooling_for(source, pooling, tune))
        else:
            model, new = _image_classifier(source, outputs, tune)
    place = _last_layer(model, source, outputs)
    if tune == "head":
        return OnTrunk(FineTuned(model, token_spec), place, outputs)

    head = model.get_submodule(place)
    if tune == "lora" and lora_scale:
        head = StandardizingHead(head.in_features, outputs, head.bias is not None)
        model.set_submodule(place, head)
    if is_multilabel and head.bias is not None:  # or training first saturates the trunk to "no tag"
        nn.init.constant_(head.bias, -math.log(outputs))
    if tune == "full":
        return FineTuned(model, token_spec, trains_norms=True)
    model = _with_lora(model, source, new | {place}, rank, alpha, freeze_a)
    return ScaledLora(model, token_spec, lora_scale) if lora_scale else FineTuned(model, token_spec)


def _language_model(source: str) -> tuple[Any, set[str]]:
    model, new = _loaded(source, "next_token")
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([[5, 6], [5, 7]])).logits[:, 0]
    if not logits[0].allclose(logits[1], atol=1e-6):
        raise UsageError(
            f"model.source={source} sees the tokens that it should predict. Choose a causal "
            f"language model, such as {hub.DEFAULTS['next_token']}."
        )
    return model, new


def _text_classifier(source: str, outputs: int, pooling: str) -> tuple[Any, set[str]]:
    if pooling == "classifier":
        model, new = _loaded(source, "text", num_labels=outputs, ignore_mismatched_sizes=True)
    else:
        encoder, _ = _loaded(source, "text", "AutoModel")
        from fedrun.support import pooled_classifier as pooled  # It imports transformers.

        # A copy, since a new configuration resets how its parts compute attention and its mask.
        config = pooled.PooledConfig(deepcopy(encoder.config), pooling, num_labels=outputs)
        model, new = pooled.PooledForSequenceClassification(config, encoder), set()
    text_config = model.config.get_text_config()
    if getattr(text_config, "pad_token_id", None) is None:
        ends = getattr(text_config, "eos_token_id", None) or 0
        text_config.pad_token_id = ends[0] if isinstance(ends, list) else ends
    return model, new


def _image_classifier(source: str, outputs: int, tune: str) -> tuple[Any, set[str]]:
    # A distilled DeiT or LeViT averages two last layers. Its plain architecture has one.
    plain: dict[str, Any] = {"architectures": []} if tune == "head" else {}
    return _loaded(source, "images", num_labels=outputs, ignore_mismatched_sizes=True, **plain)


def _loaded(
    source: str, kind: str, auto_class: str | None = None, **options: Any
) -> tuple[Any, set[str]]:
    """The model, and the names of its layers that the source has no weights for."""
    loader = getattr(hub.transformers(), auto_class or _AUTO_CLASSES[kind])
    try:
        model, found = loader.from_pretrained(
            hub.folder_of(source),
            use_safetensors=True,
            trust_remote_code=False,
            dtype=torch.float32,
            output_loading_info=True,
            **options,
        )
    except (OSError, ValueError) as error:
        cause = hub.first_line(error)
        raise UsageError(f"model.source={source} is no model for {kind} data: {cause}") from None
    model.config.use_cache = model.config.get_text_config().use_cache = False
    keys = [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]
    return model, {key.rpartition(".")[0] for key in keys}


def _last_layer(model: nn.Module, source: str, outputs: int) -> str:
    for name, layer in reversed(list(model.named_modules())):
        if isinstance(layer, nn.Linear) and layer.out_features == outputs:
            return name
    raise UsageError(f"model.source={source} does not end in a linear layer. Choose another.")


def _with_lora(
    model: Any, source: str, new: set[str], rank: int, alpha: float, freeze_a: bool
) -> nn.Module:
    """On the layers that peft usually takes, else on all dense ones, else on the convolutions."""
    import peft
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL

    old = [(name, layer) for name, layer in model.named_modules() if name not in new]
    dense = [name for name, layer in old if type(layer) is nn.Linear]
    convolutions = [name for name, layer in old if type(layer) is nn.Conv2d and layer.groups == 1]
    kinds = model.config.model_type, model.config.get_text_config().model_type
    usual = USUAL.get(kinds[0]) or USUAL.get(kinds[1])
    base_name, revision = hub.name_and_revision(source)
    model.config.name_or_path = model.name_or_path = base_name  # The adapter names its base.
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=usual or dense or convolutions,
        modules_to_save=sorted(new) or None,
        fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for _, layer in old),  # GPT-2's layers
        revision=revision,
    )
    adapted = peft.get_peft_model(model, config)
    for name, parameter in adapted.named_parameters():
        if freeze_a and ".lora_A." in name:
            parameter.requires_grad_(False)
    return adapted
