"""The modules that wrap a pretrained model for training.

Their `state_dict` holds only what training changes, since the source has the rest.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from fedrun.contracts.tokens import TokenSpec
from fedrun.models.small import Linear
from fedrun.support.private_torch import BatchNorm


class FineTuned(nn.Module):
    """A model of `transformers` or `peft`. Its dropout is off, and so a run is the same batched."""

    ignores_padding = True

    def __init__(self, model: Any, tokens: TokenSpec | None, trains_norms: bool = False) -> None:
        super().__init__()
        self.model, self._tokens = model, tokens
        layers = self.named_modules() if trains_norms else ()
        self._norms = [name for name, layer in layers if isinstance(layer, BatchNorm)]
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        if self._tokens is None:
            return self.model(pixel_values=x).logits
        if self._tokens.per_position:  # Padding comes last, where a causal model needs no mask.
            return self.model(input_ids=x.clamp(min=0), attention_mask=None).logits
        is_real = x >= 0
        ids = x.where(is_real, self.model.config.get_text_config().pad_token_id)
        return self.model(input_ids=ids, attention_mask=is_real.long()).logits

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
        for name, place in self.state_dict().items():
            place.copy_(tensors[name])

    def library_model(self) -> Any:
        return self.model


class StandardizingHead(nn.Linear):
    """W (x − mean) / std + b, starting at zero."""

    mean: Tensor
    std: Tensor

    def __init__(self, features: int, outputs: int, bias: bool) -> None:
        super().__init__(features, outputs, bias)
        self.is_bypassed = False
        self.register_buffer("mean", torch.zeros(features), persistent=False)
        self.register_buffer("std", torch.ones(features), persistent=False)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        return input if self.is_bypassed else super().forward((input - self.mean) / self.std)


class ScaledLora(FineTuned):
    """A LoRA classifier whose head trains as it would on a frozen trunk.

    The new head has far to go, and its rates would wreck the trunk. So LoRA's matrices are
    `scale` times their parameters, and a step of the same size moves them that much less.
    """

    def __init__(self, model: Any, tokens: TokenSpec | None, scale: float) -> None:
        super().__init__(model, tokens)
        self._scale = scale
        # peft keeps a frozen copy of the head beside the one that trains.
        self.heads = [layer for layer in self.modules() if isinstance(layer, StandardizingHead)]
        self._set_scale(scale, factor=1 / scale)

    @contextmanager
    def as_trunk(self) -> Iterator[None]:
        """Meanwhile, the model gives its head's inputs."""
        for head in self.heads:
            head.is_bypassed = True
        yield
        for head in self.heads:
            head.is_bypassed = False

    def standardize(self, mean: list[float], std: list[float]) -> None:
        for head in self.heads:
            head.mean, head.std = (torch.tensor(x, dtype=torch.float64) for x in (mean, std))

    def absorb(self, mean: list[float], std: list[float]) -> None:
        """Turn the parameters that a new model has loaded into ordinary LoRA and a plain head."""
        self._set_scale(1.0, factor=self._scale)
        for head in self.heads:
            _absorb(head, mean, std)

    @torch.no_grad()
    def _set_scale(self, scale: float, factor: float) -> None:
        from peft.tuners.lora import LoraLayer

        for layer in self.modules():
            if isinstance(layer, LoraLayer):
                layer.set_scale("default", scale**2)
        for name, parameter in self.named_parameters():
            if ".lora_" in name:
                parameter.mul_(factor)


class OnTrunk(Linear):
    """A linear head on a frozen trunk, whose outputs the engine may compute beforehand."""

    ignores_padding = True

    def __init__(self, trunk: FineTuned, place: str, outputs: int) -> None:
        self._place, last = place, trunk.model.get_submodule(place)
        super().__init__(last.in_features, outputs, bias=last.bias is not None)
        # Identity is no use here, since a model may pool or reshape what its last layer gives.
        wide = nn.Linear(last.in_features, last.in_features, bias=False)
        nn.init.eye_(wide.weight)
        trunk.model.set_submodule(place, wide)
        self.trunk = trunk.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.trunk(x))

    def constant_buffers(self) -> set[str]:
        return {name for name, _ in self.named_buffers()}

    def state_dict(self, **_options: Any) -> dict[str, Tensor]:  # type: ignore[override]
        return {name: value.detach() for name, value in self.named_parameters(recurse=False)}

    load_state_dict: Callable[..., None] = FineTuned.load_state_dict

    def absorb(self, mean: list[float], std: list[float]) -> None:
        """Make a head that was trained on standardised outputs fit the trunk's own."""
        _absorb(self, mean, std)

    def library_model(self) -> Any:
        """The trunk's model, with this head as its last layer."""
        outputs, features = self.weight.shape
        last = nn.Linear(features, outputs, self.bias is not None).to(self.weight)
        last.load_state_dict(self.state_dict())
        model = deepcopy(self.trunk.model)
        model.set_submodule(self._place, last)
        return model


@torch.no_grad()
def _absorb(head: Any, mean: list[float], std: list[float]) -> None:
    head.weight.div_(head.weight.new_tensor(std))
    if head.bias is not None:
        head.bias.sub_(head.weight @ head.weight.new_tensor(mean))


@torch.no_grad()
def absorb_target_scale(head: Any, mean: list[float], std: list[float]) -> None:
    """Make a head that was trained on standardised targets predict in their own unit."""
    head.weight.mul_(head.weight.new_tensor(std)[:, None])
    if head.bias is not None:
        head.bias.mul_(head.bias.new_tensor(std)).add_(head.bias.new_tensor(mean))
