"""A pretrained classifier or language model, of which the head, LoRA's matrices or all train.

Their `state_dict` holds only what training changes, since the source has the rest.
"""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedrun.config.recipes import what_trains
from fedrun.contracts.tokens import TokenSpec
from fedrun.errors import UsageError
from fedrun.models.small import Linear
from fedrun.support import hub
from fedrun.support.private_torch import BatchNorm


class Tuned(nn.Module):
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
        is_real = x >= 0
        ids = x.where(is_real, 0 if self._tokens.per_position else self.model.config.pad_token_id)
        # Padding comes last, where a causal model needs no mask to ignore it.
        mask = None if self._tokens.per_position else is_real.long()
        return self.model(input_ids=ids, attention_mask=mask).logits

    def train(self, mode: bool = True) -> "Tuned":
        super().train(False)
        for name in self._norms:
            self.get_submodule(name).train(mode)
        return self

    def constant_buffers(self) -> set[str]:
        return {n for n, _ in self.named_buffers() if n.rpartition(".")[0] not in self._norms}

    def state_dict(self, **_options: Any) -> dict[str, Tensor]:  # type: ignore[override]
        trained = {name: own for name, own in self.named_parameters() if own.requires_grad}
        constant = self.constant_buffers()
        buffers = {name: own for name, own in self.named_buffers() if name not in constant}
        return {name: own.detach() for name, own in (trained | buffers).items()}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:  # type: ignore[override]
        for name, place in self.state_dict().items():
            place.copy_(tensors[name])

    def export(self, folder: Path, labels: list[Any] | None, task: str) -> None:
        config = self.model.config
        if labels:
            config.id2label = dict(enumerate(map(str, labels)))
            config.label2id = {name: number for number, name in config.id2label.items()}
        if task == "multilabel":
            config.problem_type = "multi_label_classification"
        self.model.save_pretrained(folder)


class OnTrunk(Linear):
    """A linear head on a frozen trunk, whose outputs the engine may compute beforehand."""

    ignores_padding = True

    def __init__(self, trunk: Tuned, place: str, outputs: int) -> None:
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
        return {name: own.detach() for name, own in self.named_parameters(recurse=False)}

    load_state_dict: Callable[..., None] = Tuned.load_state_dict

    @torch.no_grad()
    def absorb(self, mean: list[float], std: list[float]) -> None:
        """Make a head that was trained on standardised outputs fit the trunk's own."""
        self.weight.div_(self.weight.new_tensor(std))
        if self.bias is not None:
            self.bias.sub_(self.weight @ self.weight.new_tensor(mean))

    def export(self, folder: Path, labels: list[Any] | None, task: str) -> None:
        last = nn.Linear(self.weight.shape[1], len(self.weight), self.bias is not None).to(
            self.weight
        )
        last.load_state_dict(self.state_dict())
        whole = deepcopy(self.trunk)
        whole.model.set_submodule(self._place, last)
        whole.export(folder, labels, task)


def pretrained(
    outputs: int,
    token_spec: TokenSpec | None,
    *,
    is_multilabel: bool,
    source: str | None,
    tune: str,
    rank: int,
    alpha: float,
    freeze_a: bool,
) -> nn.Module:
    kind = "images" if token_spec is None else "next_token" if token_spec.per_position else "text"
    source = source or hub.DEFAULTS[kind]
    tune = what_trains(tune, kind == "next_token")
    if tune == "head" and kind == "next_token":
        raise UsageError("A language model has its head already.", {"model.tune": "lora"})
    # Other new layers than the last stay frozen under the head, so all seeds can share a trunk.
    with torch.random.fork_rng([], enabled=tune == "head"):
        if tune == "head":
            torch.default_generator.manual_seed(0)
        model, new = _loaded(source, kind, outputs)
    if kind == "next_token":
        return Tuned(
            _with_lora(model, new, rank, alpha, freeze_a) if tune == "lora" else model, token_spec
        )

    layers = model.named_modules()
    last = [n for n, own in layers if isinstance(own, nn.Linear) and own.out_features == outputs]
    if not last:
        raise UsageError(f"model.source={source} does not end in a linear layer. Choose another.")
    if tune == "head":
        return OnTrunk(Tuned(model, token_spec), last[-1], outputs)
    bias = model.get_submodule(last[-1]).bias
    if is_multilabel and bias is not None:  # or training first saturates the trunk to say "no tag"
        nn.init.constant_(bias, -math.log(outputs))
    if tune == "lora":
        model = _with_lora(model, new | {last[-1]}, rank, alpha, freeze_a)
    return Tuned(model, token_spec, trains_norms=tune == "full")


def _loaded(source: str, kind: str, outputs: int) -> tuple[Any, set[str]]:
    """The model, and the names of its layers that the source has no weights for."""
    library, folder = hub.transformers(), hub.folder_of(source)
    loader = {
        "images": library.AutoModelForImageClassification,
        "text": library.AutoModelForSequenceClassification,
        "next_token": library.AutoModelForCausalLM,
    }[kind]
    head = {"num_labels": outputs, "ignore_mismatched_sizes": True}
    try:
        model, found = loader.from_pretrained(
            folder,
            use_safetensors=True,
            trust_remote_code=False,
            dtype=torch.float32,
            output_loading_info=True,
            **({} if kind == "next_token" else head),
        )
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"model.source={source} is no model for {kind} data: {cause}") from None
    config = model.config
    config.name_or_path = model.name_or_path = source  # for the adapter, which names its base
    config.use_cache = False
    if kind == "text" and config.pad_token_id is None:
        config.pad_token_id = config.eos_token_id
    if kind == "next_token" and not _is_causal(model):
        raise UsageError(
            f"model.source={source} sees the tokens that it should predict. Choose a causal "
            f"language model, such as {hub.DEFAULTS[kind]}."
        )
    keys = [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]
    return model, {key.rpartition(".")[0] for key in keys}


@torch.no_grad()
def _is_causal(model: nn.Module) -> bool:
    logits = model(input_ids=torch.tensor([[5, 6], [5, 7]])).logits[:, 0]
    return bool(logits[0].allclose(logits[1], atol=1e-6))


def _with_lora(model: Any, new: set[str], rank: int, alpha: float, freeze_a: bool) -> nn.Module:
    """On the layers that peft usually takes, else on all dense ones, else on the convolutions."""
    import peft
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL

    old = [(name, layer) for name, layer in model.named_modules() if name not in new]
    dense = [name for name, own in old if type(own) is nn.Linear]
    convolutions = [name for name, own in old if type(own) is nn.Conv2d and own.groups == 1]
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=USUAL.get(model.config.model_type) or dense or convolutions,
        modules_to_save=sorted(new) or None,
        fan_in_fan_out=any(type(own).__name__ == "Conv1D" for _, own in old),  # GPT-2's layers
    )
    adapted = peft.get_peft_model(model, config)
    for name, parameter in adapted.named_parameters():
        if freeze_a and ".lora_A." in name:
            parameter.requires_grad_(False)
    return adapted
