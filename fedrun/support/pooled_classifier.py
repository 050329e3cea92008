"""A text classifier for transformers: an encoder, a pooling of its tokens, and a linear head.

The built-in classifiers cannot average over tokens. `save_pretrained` copies this file into
an exported model's folder, so it must import nothing from fedrun.
"""

from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutput


class PooledConfig(transformers.PreTrainedConfig):
    model_type = "pooled_classifier"
    sub_configs: ClassVar = {"text_config": transformers.AutoConfig}
    has_no_defaults_at_init = True

    def __init__(self, text_config: Any = None, pooling: str = "mean", **options: Any) -> None:
        if isinstance(text_config, dict):
            text_config = transformers.AutoConfig.for_model(**text_config)
        self.text_config, self.pooling = text_config, pooling
        super().__init__(**options)


class PooledForSequenceClassification(transformers.PreTrainedModel):
    """Classify a text with a linear layer on the pooled hidden states of its tokens."""

    config_class = PooledConfig
    _supports_sdpa = True

    def __init__(self, config: PooledConfig, encoder: Any = None) -> None:
        super().__init__(config)
        encoder = encoder or transformers.AutoModel.from_config(config.text_config)
        # transformers' token classifier has the same layer names, so it can load our adapters.
        self._encoder_name = encoder.base_model_prefix
        self.add_module(self._encoder_name, encoder)
        self.classifier = nn.Linear(config.text_config.hidden_size, config.num_labels)
        self.post_init()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **inputs: Any
    ) -> SequenceClassifierOutput:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        encoder: Any = self.get_submodule(self._encoder_name)
        if self.config.text_config.is_encoder_decoder:
            encoder = encoder.get_encoder()
        states = encoder(input_ids=input_ids, attention_mask=mask, **inputs).last_hidden_state
        logits: Any = self.classifier(pool(states, mask, self.config.pooling))
        return SequenceClassifierOutput(logits=logits)


def pool(states: Tensor, mask: Tensor, pooling: str) -> Tensor:
    """Pool [batch, tokens, width] to [batch, width], in the same way as sentence-transformers."""
    if pooling == "max":
        return states.masked_fill(mask[..., None] == 0, -1e9).amax(1)
    positions, lengths = mask.cumsum(1) * mask, mask.sum(1, keepdim=True).clamp(min=1)
    weights = {
        "mean": mask,
        "mean_sqrt_len": mask,
        "weighted_mean": positions,
        "cls": positions == 1,
        "last": positions == lengths,
    }[pooling].to(states.dtype)
    total = weights.sum(1, keepdim=True).clamp(min=1)
    divisor = total.sqrt() if pooling == "mean_sqrt_len" else total
    return (states * weights[..., None]).sum(1) / divisor


PooledConfig.register_for_auto_class()
PooledForSequenceClassification.register_for_auto_class("AutoModelForSequenceClassification")
transformers.AutoConfig.register(PooledConfig.model_type, PooledConfig, exist_ok=True)
transformers.AutoModelForSequenceClassification.register(
    PooledConfig, PooledForSequenceClassification, exist_ok=True
)
