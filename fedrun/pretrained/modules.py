"""The modules that wrap a pretrained model for training.

Their `state_dict` holds only what training changes, since `model.source` has the other weights.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from fedrun.contracts.tokens import TokenSpec
from fedrun.models.small import Linear
from fedrun.support.private_torch import BatchNormBase


class FineTuned(nn.Module):
    """Wraps a `transformers` or `peft` model. Dropout is off, so batching changes no result."""

    ignores_padding = True

    def __init__(self, model: Any, tokens: TokenSpec | None, trains_norms: bool = False) -> None:
        super().__init__()
        self.model, self._tokens = model, tokens
        layers = self.named_modules() if trains_norms else ()
        self._norms = [name for name, layer in layers if isinstance(layer, BatchNormBase)]
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        if self._tokens is None:
            return self.model(pixel_values=x).logits
        if self._tokens.per_position:  # Padding comes last, where a causal model needs no mask.
            return self.model(input_ids=x.clamp(min=0), attention_mask=None).logits
        is_real = x >= 0
        ids = x.where(is_real, self.model.config.get_text_config().pad_token_id)
        return self.model(input_ids=ids, attention_mask=is_real.long()).logits

    def generate(self, prompt: Tensor, max_tokens: int) -> list[int]:
        """Continue one row of ids with the likeliest token each time, until the model ends it."""
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        ids = self.model.generate(
            input_ids=prompt[None],
            attention_mask=torch.ones_like(prompt[None]),
            max_new_tokens=min(max_tokens, positions - len(prompt)) if positions else max_tokens,
            do_sample=False,
            use_cache=True,
        )
        return ids[0, len(prompt) :].tolist()

    def train(self, mode: bool = True) -> "FineTuned":
        super().train(False)
        for name in self._norms:
            self.get_submodule(name).train(mode)
        return self

    def constant_buffers(self) -> set[str]:
        return {n for n, _ in self.named_buffers() if n.rpartition(".")[0] not in self._norms}

    def state_dict(self, **_options: Any) -> dict[str, Tensor]:  # type: ignore[override]
        trained = {name: value for name, value in self.named_parameters() if value.requires_grad}
        constant = self.constant_buffers()
        buffers = {name: value for name, value in self.named_buffers() if name not in constant}
        return {name: value.detach() for name, value in (trained | buffers).items()}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:  # type: ignore[override]
        for name, tensor in self.state_dict().items():
            tensor.copy_(tensors[name])

    def library_model(self) -> Any:
        return self.model


class StandardizingHead(nn.Linear):
    """A linear head that standardises its input: W (x − mean) / std + b. W and b start at zero."""

    mean: Tensor
    std: Tensor

    def __init__(self, features: int, outputs: int, bias: bool) -> None:
        super().__init__(features, outputs, bias)
        self.is_bypassed = False  # whether it returns its input, so that this can be measured
        self.register_buffer("mean", torch.zeros(features), persistent=False)
        self.register_buffer("std", torch.ones(features), persistent=False)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        return input if self.is_bypassed else super().forward((input - self.mean) / self.std)


class ScaledLora(FineTuned):
    """A LoRA classifier whose new head trains as fast as it would on a frozen trunk.

    The head needs a learning rate that would ruin the trunk. So each LoRA matrix is `scale` times
    its stored parameters, and an optimiser step moves the matrix that much less.
    """

    def __init__(self, model: Any, tokens: TokenSpec | None, scale: float) -> None:
        super().__init__(model, tokens)
        self._scale = scale
        # peft keeps a frozen copy of the head beside the one that trains.
        self.heads = [layer for layer in self.modules() if isinstance(layer, StandardizingHead)]
        self._set_scale(scale, factor=1 / scale)

    def absorb_input_scale(self, mean: list[float], std: list[float]) -> None:
        """Convert the trained weights to ordinary LoRA, with a head that takes unscaled inputs."""
        self._set_scale(1.0, factor=self._scale)
        for head in self.heads:
            _absorb_input_scale(head, mean, std)

    @torch.no_grad()
    def _set_scale(self, scale: float, factor: float) -> None:
        from peft.tuners.lora import LoraLayer

        for layer in self.modules():
            if isinstance(layer, LoraLayer):
                layer.set_scale("default", scale**2)
        for name, parameter in self.named_parameters():
            if ".lora_" in name:
                parameter.mul_(factor)


class HeadOnTrunk(Linear):
    """A linear head on a frozen trunk. The trunk's outputs may be computed once, beforehand."""

    ignores_padding = True

    def __init__(self, trunk: FineTuned, head_name: str, outputs: int) -> None:
        last = trunk.model.get_submodule(head_name)
        super().__init__(last.in_features, outputs, bias=last.bias is not None)
        self._head_name = head_name
        # `nn.Identity` would not do, since a model may pool or reshape its last layer's output.
        identity = nn.Linear(last.in_features, last.in_features, bias=False)
        nn.init.eye_(identity.weight)
        trunk.model.set_submodule(head_name, identity)
        self.trunk = trunk.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.trunk(x))

    def constant_buffers(self) -> set[str]:
        return {name for name, _ in self.named_buffers()}

    def state_dict(self, **_options: Any) -> dict[str, Tensor]:  # type: ignore[override]
        return {name: value.detach() for name, value in self.named_parameters(recurse=False)}

    load_state_dict: Callable[..., None] = FineTuned.load_state_dict

    def absorb_input_scale(self, mean: list[float], std: list[float]) -> None:
        """Fold the standardisation into the head's weights, so that it takes raw trunk outputs."""
        _absorb_input_scale(self, mean, std)

    def library_model(self) -> Any:
        """Return a copy of the trunk's `transformers` model with this head as its last layer."""
        outputs, features = self.weight.shape
        last = nn.Linear(features, outputs, self.bias is not None).to(self.weight)
        last.load_state_dict(self.state_dict())
        model = deepcopy(self.trunk.model)
        model.set_submodule(self._head_name, last)
        return model


@torch.no_grad()
def _absorb_input_scale(head: Any, mean: list[float], std: list[float]) -> None:
    head.weight.div_(head.weight.new_tensor(std))
    if head.bias is not None:
        head.bias.sub_(head.weight @ head.weight.new_tensor(mean))


@torch.no_grad()
def absorb_target_scale(head: Any, mean: list[float], std: list[float]) -> None:
    """Make a head that was trained on standardised targets predict in the original units."""
    head.weight.mul_(head.weight.new_tensor(std)[:, None])
    if head.bias is not None:
        head.bias.mul_(head.bias.new_tensor(std)).add_(head.bias.new_tensor(mean))
