"""Builds a pretrained classifier or language model, to train its head, LoRA or all weights."""

import math
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from fedrun.contracts.tokens import TokenSpec
from fedrun.errors import UsageError
from fedrun.pretrained.hooks import what_trains
from fedrun.pretrained.modules import FineTuned, HeadOnTrunk, ScaledLora, StandardizingHead
from fedrun.pretrained.pooling import choose_pooling
from fedrun.support import hub
from fedrun.support.private_torch import is_under_vmap

# In these, every token attends to all real tokens. Other encoders build on the mask that they get.
_PLAIN_ENCODERS = {"bert", "distilbert", "roberta", "xlm-roberta", "electra"}


def pretrained(
    outputs: int,
    token_spec: TokenSpec | None,
    *,
    is_multilabel: bool,
    is_chat: bool = False,
    source: str | None,
    tune: str,
    pooling: str,
    lora_scale: float | None,
    rank: int,
    alpha: float,
    freeze_a: bool,
) -> nn.Module:
    kind = "images"
    if token_spec is not None:
        kind = "next_token" if token_spec.per_position else "text"
    source = hub.pin_revision(source or hub.DEFAULTS["chat" if is_chat else kind])
    tune = what_trains(tune, kind == "next_token")
    if kind == "next_token":
        if tune == "head":
            raise UsageError("A language model has its head already.", {"model.tune": "lora"})
        model, new_layers = _load_language_model(source)
        if tune == "lora":
            model = _add_lora(model, source, new_layers, rank, alpha, freeze_a)
        return FineTuned(model, token_spec)

    # If only the head trains, other new layers get a fixed seed, so that all runs share one trunk.
    with torch.random.fork_rng([], enabled=tune == "head"):
        if tune == "head":
            torch.default_generator.manual_seed(0)
        if kind == "text":
            pooling = choose_pooling(source, pooling, tune)
            model, new_layers = _load_text_classifier(source, outputs, pooling)
        else:
            options: dict[str, Any] = {"num_labels": outputs, "ignore_mismatched_sizes": True}
            if tune == "head":  # This loads a distilled DeiT or LeViT with one head, not two.
                options["architectures"] = []
            model, new_layers = _load("AutoModelForImageClassification", source, kind, **options)
    head_name = _find_head(model, source, outputs)
    if tune == "head":
        return HeadOnTrunk(FineTuned(model, token_spec), head_name, outputs)

    head = model.get_submodule(head_name)
    if tune == "lora" and lora_scale:
        head = StandardizingHead(head.in_features, outputs, head.bias is not None)
        model.set_submodule(head_name, head)
    if is_multilabel and head.bias is not None:
        # Without this prior, early training saturates the trunk to predict that no label applies.
        nn.init.constant_(head.bias, -math.log(outputs))
    if tune == "full":
        return FineTuned(model, token_spec, trains_norms=True)
    model = _add_lora(model, source, new_layers | {head_name}, rank, alpha, freeze_a)
    return ScaledLora(model, token_spec, lora_scale) if lora_scale else FineTuned(model, token_spec)


def _load_language_model(source: str) -> tuple[Any, set[str]]:
    model, new_layers = _load("AutoModelForCausalLM", source, "next_token")
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([[5, 6], [5, 7]])).logits[:, 0]
    if not logits[0].allclose(logits[1], atol=1e-6):
        raise UsageError(
            f"model.source={source} sees the tokens that it should predict. Choose a causal "
            f"language model, such as {hub.DEFAULTS['next_token']}."
        )
    return model, new_layers


def _load_text_classifier(source: str, outputs: int, pooling: str) -> tuple[Any, set[str]]:
    if pooling == "classifier":
        options = {"num_labels": outputs, "ignore_mismatched_sizes": True}
        model, new_layers = _load("AutoModelForSequenceClassification", source, "text", **options)
        encoder = model.base_model
    else:
        encoder, _ = _load("AutoModel", source, "text")
        from fedrun.support import pooled_classifier as pooled  # This imports transformers.

        # The config is copied, since wrapping it resets how it computes attention and its mask.
        config = pooled.PooledConfig(deepcopy(encoder.config), pooling, num_labels=outputs)
        model, new_layers = pooled.PooledForSequenceClassification(config, encoder), set()
    if encoder.config.model_type in _PLAIN_ENCODERS and not getattr(
        encoder.config, "is_decoder", False
    ):
        encoder.register_forward_pre_hook(_expand_mask, with_kwargs=True)
    text_config = model.config.get_text_config()
    if getattr(text_config, "pad_token_id", None) is None:
        eos = getattr(text_config, "eos_token_id", None) or 0
        text_config.pad_token_id = eos[0] if isinstance(eos, list) else eos
    return model, new_layers


def _expand_mask(encoder: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    """Give batched clients a finished mask, since transformers branches on an unfinished one."""
    is_real = kwargs.get("attention_mask")
    if is_real is None or not is_under_vmap(is_real):
        return args, kwargs
    added = (1 - is_real.to(encoder.dtype)) * torch.finfo(torch.bfloat16).min
    return args, kwargs | {"attention_mask": added[:, None, None, :]}


def _load(auto_class: str, source: str, kind: str, **options: Any) -> tuple[Any, set[str]]:
    """Return the model, and the names of its new layers, for which `source` has no weights."""
    loader = getattr(hub.transformers(), auto_class)
    try:
        model, report = loader.from_pretrained(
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
    keys = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    return model, {key.rpartition(".")[0] for key in keys}


def _find_head(model: nn.Module, source: str, outputs: int) -> str:
    for name, layer in reversed(list(model.named_modules())):
        if isinstance(layer, nn.Linear) and layer.out_features == outputs:
            return name
    raise UsageError(f"model.source={source} does not end in a linear layer. Choose another.")


def _add_lora(
    model: Any, source: str, new_layers: set[str], rank: int, alpha: float, freeze_a: bool
) -> nn.Module:
    """Add LoRA to peft's default layers for this model, or else to Linear or Conv2d layers."""
    import peft
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as TARGETS

    old = [(name, layer) for name, layer in model.named_modules() if name not in new_layers]
    dense = [name for name, layer in old if type(layer) is nn.Linear]
    convolutions = [name for name, layer in old if type(layer) is nn.Conv2d and layer.groups == 1]
    text_config = model.config.get_text_config()
    defaults = TARGETS.get(model.config.model_type) or TARGETS.get(text_config.model_type)
    base_name, revision = hub.name_and_revision(source)
    model.config.name_or_path = model.name_or_path = base_name  # The adapter names its base.
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=defaults or dense or convolutions,
        modules_to_save=sorted(new_layers) or None,
        fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for _, layer in old),  # GPT-2's layers
        revision=revision,
    )
    adapted = peft.get_peft_model(model, config)
    for name, parameter in adapted.named_parameters():
        if freeze_a and ".lora_A." in name:
            parameter.requires_grad_(False)
    return adapted
