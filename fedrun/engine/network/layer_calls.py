"""Record the inputs and outputs of a module's dense and convolutional layers."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_ARGUMENTS = "input", "weight", "bias", "stride", "padding", "dilation", "groups"


class LayerCall(NamedTuple):
    """One call of a layer. A dense layer's inputs count as examples with one position each."""

    name: str  # of the layer's weight
    inputs: Tensor  # [examples, positions, features], with a last feature of 1 for a bias
    outputs: Tensor  # as the layer returned them
    is_convolution: bool

    def by_position(self, gradient: Tensor) -> Tensor:
        """Reshape a gradient at the outputs to [examples, positions, channels]."""
        channels_last = gradient.movedim(-3, -1) if self.is_convolution else gradient
        return channels_last.reshape(*self.inputs.shape[:2], -1).to(self.inputs.dtype)


class LayerRecorder(TorchFunctionMode):
    """Records the calls of `linear` and of ungrouped `conv2d` that use a trained parameter."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._names = {id(p): name for name, p in module.named_parameters() if p.requires_grad}
        self.calls: list[LayerCall] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = func(*args, **(kwargs or {}))
        if func not in (F.linear, F.conv2d):
            return outputs
        given = dict(zip(_ARGUMENTS, args, strict=False)) | (kwargs or {})
        x, weight = given["input"].detach(), given["weight"]
        has_patches = given.get("groups", 1) == 1 and not isinstance(given.get("padding"), str)
        name = self._names.get(id(weight))
        if not (name and has_patches and weight.ndim > 1 and outputs.requires_grad):
            return outputs
        if func is F.conv2d:
            options = {key: given[key] for key in ("dilation", "padding", "stride") if key in given}
            x = F.unfold(x.reshape(-1, *x.shape[-3:]), weight.shape[2:], **options).mT
        else:
            x = x.reshape(-1, 1, x.shape[-1])
        if self._names.get(id(given.get("bias"))) == f"{name.removesuffix('weight')}bias":
            x = F.pad(x, (0, 1), value=1)
        self.calls.append(LayerCall(name, x.to(weight.dtype), outputs, func is F.conv2d))
        return outputs.clone()  # The next layer may work in place.
